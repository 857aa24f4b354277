"""Tells a daemon that is busy from one that is stopped, as by SIGSTOP or a frozen cgroup."""

import contextlib
import os
import signal
import sys
import time

from tld._errors import ToolchainFault

# Silence is counted in waits and not by the clock, which also runs while a client is itself frozen.
TICK_SECONDS = 1.0
_PING_AFTER, _GIVE_UP_AFTER = 3, 10
_GIVE_UP_ON_RUNNING_AFTER = 120  # a machine may be that overloaded
_END_SECONDS = 30
_STATE, _CPU_TIMES = slice(0, 1), slice(11, 13)  # among the fields of `_status_of`


class Unresponsive(ToolchainFault):
    """Says that the daemon does not answer."""

    def __init__(self, pid: int) -> None:
        process = f", process {pid}," if pid else ""
        super().__init__(f"the daemon{process} does not answer; `tld stop` ends it")
        self.pid = pid


class Silence:
    """Tracks how long a daemon has sent nothing, and whether it is still using the CPU."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._ticks = 0
        self._cpu_time = ""
        self._was_busy = False

    def tick(self) -> bool:
        """Counts one wait that timed out. Returns whether it is time to send a ping."""
        self._ticks += 1
        before, self._cpu_time = self._cpu_time, " ".join(_status_of(self._pid)[_CPU_TIMES])
        self._was_busy = self._cpu_time != before
        return self._ticks == _PING_AFTER

    @property
    def is_too_long(self) -> bool:
        if self._ticks < _GIVE_UP_AFTER:
            return False
        is_busy = self._was_busy or _state_of(self._pid) == "R"
        return not is_busy or self._ticks >= _GIVE_UP_ON_RUNNING_AFTER


def kill_unresponsive(pid: int) -> None:
    """Kills a silent daemon, so that another can start, and says so on stderr."""
    if sys.stderr:
        print(f"tld: the daemon, process {pid}, does not answer; starting another", file=sys.stderr)
    end(pid, signal.SIGKILL)


def end(pid: int, how: signal.Signals) -> None:
    """Sends a signal to a daemon, and waits until it has ended."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, how)
    wait_for_end(pid)


def wait_for_end(pid: int) -> None:
    """Waits until a process has ended. Raises ToolchainFault if it does not."""
    deadline = time.monotonic() + _END_SECONDS
    while _state_of(pid) not in ("", "Z"):
        if time.monotonic() > deadline:
            raise ToolchainFault(f"the daemon, process {pid}, has not stopped; see `tld logs`")
        time.sleep(0.01)


def _state_of(pid: int) -> str:
    return "".join(_status_of(pid)[_STATE])


def _status_of(pid: int) -> list[str]:
    """Returns the fields of a process's `stat` file after its name, or none if it has gone."""
    try:
        with open(f"/proc/{pid}/stat", errors="replace") as file:
            return file.read().rpartition(") ")[2].split()
    except OSError:
        return []
