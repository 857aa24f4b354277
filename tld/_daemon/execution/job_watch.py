"""This module watches a running job from outside, to tell a stall from slow progress.

A worker limits its own CPU time, but it cannot notice that it waits for ever, or limit the
compilers that it starts. Wall-clock time alone ends no job, since it depends on the machine's load.
"""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tld._settings import Settings

NoteStep = Callable[[str, float], None]  # takes the pass under way, if any, and the job's seconds

_POLLS_IN_A_STALL = 4
_IDLE_SHARE = 0.01  # A job that uses less of a core than this is only polling.
_GRACE_SECONDS = 10


class JobWatch:
    """Reports one job's progress, and enforces its limits on CPU time and idle time."""

    def __init__(self, settings: Settings, note_step: NoteStep) -> None:
        self._settings = settings
        self._note_step = note_step
        self._has_progressed = False

    def note_result(self) -> None:
        """Restarts the limits, since one job may deliver results for many kernels."""
        self._has_progressed = True

    async def report_steps(self, folder: str) -> None:
        """Reports each second the step that the worker has written to its folder."""
        started = time.monotonic()
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(OSError):
                step = Path(folder, "step").read_text(errors="replace").strip()
                self._note_step(step, time.monotonic() - started)

    async def enforce_limits(self, pid: int) -> signal.Signals:
        """Signals a job that is past a limit, so that it writes its stack and ends.

        Returns only if the job goes on regardless. The result is the signal that it has ignored.
        """
        timeout = self._settings.cpu_seconds
        interval = self._settings.stall_seconds / _POLLS_IN_A_STALL
        idle_polls, used, used_at_last_result = 0, 0.0, 0.0
        while True:
            await asyncio.sleep(interval)
            with contextlib.suppress(psutil.Error):  # a process has just ended
                worker = psutil.Process(pid)
                processes = [worker, *worker.children(recursive=True)]
                forks = [one for one in processes if one.name() == worker.name()]
                before, used = used, sum(map(_cpu_seconds, processes))
                is_runnable = any(one.status() == psutil.STATUS_RUNNING for one in processes)
                is_busy = is_runnable or used - before > _IDLE_SHARE * interval
                idle_polls = 0 if is_busy or self._has_progressed else idle_polls + 1
                if self._has_progressed:
                    self._has_progressed, used_at_last_result = False, used
                if idle_polls == _POLLS_IN_A_STALL:
                    forks[-1].send_signal(signal.SIGALRM)  # The others wait for the innermost.
                elif idle_polls >= 2 * _POLLS_IN_A_STALL:
                    return signal.SIGALRM
                if any(_cpu_seconds(one) > timeout for one in processes if one not in forks):
                    forks[-1].send_signal(signal.SIGPROF)
                elif used - used_at_last_result > len(forks) * (2 * timeout + _GRACE_SECONDS):
                    return signal.SIGPROF


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system + times.children_user + times.children_system)
