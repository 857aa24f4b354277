"""Keeps a worker's process within bounds, and leaves a trace of where it died."""

import ctypes
import faulthandler
import os
import resource
import signal
import traceback
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)
_timeout = 0.0


def isolate(scratch: str, server: int) -> None:
    """Move into a process group and a folder of our own. The daemon removes both."""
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
    # Chained to the default action, so the deadline ends even a loop in native code.
    faulthandler.register(signal.SIGALRM, stack, all_threads=False, chain=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def limit(timeout: float, memory_bytes: int) -> None:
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
    signal.setitimer(signal.ITIMER_REAL, _timeout if seconds is None else min(seconds, _timeout))


def discard_output() -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    os.dup2(null, 2)
    os.close(null)


def in_fork(work: Callable[[], object], seconds: float | None = None) -> int:
    """Run `work` in a child with a deadline of its own. Returns a status as `Exited` has it.

    0 means that `work` returned: a child that calls `os._exit(0)` by itself reports 255.
    """
    signal.setitimer(signal.ITIMER_REAL, 0)
    parent = os.getpid()
    returned, announce = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    pid = os.fork()
    if pid == 0:
        try:
            die_with(parent)
            restart_clock(seconds)
            work()
            os.write(announce, b"!")
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    os.write(announce, b"?")
    finished = os.read(returned, 1) == b"!"
    os.close(returned)
    os.close(announce)
    restart_clock()
    return status or (0 if finished else 255)


def die_as(status: int) -> None:
    """End the way a child did, leaving its stack as the record of why."""
    if status < 0:
        faulthandler.disable()
        faulthandler.unregister(signal.SIGALRM)
        os.kill(os.getpid(), -status)
    os._exit(status if status > 0 else 1)


def start_over() -> None:
    """End as if killed from outside, upon which the daemon gives the job to a new worker."""
    os.kill(os.getpid(), signal.SIGKILL)


def die_with(parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
