"""Decides, for rewritten code, which failures to step over and when to stop waiting.

Patience is counted in work, not in time, so the speed of the machine changes no result. An
operation of torch counts wherever it is, and a trip of a loop only in scripts and tests. Nothing
counts while a module is imported or a kernel's own Python runs.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from tld._protocol.rehearsal import AS_SCRIPT
from tld_compiler.serving import process
from tld_compiler.user_code.rehearsal.stub import Stub

_OPERATION = 100  # in trips
_FOR_LOOP = 500 * _OPERATION  # this and the next two count from the last news
_WHILE_LOOP = 2_000 * _OPERATION
_STATEMENT = 5_000 * _OPERATION
_CASE = 100_000 * _OPERATION


class StopRehearsal(BaseException):
    """Ends the script or the test that is running."""


class Abandoned(BaseException):
    """Ends a statement of a script or a test, and all of a library's code that it has called."""


class Listener(Protocol):
    @property
    def is_building(self) -> bool:
        """Whether a kernel's own Python is running, whose failures must never be stepped over."""

    def kernel(self, file: str, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A context manager around a kernel's body, whose value has `returns(result)`."""


class Supervisor:
    Failure = Exception
    FailureOrAbandoned = (Exception, Abandoned)
    stub = Stub
    listener: Listener

    def __init__(self, on_stumble: Callable[[BaseException], None]) -> None:
        self.on_stumble = on_stumble
        self.guards: list[bool] = []  # the `try` blocks under way; True for one that must fail
        self.imports = 0  # under way
        self.begin_case(AS_SCRIPT, doubtful=False)

    def begin_case(self, case: str, doubtful: bool) -> None:
        process.restart_clock()
        self.case = case
        self.doubtful = doubtful  # the real program might not have come this way
        self.has_compiled = False
        self._work = self._news = self._fresh_start = 0

    def note_news(self) -> None:
        self._news = self._fresh_start = self._work

    def note_operation(self) -> None:
        if self._is_counting():
            self._work += _OPERATION
            self._insist(_STATEMENT, self._fresh_start)

    def kernel(self, file: str, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.listener.kernel(file, name, args, kwargs)

    def tolerates(self, deliberate: bool, in_library: bool) -> bool:
        error = sys.exception()
        assert error is not None
        if isinstance(error, Abandoned):
            self._fresh_start = self._work
        elif self.guards or self.listener.is_building:
            return False
        # After a kernel, a test's check is about made-up results. Any other is about arguments.
        if deliberate and (in_library or not self.has_compiled):
            self.doubtful = True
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
        return self._paced(items) if self._is_counting() else items

    def is_moving(self) -> bool:
        if self._is_counting():
            self._work += 1
            self._insist(_WHILE_LOOP, self._fresh_start)
        return True

    def unchanged(self, variables: dict[str, Any], name: str) -> Any:
        """What a name holds after `x = normalized(x)` fails: a tensor mostly keeps its shape."""
        value = variables.get(name)
        if isinstance(value, Stub) or not hasattr(value, "stride"):
            return Stub(name)
        self.doubtful = True
        return value

    @staticmethod
    def unfinished(variables: dict[str, Any], name: str) -> Any:
        """What a name holds after its loop was left: no half of a sum or of a table."""
        value = variables.get(name)
        is_data = isinstance(value, int | float | str | list | tuple | dict | set)
        return Stub(name) if is_data or name not in variables else value

    def _paced(self, items: Iterable[Any]) -> Iterator[Any]:
        """Leave a loop that calls no new kernel, as a reference's or a benchmark's does."""
        first_trip = last_trip = self._work
        for item in items:
            if self._news <= last_trip:
                self._insist(_FOR_LOOP, max(first_trip, self._news))
            last_trip = self._work
            self._work += 1
            yield item

    def _is_counting(self) -> bool:
        return not (self.imports or self.listener.is_building)

    def _insist(self, limit: int, since: int) -> None:
        if self._work > _CASE:
            raise StopRehearsal("it does more work than a rehearsal has room for")
        if self._work - since > limit:
            raise Abandoned("it does much work and calls no new kernel, so tld has left it")
