"""The scheduler gives slots by urgency, and drops shared work that nobody waits for."""

import asyncio

import pytest

from tld._daemon.base import scheduler
from tld._daemon.base.scheduler import SingleFlight, Slots, Ticket, Urgency
from tld._errors import ToolchainFault


async def enqueue(slots, *urgencies):
    tickets = [Ticket(urgency) for urgency in urgencies]
    tasks = [asyncio.create_task(slots.acquire(ticket)) for ticket in tickets]
    await asyncio.sleep(0)
    slots.tasks = [*getattr(slots, "tasks", []), *tasks]
    return tickets


async def test_urgent_work_does_not_wait_for_background_work():
    slots = Slots(1)
    first, _, edit, client, _ = await enqueue(
        slots, *[Urgency.BACKGROUND] * 2, Urgency.EDIT, *[Urgency.CLIENT] * 2
    )
    assert slots.running == {first, edit, client}


async def test_a_free_slot_goes_to_the_most_urgent_and_joining_hastens():
    slots = Slots(1)
    first, early, late = await enqueue(slots, Urgency.CLIENT, *[Urgency.BACKGROUND] * 2)
    late.raise_urgency(Urgency.CLIENT)
    first.release()
    assert slots.running == {late}
    late.release()
    assert slots.running == {early}


async def test_a_full_queue_refuses_at_once(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_QUEUED", 1)
    slots = Slots(1)
    await enqueue(slots, Urgency.CLIENT, Urgency.CLIENT)
    with pytest.raises(ToolchainFault, match="jobs are waiting"):
        await slots.acquire(Ticket(Urgency.CLIENT))


async def test_shared_work_runs_once_and_ends_when_the_last_waiter_leaves():
    flights, runs, started = SingleFlight(), [], asyncio.Event()

    async def work(flight):
        runs.append(flight)
        started.set()
        await asyncio.Event().wait()

    waiters = [asyncio.create_task(flights.join("key", Urgency.CLIENT, work)) for _ in range(2)]
    await started.wait()
    (flight,) = runs
    waiters[0].cancel()
    await asyncio.wait(waiters[:1])
    assert not flight.task.cancelling()
    waiters[1].cancel()
    await asyncio.wait([flight.task])
    assert flight.task.cancelled()


async def test_idle_work_waits_for_all_other_and_never_holds_it_up():
    slots = Slots(1)
    first, idle, second = (
        Ticket(Urgency.BACKGROUND),
        Ticket(Urgency.IDLE),
        Ticket(Urgency.BACKGROUND),
    )
    await slots.acquire(first)
    waiting = asyncio.create_task(slots.acquire(idle))
    await asyncio.sleep(0)
    assert slots.running == {first}
    first.release()
    await waiting
    await slots.acquire(second)
    assert slots.running == {idle, second}
