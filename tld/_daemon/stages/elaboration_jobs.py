"""This module runs elaborations as jobs, in which the tasks of one file share its import."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tld._daemon.base.batching import BatchedRequest, Batcher
from tld._daemon.base.scheduler import Ticket
from tld._daemon.base.scope import Scope
from tld._daemon.diagnostics import crashes
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied
from tld._protocol.jobs import Elaborate, Elaborated, Imported, Inputs, Program, Task
from tld._protocol.model import Finding
from tld._source.discovery import SourceFile

_MAX_TASKS = 32  # in one job


@dataclass(eq=False)
class ElaborationRequest(BatchedRequest[Elaborated]):
    """Asks for one kernel to be elaborated with one set of arguments."""

    scope: Scope
    toolchain: Toolchain
    source: SourceFile
    program: Program
    task: Task
    import_crash: tuple[Finding, Inputs] | None = None  # what ended an import of the whole file

    def answer(self, result: Elaborated) -> None:
        """Sets the result, with a record of any earlier crash of the file's import."""
        if self.import_crash:
            finding, read = self.import_crash
            inputs = read._replace(files=result.inputs.files | read.files)
            result = result._replace(inputs=inputs, import_failure=finding)
        super().answer(result)


def batcher_for(executor: Executor) -> Batcher[ElaborationRequest]:
    """Returns a batcher that groups the requests made in one turn of the event loop."""
    return Batcher(_next_batch, lambda batch, ticket: _attempt(executor, batch, ticket))


def _next_batch(waiting: Iterator[ElaborationRequest], running: int) -> list[ElaborationRequest]:
    first = next(waiting)

    def can_share_import(request: ElaborationRequest) -> bool:
        # A replay runs the whole file again, up to one call.
        has_replay = any(one.task.specialization.marks.replay for one in (first, request))
        is_same_import = request.toolchain == first.toolchain and request.program == first.program
        return is_same_import and not has_replay

    others = itertools.takewhile(can_share_import, waiting)
    return [first, *itertools.islice(others, _MAX_TASKS - 1)]


async def _attempt(executor: Executor, batch: list[ElaborationRequest], ticket: Ticket) -> None:
    """Runs one job. If the worker dies, only the requests that caused that are answered."""
    first = batch[0]
    remaining: list[ElaborationRequest] | None = None  # None until the file is imported

    def receive(reply: object) -> None:
        nonlocal remaining
        if isinstance(reply, Imported):
            remaining = list(batch)
        elif isinstance(reply, Elaborated) and remaining:
            remaining.pop(0).answer(reply)

    job = Elaborate(first.program, [request.task for request in batch])
    try:
        await executor.run(first.scope, first.toolchain, job, ticket, receive)
    except JobDied as death:
        doing = "importing the file" if remaining is None else "running the kernel's Python"
        finding = crashes.finding_for(death, doing, first.scope, first.toolchain)
        if remaining is None:
            _handle_import_crash(batch, finding, death.inputs)
        elif remaining:
            remaining[0].answer(Elaborated(death.inputs, [finding]))


def _handle_import_crash(batch: list[ElaborationRequest], finding: Finding, inputs: Inputs) -> None:
    """Sets the batch up to retry with a partial import if that may help, or else fails it.

    A partial import leaves out the file's script part and its other kernels. If the crash is inside
    some of the requested kernels even so, only those fail.
    """
    source, program = batch[0].source, batch[0].program
    places = [finding.position, *(related.position for related in finding.related)]
    lines = [place.line for place in places if place and place.file == source.path]
    crashed_kernels = {
        kernel.name
        for kernel in source.kernels
        if any(kernel.first_line <= line <= kernel.end_line for line in lines)
    }
    if not program.may_skip_statements and (crashed_kernels or source.outline.drives):
        for request in batch:
            request.program = program._replace(may_skip_statements=True)
            request.import_crash = finding, inputs
        return
    at_fault = [request for request in batch if request.task.kernel in crashed_kernels]
    for request in at_fault or batch:
        request.answer(Elaborated(inputs, [finding]))
