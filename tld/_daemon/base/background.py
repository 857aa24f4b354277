"""This module tracks work that no request waits for, but `status --wait` and a clean stop do."""

import asyncio
import logging
from collections import deque
from collections.abc import Coroutine
from typing import Any

from tld._errors import ToolchainFault, UsageError

_log = logging.getLogger(__name__)


def first_cause(error: BaseException) -> BaseException:
    """Returns the first error inside an exception group, or else the error itself."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def as_client_error(error: BaseException) -> UsageError | ToolchainFault:
    """Returns the error to send to a client. An unexpected one is logged and called a fault."""
    cause = first_cause(error)
    if isinstance(cause, UsageError | ToolchainFault):
        return cause
    _log.error("the daemon failed", exc_info=error)
    return ToolchainFault(f"the daemon failed with {cause!r}; `tld logs` has the details")


class Background:
    """Keeps a set of tasks that can be waited for, and the messages of their latest failures."""

    def __init__(self, parent: "Background | None" = None) -> None:
        """Takes an optional parent, which then waits for these tasks as for its own."""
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
        """Waits for the tasks that have been started so far, but not for later ones."""
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def finish(self, seconds: float | None = None) -> None:
        """Waits until no task is left, or until one has kept it waiting for `seconds`."""
        while self._tasks:
            _, unfinished = await asyncio.wait(self._tasks, timeout=seconds)
            if unfinished:
                return
            await asyncio.sleep(0)  # lets the tasks' callbacks run

    def _note_failure(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.failures.append(str(as_client_error(error)))
