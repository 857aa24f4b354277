"""Implements `live=True`, under which kernels switch to each new build.

One thread listens to the daemon and queues updates on a kernel. The kernel's own caller applies
them between two launches, so a call with no update costs one attribute test.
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


class LiveFunctionState:
    """Holds what all live kernels of one loaded function share."""

    def __init__(self) -> None:
        self.broken_revision = ""  # the edit that has been warned of
        self.called_differently = False  # an edit has changed what selects a kernel


class LiveKernel:
    """Acts as the `Kernel` of the latest successful build of its source."""

    def __init__(self, fetch: Fetch, fetched: Fetched, function_state: LiveFunctionState) -> None:
        self._kernel = Kernel(fetched)
        self._fetch = fetch
        self._calling = fetched.calling
        self._function_state = function_state
        self._updates: deque[Rebuilt] = deque()
        self._has_updates = False
        self._latest_key = fetched.key
        _subscriber.add(self)

    def __call__(self, *inputs: Any) -> Any:
        if self._has_updates and not self._kernel._is_compiling():
            self._apply_updates()
        return self._kernel(*inputs)

    def __getattr__(self, name: str) -> Any:
        """Returns `key` and the other attributes of the kernel that a call would run now."""
        if name.startswith("_"):
            raise AttributeError(name)
        if self._has_updates:
            self._apply_updates()
        return getattr(self._kernel, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the kernel without this process's environment, which may hold secrets."""
        return _unpickle, (self._fetch._replace(context=None), self._kernel._verified())  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return repr(self._kernel).replace("<tld", "<live tld", 1)

    def _queue_update(self, update: Rebuilt) -> None:
        """Queues a rebuild, from the listening thread. A successful one replaces all before it."""
        if update.fetched.library:
            self._latest_key = update.fetched.key
            self._function_state.called_differently |= update.fetched.calling != self._calling
            self._updates.clear()
        self._updates.append(update)
        self._has_updates = True

    def _apply_updates(self) -> None:
        if is_capturing():  # a CUDA graph must hold one version of a kernel
            return
        with _subscriber.switching:
            self._has_updates = False
            _subscriber.resume()
            with contextlib.suppress(IndexError):
                while True:
                    self._apply(self._updates.popleft())

    def _apply(self, update: Rebuilt) -> None:
        """Switches to a new build, or warns once for each edit that gives none."""
        fetched, file, line = update.fetched, self._fetch.file, 1
        if fetched.library:
            try:
                self._kernel, self._calling = Kernel(fetched), fetched.calling
                self._function_state.broken_revision = ""
                return
            except (ToolchainFault, RuntimeError) as error:
                reason = f" {error}"
        else:
            errors = [
                diagnostic for diagnostic in fetched.diagnostics if diagnostic.severity == "error"
            ]
            reason = str(CompileError(errors))
            file, line = (errors[0].file, errors[0].line) if errors else (file, line)
        if self._function_state.broken_revision != update.revision:
            self._function_state.broken_revision = update.revision
            message = f"`{self._fetch.name}` keeps its last good build:{reason}"
            warnings.warn_explicit(message, RuntimeWarning, file, line, module="tld")


def _unpickle(fetch: Fetch, fetched: Fetched) -> LiveKernel:
    context = driver.with_gpus(connection.current_context())
    return LiveKernel(fetch._replace(context=context), fetched, LiveFunctionState())


class _Subscriber:
    """Keeps the process's one connection for live kernels, and the thread that listens to it."""

    def __init__(self) -> None:
        self._kernels: weakref.WeakValueDictionary[int, LiveKernel] = weakref.WeakValueDictionary()
        self._numbers = itertools.count(1)
        self._connection: connection.Connection | None = None
        self._thread: threading.Thread | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def add(self, kernel: LiveKernel) -> None:
        with self._lock:
            self._kernels[next(self._numbers)] = kernel
            self._sync_subscriptions()
        self.resume()

    def resume(self) -> None:
        """Has the thread connect, and start a daemon if need be.

        Only the use of a kernel does that.
        """
        with self._lock:
            if self._connection is None:
                self._wanted.set()
                if self._thread is None:
                    self._thread = threading.Thread(target=self._run, name="tld-live", daemon=True)
                    self._thread.start()

    def _reset(self) -> None:
        self.switching = threading.RLock()
        self._lock = threading.Lock()
        self._wanted = threading.Event()
        self._thread = None
        self._disconnect()

    def _disconnect(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection, self._followed = None, set[int]()
            for kernel in self._kernels.values():
                kernel._has_updates = True

    def _run(self) -> None:
        while True:
            wanted = self._wanted.wait(_RECONNECT_SECONDS)
            self._wanted.clear()
            with contextlib.suppress(ToolchainFault, UsageError, OSError):
                if (
                    found := connection.connect_shared_or_private()
                    if wanted
                    else connection.connect_if_running()
                ):
                    self._listen(found)
            self._disconnect()
            time.sleep(_RECONNECT_SECONDS / 4)

    def _listen(self, found: connection.Connection) -> None:
        with self._lock:
            self._connection = found
            self._wanted.clear()
            self._sync_subscriptions()
        while True:
            self._deliver(found.receive())

    def _deliver(self, reply: object) -> None:
        if isinstance(reply, Rebuilt):
            if kernel := self._kernels.get(reply.number):
                kernel._queue_update(reply)
            with self._lock:
                self._sync_subscriptions()

    def _sync_subscriptions(self) -> None:
        """Tells the daemon of kernels that have come and gone.

        If sending fails, so does the thread's next read, which then reconnects.
        """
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


_subscriber = _Subscriber()
