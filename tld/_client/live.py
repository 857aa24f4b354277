"""`live=True`: kernels that switch to each new build.

One thread listens to the daemon and leaves news on a kernel. The kernel's own caller acts on it,
between two launches, so a call with no news costs one attribute test.
"""

import contextlib
import itertools
import os
import threading
import time
import warnings
import weakref
from collections import deque
from typing import Any

from tld._client import connection, driver
from tld._client.kernel import Kernel
from tld._client.verification import is_capturing
from tld._errors import CompileError, ToolchainFault, UsageError
from tld._protocol.requests import Fetch, Fetched, Follow, Rebuilt, Unfollow

_RECONNECT_SECONDS = 1.0


class Family:
    """The kernels of one loaded function."""

    def __init__(self) -> None:
        self.broken_revision = ""  # the edit that has been warned of
        self.called_differently = False  # an edit has changed what selects a kernel


class LiveKernel:
    """A `Kernel` that is the latest successful build of its source."""

    def __init__(self, fetch: Fetch, fetched: Fetched, family: Family) -> None:
        self._kernel = Kernel(fetched)
        self._fetch = fetch
        self._calling = fetched.calling
        self._family = family
        self._news: deque[Rebuilt] = deque()
        self._has_news = False
        self._latest_key = fetched.key
        _follower.add(self)

    def __call__(self, *inputs: Any) -> Any:
        if self._has_news and not self._kernel._is_compiling():
            self._catch_up()
        return self._kernel(*inputs)

    def __getattr__(self, name: str) -> Any:
        """`key`, `get_kernel_source` and the rest are those of the kernel that a call would run."""
        if name.startswith("_"):
            raise AttributeError(name)
        if self._has_news:
            self._catch_up()
        return getattr(self._kernel, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without this process's environment, which may hold secrets."""
        return _revived, (self._fetch._replace(context=None), self._kernel._verified())  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return repr(self._kernel).replace("<tld", "<live tld", 1)

    def _hear(self, news: Rebuilt) -> None:
        """Runs in the follower's thread. Only the latest build and a failure after it matter."""
        if news.fetched.library:
            self._latest_key = news.fetched.key
            self._family.called_differently |= news.fetched.calling != self._calling
            self._news.clear()
        self._news.append(news)
        self._has_news = True

    def _catch_up(self) -> None:
        if is_capturing():  # a CUDA graph must hold one version of a kernel
            return
        with _follower.switching:
            self._has_news = False
            _follower.resume()
            with contextlib.suppress(IndexError):
                while True:
                    self._act_on(self._news.popleft())

    def _act_on(self, news: Rebuilt) -> None:
        fetched, file, line = news.fetched, self._fetch.file, 1
        if fetched.library:
            try:
                self._kernel, self._calling = Kernel(fetched), fetched.calling
                self._family.broken_revision = ""
                return
            except (ToolchainFault, RuntimeError) as error:
                reason = f" {error}"
        else:
            errors = [
                diagnostic for diagnostic in fetched.diagnostics if diagnostic.severity == "error"
            ]
            reason = str(CompileError(errors))
            file, line = (errors[0].file, errors[0].line) if errors else (file, line)
        if self._family.broken_revision != news.revision:
            self._family.broken_revision = news.revision
            message = f"`{self._fetch.name}` keeps its last good build:{reason}"
            warnings.warn_explicit(message, RuntimeWarning, file, line, module="tld")


def _revived(fetch: Fetch, fetched: Fetched) -> LiveKernel:
    context = driver.with_gpus(connection.current_context())
    return LiveKernel(fetch._replace(context=context), fetched, Family())


class _Follower:
    """The process's one connection for live kernels."""

    def __init__(self) -> None:
        self._kernels: weakref.WeakValueDictionary[int, LiveKernel] = weakref.WeakValueDictionary()
        self._numbers = itertools.count(1)
        self._connection: connection.Connection | None = None
        self._thread: threading.Thread | None = None
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def add(self, kernel: LiveKernel) -> None:
        with self._lock:
            self._kernels[next(self._numbers)] = kernel
            self._tell_daemon()
        self.resume()

    def resume(self) -> None:
        """Have a daemon again, if there is none. Only use of a kernel starts one."""
        with self._lock:
            if self._connection is None:
                self._wanted.set()
                if self._thread is None:
                    self._thread = threading.Thread(target=self._run, name="tld-live", daemon=True)
                    self._thread.start()

    def _start_afresh(self) -> None:
        self.switching = threading.RLock()
        self._lock = threading.Lock()
        self._wanted = threading.Event()
        self._thread = None
        self._hang_up()

    def _hang_up(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection, self._followed = None, set[int]()
            for kernel in self._kernels.values():
                kernel._has_news = True

    def _run(self) -> None:
        while True:
            wanted = self._wanted.wait(_RECONNECT_SECONDS)
            self._wanted.clear()
            with contextlib.suppress(ToolchainFault, UsageError, OSError):
                if found := _connect() if wanted else connection.connect_if_running():
                    self._listen(found)
            self._hang_up()
            time.sleep(_RECONNECT_SECONDS / 4)

    def _listen(self, found: connection.Connection) -> None:
        with self._lock:
            self._connection = found
            self._wanted.clear()
            self._tell_daemon()
        while True:
            self._pass_on(found.receive())

    def _pass_on(self, reply: object) -> None:
        if isinstance(reply, Rebuilt):
            if kernel := self._kernels.get(reply.number):
                kernel._hear(reply)
            with self._lock:
                self._tell_daemon()

    def _tell_daemon(self) -> None:
        """Of kernels that have come and gone. If this fails, so does the thread's next read."""
        if self._connection is None:
            return
        kernels = dict(self._kernels)
        requests: list[object] = [Unfollow(number) for number in self._followed - kernels.keys()]
        requests += [
            Follow(number, kernel._fetch, kernel._latest_key)
            for number, kernel in kernels.items()
            if number not in self._followed
        ]
        self._followed = set(kernels)
        with contextlib.suppress(ToolchainFault):
            for request in requests:
                self._connection.send(request)


def _connect() -> connection.Connection:
    try:
        return connection.connect()
    except ToolchainFault:
        return connection.connect_privately()


_follower = _Follower()
