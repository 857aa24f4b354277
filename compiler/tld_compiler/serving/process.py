"""Limits a worker's time and memory, and records where it died."""

import contextlib
import ctypes
import faulthandler
import os
import resource
import signal
import traceback
from collections.abc import Callable
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_MOST_FORKS = 6
_STEP_BYTES = 80
# The first is sent when the CPU time has run out, and the second by the daemon after a stall.
_DEADLINE_SIGNALS = (signal.SIGPROF, signal.SIGALRM)
_libc = ctypes.CDLL(None)
_timeout = 0.0
_step_file = -1


def isolate(scratch: str, server: int) -> None:
    """Moves this process into a process group and a folder of its own. The daemon removes both."""
    global _step_file
    os.setpgid(0, 0)
    die_with(server)
    folder = os.path.join(scratch, str(os.getpid()))
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    os.environ["TMPDIR"] = folder
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    stack = os.open("stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(stack, all_threads=False)
    for deadline in _DEADLINE_SIGNALS:
        # Chained to the default action, so that it ends even a loop in native code.
        faulthandler.register(deadline, stack, all_threads=False, chain=True)
    _step_file = os.open("step", os.O_WRONLY | os.O_CREAT, 0o600)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def limit(timeout: float, memory_bytes: int) -> None:
    """Limits this process's CPU time, and the memory that it may take beyond what it has."""
    global _timeout
    _timeout = timeout
    restart_clock()
    with open("/proc/self/statm") as statm:
        in_use = int(statm.read().split()[5]) * resource.getpagesize()
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = in_use + memory_bytes
    soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def restart_clock(seconds: float | None = None) -> None:
    """Gives this process `seconds` more of CPU time, and at most the job's `timeout`."""
    signal.setitimer(signal.ITIMER_PROF, _timeout if seconds is None else min(seconds, _timeout))


def note_step(name: str) -> None:
    """Records which pass is under way. The daemon reads that if the job takes long."""
    with contextlib.suppress(OSError):  # outside a worker there is no such file
        os.pwrite(_step_file, name.encode().ljust(_STEP_BYTES), 0)


def discard_output() -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    os.dup2(null, 2)
    os.close(null)


class Fork:
    """Runs `work` in a child with a limit of CPU time of its own."""

    def __init__(self, work: Callable[[], object], seconds: float | None = None) -> None:
        parent = os.getpid()
        self._returned, self._announce = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                die_with(parent)
                restart_clock(seconds)
                work()
                os.write(self._announce, b"!")
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)

    def wait(self) -> int:
        """Waits for the child, and returns its exit code, or minus the signal that killed it.

        0 means that `work` returned: a child that calls `os._exit(0)` by itself reports 255.
        """
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        os.write(self._announce, b"?")
        finished = os.read(self._returned, 1) == b"!"
        os.close(self._returned)
        os.close(self._announce)
        restart_clock()
        return status or (0 if finished else 255)


def in_fork(work: Callable[[], object], seconds: float | None = None) -> int:
    """Runs `work` in a child, and returns its status as `Fork.wait` does."""
    return Fork(work, seconds).wait()


def forks_at_once() -> int:
    """Returns how many forks one job may run together, leaving cores for other jobs."""
    return min(len(os.sched_getaffinity(0)), _MOST_FORKS)


def die_as(status: int) -> None:
    """Ends this process with a child's status, and keeps the child's stack as the record of why."""
    if status < 0:
        faulthandler.disable()
        for deadline in _DEADLINE_SIGNALS:
            faulthandler.unregister(deadline)
        os.kill(os.getpid(), -status)
    os._exit(status if status > 0 else 1)


def start_over() -> None:
    """Ends this process as if killed from outside, so the daemon gives the job to a new worker."""
    os.kill(os.getpid(), signal.SIGKILL)


def give_up(reason: str) -> NoReturn:
    """Ends a fast lowering, so that the daemon has the job done again with plain lowering."""
    print(reason, flush=True)
    os._exit(1)


def die_with(parent: int) -> None:
    """Has the kernel kill this process when its parent ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
