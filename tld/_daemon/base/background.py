"""Work that no request waits for, but that `status --wait` and a clean stop do."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

_log = logging.getLogger(__name__)


def first_cause(error: BaseException) -> BaseException:
    """The error behind the failure of a task group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


class Background:
    def __init__(self, parent: "Background | None" = None) -> None:
        """A parent waits for this work as for its own."""
        self._parent = parent
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        if self._parent:
            task = self._parent.start(work)
        else:
            task = asyncio.create_task(work)
            task.add_done_callback(_log_failure)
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


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and task.exception():
        _log.error("background work failed", exc_info=task.exception())
