"""This module decides which jobs run: equal requests share one, and the most urgent go first."""

import asyncio
import enum
import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from tld._errors import ToolchainFault

MAX_QUEUED = 20_000

Result = TypeVar("Result")


class Urgency(enum.IntEnum):
    """Orders the jobs that wait for a slot. A lower value goes first."""

    CLIENT = 0  # a program or a person is waiting
    EDIT = 1  # the kernel that was just changed
    BACKGROUND = 2
    IDLE = 3  # it starts only when nothing else runs, and takes no other job's slot


class Ticket:
    """Holds a job's claim to a slot. Its urgency rises when a more urgent client joins the job."""

    def __init__(self, urgency: Urgency) -> None:
        self.urgency = urgency
        self.slots: Slots | None = None
        self.on_urgency_raised: Callable[[Urgency], None] | None = None  # tells the jobs it needs

    def raise_urgency(self, urgency: Urgency) -> None:
        if urgency < self.urgency:
            if self.slots:
                self.slots.requeue(self, urgency)
            self.urgency = urgency
            if self.on_urgency_raised:
                self.on_urgency_raised(urgency)

    def release(self) -> None:
        if self.slots:
            self.slots.release(self)


class Slots:
    """Lets `size` jobs run at once, in order of urgency.

    A waiting client and an edit may each start one job more, so they never wait for background
    work.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.running: set[Ticket] = set()
        self.last_busy = 0.0  # when a job that someone waits for last ended
        self._queues: list[dict[Ticket, asyncio.Future[None]]] = [{} for _ in Urgency]

    @property
    def queued(self) -> int:
        return sum(map(len, self._queues))

    async def acquire(self, ticket: Ticket) -> None:
        """Waits for a slot. The caller releases the ticket, whether or not this returns."""
        if self.queued >= MAX_QUEUED:
            raise ToolchainFault(f"more than {MAX_QUEUED} jobs are waiting; try again later")
        ticket.slots = self
        granted = self._queues[ticket.urgency][ticket] = asyncio.get_running_loop().create_future()
        self._grant()
        await granted

    def release(self, ticket: Ticket) -> None:
        ticket.slots = None
        if ticket.urgency != Urgency.IDLE:
            self.last_busy = time.monotonic()
        self._queues[ticket.urgency].pop(ticket, None)
        self.running.discard(ticket)
        self._grant()

    def requeue(self, ticket: Ticket, urgency: Urgency) -> None:
        if ticket in self._queues[ticket.urgency]:
            self._queues[urgency][ticket] = self._queues[ticket.urgency].pop(ticket)
            ticket.urgency = urgency
            self._grant()

    def _grant(self) -> None:
        for urgency, queue in zip(Urgency, self._queues, strict=True):
            while queue and self._has_room(urgency):
                ticket = next(iter(queue))
                granted = queue.pop(ticket)
                if not granted.done():
                    self.running.add(ticket)
                    granted.set_result(None)

    def _has_room(self, urgency: Urgency) -> bool:
        working = sum(ticket.urgency != Urgency.IDLE for ticket in self.running)
        if urgency == Urgency.IDLE:
            return not working and len(self.running) < max(1, self.size // 2)
        if working < self.size:
            return True
        return urgency != Urgency.BACKGROUND and all(t.urgency != urgency for t in self.running)


class Flight(Generic[Result]):
    """Holds one piece of work that is under way, and counts those who wait for its result."""

    def __init__(self, urgency: Urgency) -> None:
        self.ticket = Ticket(urgency)
        self.result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self.waiters = 0
        self.task: asyncio.Task[None] | None = None

    def resolve(self, result: Result) -> None:
        """Gives the waiters their result. The work may go on, and is then no longer cancelled."""
        if not self.result.done():
            self.result.set_result(result)


class SingleFlight:
    """Runs one piece of work for each key, however many ask, and cancels it when all have left."""

    def __init__(self) -> None:
        self._flights: dict[str, Flight[Any]] = {}

    async def join(
        self, key: str, urgency: Urgency, work: Callable[[Flight[Result]], Awaitable[Result]]
    ) -> Result:
        """Returns the result of the work for `key`, and starts `work` if none is under way."""
        flight = self._flights.get(key)
        if flight is None or flight.result.done():
            flight = self._flights[key] = Flight(urgency)
            flight.task = asyncio.create_task(self._run(key, flight, work))
        flight.ticket.raise_urgency(urgency)
        flight.waiters += 1
        try:
            result: Result = await asyncio.shield(flight.result)
        finally:
            flight.waiters -= 1
            if not flight.waiters and not flight.result.done() and flight.task:
                flight.result.cancel()
                flight.task.cancel()
                self._forget(key, flight)
        return result

    def raise_urgency(self, key: str, urgency: Urgency) -> None:
        if flight := self._flights.get(key):
            flight.ticket.raise_urgency(urgency)

    async def finished(self, key: str) -> None:
        """Waits until the work for `key` has ended, which may be after it has given its result."""
        if (flight := self._flights.get(key)) and flight.task:
            await asyncio.wait([flight.task])

    async def _run(
        self, key: str, flight: Flight[Result], work: Callable[[Flight[Result]], Awaitable[Result]]
    ) -> None:
        try:
            flight.resolve(await work(flight))
        except Exception as error:
            if not flight.result.done():
                flight.result.set_exception(error)
        finally:
            flight.result.cancel()
            self._forget(key, flight)

    def _forget(self, key: str, flight: Flight[Any]) -> None:
        if self._flights.get(key) is flight:
            del self._flights[key]
