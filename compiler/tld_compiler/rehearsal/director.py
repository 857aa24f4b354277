"""Decides, for rewritten code, which failures to step over and when to stop waiting."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from tld_compiler.rehearsal.stub import Stub

# In CPU time, so that a busy machine changes no result. The first three count from the last news.
_FOR_SECONDS = 1.0
_WHILE_SECONDS = 3.0
_STALL_SECONDS = 8.0
_TOTAL_SECONDS = 45.0


class Curtain(BaseException):
    """Ends the rehearsal."""


class Listener(Protocol):
    @property
    def is_building(self) -> bool:
        """Whether a kernel's own Python is running, whose failures must never be stepped over."""

    @property
    def has_compiled(self) -> bool: ...

    def kernel(self, file: str, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A context manager around a kernel's body, whose value has `returns(result)`."""


class Director:
    Failure = Exception
    stub = Stub
    listener: Listener

    def __init__(self, on_stumble: Callable[[BaseException], None]) -> None:
        self.on_stumble = on_stumble
        self.guards: list[bool] = []  # the `try` blocks under way; True for one that must fail
        self.doubtful = False  # the real program might not have come this way
        self._started = self._news = time.process_time()

    def start_clock(self) -> None:
        signal.signal(signal.SIGPROF, self._on_stall)
        self.note_news()

    def stop_clock(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, 0)

    def note_news(self) -> None:
        self._news = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, _STALL_SECONDS, _STALL_SECONDS)

    def kernel(self, file: str, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.listener.kernel(file, name, args, kwargs)

    def tolerates(self, deliberate: bool) -> bool:
        self._check_total()
        if self.guards or self.listener.is_building:
            return False
        # After a kernel, a check is about its made-up results. Before, it is about its arguments.
        if deliberate and not self.listener.has_compiled:
            self.doubtful = True
        if error := sys.exception():
            self.on_stumble(error)
        return True

    @contextlib.contextmanager
    def guarded(self, must_fail: bool = False) -> Iterator[None]:
        self.guards.append(must_fail)
        try:
            yield
        finally:
            self.guards.pop()

    def paced(self, items: Iterable[Any]) -> Iterable[Any]:
        return items if self.listener.is_building else self._paced(items)

    def is_moving(self) -> bool:
        if self.listener.is_building or time.process_time() - self._news < _WHILE_SECONDS:
            return True
        self._check_total()
        self.note_news()
        return False

    def _paced(self, items: Iterable[Any]) -> Iterator[Any]:
        """Leave a loop that calls no new kernel, as a reference's or a benchmark's does."""
        since = 0.0
        for count, item in enumerate(items):
            self._check_total()
            if count == 1:  # the first round pays for imports
                since = time.process_time()
            elif count and time.process_time() - max(since, self._news) > _FOR_SECONDS:
                return
            yield item

    def _check_total(self) -> None:
        if time.process_time() - self._started > _TOTAL_SECONDS:
            raise Curtain

    def _on_stall(self, *_: object) -> None:
        self._check_total()
        raise TimeoutError(f"no kernel was called for {_STALL_SECONDS:g} s")
