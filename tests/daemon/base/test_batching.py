"""Requests that wait together share a job, which follows their urgency and their cancellation."""

import asyncio

from rig import until
from tld._daemon.base.batching import BatchedRequest, Batcher
from tld._daemon.base.scheduler import Ticket, Urgency


def submitted(attempt, count):
    batcher = Batcher(lambda waiting, running: list(waiting), attempt)
    requests = [BatchedRequest(ticket=Ticket(Urgency.BACKGROUND)) for _ in range(count)]
    for request in requests:
        batcher.submit(request)
    return requests


async def test_what_an_attempt_leaves_unanswered_is_attempted_again():
    async def answer_the_first(batch, ticket):
        batch[0].answer(len(batch))

    requests = submitted(answer_the_first, 3)
    assert [await request.result for request in requests] == [3, 2, 1]


async def test_a_batch_takes_any_members_urgency_and_ends_with_its_last_member():
    started = []

    async def wait_for_ever(batch, ticket):
        started.append((asyncio.current_task(), ticket))
        await asyncio.Event().wait()

    first, second = submitted(wait_for_ever, 2)
    ((task, ticket),) = await until(lambda: started, "the batch runs")
    second.ticket.raise_urgency(Urgency.CLIENT)
    assert ticket.urgency == Urgency.CLIENT
    first.result.cancel()
    await asyncio.sleep(0)
    assert not task.cancelling()
    second.result.cancel()
    await until(task.cancelled, "the job is cancelled")
