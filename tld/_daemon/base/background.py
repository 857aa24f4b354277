"""Work that no request waits for, but that `status --wait` and a clean stop do."""

import asyncio
import logging
from collections import deque
from collections.abc import Coroutine
from typing import Any

from tld._errors import ToolchainFault, UsageError

_log = logging.getLogger(__name__)


def first_cause(error: BaseException) -> BaseException:
    """The error behind the failure of a task group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def explained(error: BaseException) -> UsageError | ToolchainFault:
    """The error as a client is told of it. One that tld has no words for is logged."""
    cause = first_cause(error)
    if isinstance(cause, UsageError | ToolchainFault):
        return cause
    _log.error("the daemon failed", exc_info=error)
    return ToolchainFault(f"the daemon failed with {cause!r}; `tld logs` has the details")


class Background:
    def __init__(self, parent: "Background | None" = None) -> None:
        """A parent waits for this work as for its own."""
        self.failures: deque[str] = deque(maxlen=8)  # for `tld status`
        self._parent = parent
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        if self._parent:
            task = self._parent.start(work)
        else:
            task = asyncio.create_task(work)
            task.add_done_callback(self._note_failure)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def catch_up(self) -> None:
        """Wait for the work that has been started so far."""
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def finish(self, seconds: float | None = None) -> None:
        while self._tasks:
            _, unfinished = await asyncio.wait(self._tasks, timeout=seconds)
            if unfinished:
                return
            await asyncio.sleep(0)  # lets the tasks' callbacks run

    def _note_failure(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.failures.append(str(explained(error)))
