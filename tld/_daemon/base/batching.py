"""This module lets requests that wait at the same time share one job.

Elaborations of one file share its import, and rehearsals of test files share one start of pytest.
The owner of a `Batcher` says which requests go together, and how to run them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tld._daemon.base.scheduler import Ticket

Result = TypeVar("Result")


@dataclass(eq=False, kw_only=True)
class BatchedRequest(Generic[Result]):
    """A request holds its urgency and its future result. A subclass adds what the job needs."""

    ticket: Ticket
    result: asyncio.Future[Result] = field(default_factory=asyncio.Future)

    def answer(self, result: Result) -> None:
        """Sets the result, unless the caller has stopped waiting for it."""
        if not self.result.done():
            self.result.set_result(result)


Request = TypeVar("Request", bound=BatchedRequest[Any])


class Batcher(Generic[Request]):
    """Groups requests into batches, and cancels a batch once nobody waits for its results.

    `choose` gets the waiting requests, oldest first, and the number of batches that are running.
    It returns the next batch, or an empty list to let the requests wait until a batch has ended.

    `attempt` runs one job for a batch. It is called again with the requests that it has left
    unanswered, which is how a batch goes on after one of its members has killed the worker.
    """

    def __init__(
        self,
        choose: Callable[[Iterator[Request], int], list[Request]],
        attempt: Callable[[list[Request], Ticket], Awaitable[None]],
        delay_seconds: float = 0,
    ) -> None:
        self._choose = choose
        self._attempt = attempt
        self._delay_seconds = delay_seconds
        self._waiting: dict[Request, None] = {}  # an ordered set
        self._running: set[asyncio.Task[None]] = set()

    def submit(self, request: Request) -> None:
        """Queues a request. The caller then awaits `request.result`."""
        self._waiting[request] = None
        request.result.add_done_callback(lambda _: self._waiting.pop(request, None))
        self._dispatch_later()

    def _dispatch_later(self) -> None:
        asyncio.get_running_loop().call_later(self._delay_seconds, self._dispatch)

    def _dispatch(self) -> None:
        while self._waiting and (batch := self._choose(iter(self._waiting), len(self._running))):
            self._start(batch)

    def _start(self, batch: list[Request]) -> None:
        ticket = Ticket(min(request.ticket.urgency for request in batch))
        task = asyncio.create_task(self._run(batch, ticket))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: self._dispatch_later())

        def cancel_if_abandoned(result: asyncio.Future[Any]) -> None:
            if result.cancelled() and not unanswered(batch):
                task.cancel()

        for request in batch:
            del self._waiting[request]
            request.ticket.on_urgency_raised = ticket.raise_urgency
            request.result.add_done_callback(cancel_if_abandoned)

    async def _run(self, batch: list[Request], ticket: Ticket) -> None:
        try:
            while remaining := unanswered(batch):
                await self._attempt(remaining, ticket)
        except Exception as error:
            for request in unanswered(batch):
                request.result.set_exception(error)


def unanswered(requests: list[Request]) -> list[Request]:
    """Returns the requests that have no result yet, and whose callers still wait."""
    return [request for request in requests if not request.result.done()]
