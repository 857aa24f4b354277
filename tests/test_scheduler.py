"""Who gets a slot, and when shared work is dropped."""

import asyncio

import pytest

from tld._daemon.base import scheduler
from tld._daemon.base.scheduler import Flights, Slots, Ticket, Urgency
from tld._daemon.execution.first_compiles import FirstCompiles
from tld._errors import ToolchainFault
from tld._protocol.jobs import Compile, DeviceBinary, DeviceInput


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
    late.hasten(Urgency.CLIENT)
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
    flights, runs, started = Flights(), [], asyncio.Event()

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


async def test_only_compiles_that_need_the_same_header_wait_for_the_first():
    def job(header, name, target="sm_90a"):
        source = f'#include <{header}>\nextern "C" __global__ void {name}() {{}}'
        return Compile(DeviceInput(source, target, [], {}, "auto"), "", None)

    compiles, second = FirstCompiles(), job("a.h", "two")
    with compiles.running(job("a.h", "one")):
        made = compiles.under_way(second)
        assert not made.is_set()
        assert not compiles.under_way(job("b.h", "two"))
        assert not compiles.under_way(job("a.h", "two", "sm_80"))
        assert not compiles.under_way(second._replace(binary=DeviceBinary("nvrtc", b"cubin")))
    assert made.is_set()
    with compiles.running(second):
        assert not compiles.under_way(job("a.h", "three"))
