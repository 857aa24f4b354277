"""Tasks that share one import of their file, and so one job."""

import asyncio

from tld._daemon.base.scheduler import Ticket, Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.diagnostics import crashes
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied
from tld._protocol.jobs import Elaborate, Elaborated, Imported, Inputs, Program, Task
from tld._protocol.model import Finding
from tld._source.discovery import SourceFile

_MOST_TASKS = 32

_Result = asyncio.Future[Elaborated]


class Batch:
    """It takes tasks until the event loop's next turn, and ends when nobody waits for it."""

    def __init__(
        self,
        executor: Executor,
        scope: Scope,
        toolchain: Toolchain,
        source: SourceFile,
        program: Program,
    ) -> None:
        self.ticket = Ticket(scope.urgency)
        self._executor = executor
        self._scope = scope
        self._toolchain = toolchain
        self._source = source
        self._program = program
        self._tasks: dict[_Result, Task] = {}
        self._is_open = True
        self._import_death: tuple[Finding, Inputs] | None = None
        self._work = asyncio.create_task(self._run())

    def takes(self, toolchain: Toolchain, program: Program, task: Task) -> bool:
        """A replay runs the file anew, so it cannot share an import."""
        return (
            self._is_open
            and len(self._tasks) < _MOST_TASKS
            and (toolchain, program) == (self._toolchain, self._program)
            and not any(map(_is_replay, [task, *self._tasks.values()]))
        )

    async def result_of(self, task: Task, urgency: Urgency) -> Elaborated:
        self.ticket.raise_urgency(urgency)
        result: _Result = asyncio.get_running_loop().create_future()
        self._tasks[result] = task
        try:
            return await result
        finally:
            if result.cancelled() and not self._awaited():
                self._is_open = False
                self._work.cancel()

    def _awaited(self) -> list[_Result]:
        return [result for result in self._tasks if not result.done()]

    async def _run(self) -> None:
        self._is_open = False
        try:
            while awaited := self._awaited():
                await self._attempt(awaited)
        except Exception as error:
            for result in self._awaited():
                result.set_exception(error)

    async def _attempt(self, awaited: list[_Result]) -> None:
        """Run one job. If it dies, fail the tasks that killed it and leave the others undone."""
        undone: list[_Result] | None = None  # None until the file is imported

        def receive(reply: object) -> None:
            nonlocal undone
            if isinstance(reply, Imported):
                undone = list(awaited)
            elif isinstance(reply, Elaborated) and undone:
                self._finish(undone.pop(0), reply)

        job = Elaborate(self._program, [self._tasks[result] for result in awaited])
        try:
            await self._executor.run(self._scope, self._toolchain, job, self.ticket, receive)
        except JobDied as death:
            doing = "importing the file" if undone is None else "running the kernel's Python"
            finding = crashes.finding_for(death, doing, self._scope, self._toolchain)
            if undone is None:
                guilty = self._failed_by_import(awaited, finding, death.inputs)
            else:
                guilty = undone[:1]
            for result in guilty:
                self._finish(result, Elaborated(death.inputs, [finding]))

    def _failed_by_import(
        self, awaited: list[_Result], finding: Finding, inputs: Inputs
    ) -> list[_Result]:
        """None yet, if a script or another kernel was the cause: the short cut may avoid that."""
        places = [finding.position, *(remark.position for remark in finding.related)]
        lines = [place.line for place in places if place and place.file == self._source.path]
        inside = {
            kernel.name
            for kernel in self._source.kernels
            if any(kernel.first_line <= line <= kernel.end_line for line in lines)
        }
        if not self._program.short_cut and (inside or self._source.outline.drives):
            self._program = self._program._replace(short_cut=True)
            self._import_death = finding, inputs
            return []
        return [result for result in awaited if self._tasks[result].kernel in inside] or awaited

    def _finish(self, result: _Result, elaborated: Elaborated) -> None:
        if self._import_death:
            finding, read = self._import_death
            inputs = read._replace(files=elaborated.inputs.files | read.files)
            elaborated = elaborated._replace(inputs=inputs, import_failure=finding)
        if not result.done():
            result.set_result(elaborated)


def _is_replay(task: Task) -> bool:
    return task.specialization.marks.replay is not None
