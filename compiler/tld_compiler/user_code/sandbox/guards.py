"""Finds out which guards this machine offers, and puts them on a worker."""

import contextlib
import os
from collections.abc import Callable

from tld._protocol import access_log
from tld._protocol.jobs import Guards
from tld_compiler.serving import process
from tld_compiler.user_code.sandbox import landlock, seccomp
from tld_compiler.user_code.sandbox.observation import Observation, ObserverForkServer
from tld_compiler.user_code.sandbox.observer import ObserverSettings


class Sandbox:
    """The operating system's guards. The server makes this while small; workers inherit it."""

    def __init__(self, scratch: str) -> None:
        self._scratch = os.path.realpath(scratch)
        self.fork_server = ObserverForkServer()
        self._observation: Observation | None = None
        seccomp.observing_filter()
        self.guards = Guards(
            observer=_works(self._try_observer),
            landlock=_works(lambda: landlock.restrict_writes_to(self._scratch)),
            seccomp=_works(self._try_seccomp),
        )

    def prepare(self) -> None:
        """Starts this worker's observer, which can be done while the worker waits for its job."""
        if self.guards.observer and self._observation is None:
            self._observation = self.fork_server.observer()

    def enter(
        self, folder: str, unwatched: list[str], cores: list[int], native_writes: bool
    ) -> None:
        """Puts every guard that the machine offers on this process, for good.

        `folder` is the worker's own, and holds the access log. `native_writes` allows native code
        to write where no guard can tell the scratch folder from others.
        """
        guards = self.guards
        if guards.landlock:
            landlock.restrict_writes_to(self._scratch)
        self.prepare()
        if self._observation:
            settings = ObserverSettings(
                os.getpid(), folder, self._scratch, unwatched, guards.landlock, cores
            )
            try:
                self._observation.begin(settings)
            except OSError:
                process.start_over()
            return
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cores)
        if guards.seccomp:
            seccomp.refuse(writes=not guards.landlock and not native_writes)

    def check_observer(self) -> None:
        """Restarts the job if the observer has died, since system calls fail from then on."""
        if self._observation and self._observation.is_lost():
            process.start_over()

    def _try_observer(self) -> bool:
        path = f"{self._scratch}/{access_log.FILE_NAME}"
        with open(path, "wb"):
            observation = self.fork_server.observer()
        observation.begin(ObserverSettings(os.getpid(), self._scratch, self._scratch, [], False))
        return os.path.isdir("/") and os.path.getsize(path) > 0

    def _try_seccomp(self) -> bool:
        seccomp.refuse(writes=True)
        try:
            os.close(os.open(os.devnull, os.O_WRONLY))
        except PermissionError:
            return True
        return False


def _works(attempt: Callable[[], bool]) -> bool:
    """Returns whether `attempt` succeeds. It runs in a fork, since no guard can be taken off."""
    pid = os.fork()
    if pid == 0:
        with contextlib.suppress(BaseException):
            os._exit(0 if attempt() else 1)
        os._exit(1)
    return os.waitpid(pid, 0)[1] == 0
