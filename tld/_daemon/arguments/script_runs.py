"""Runs rehearsals as jobs. Test files that wait together share one, and one import of a library."""

import asyncio
import logging
import math
import os
from dataclasses import dataclass, field

from tld import _paths
from tld._daemon.base.scheduler import Ticket
from tld._daemon.base.scope import Scope
from tld._daemon.diagnostics import crashes
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied
from tld._protocol.jobs import Inputs, Program
from tld._protocol.model import Finding
from tld._protocol.rehearsal import (
    AS_SCRIPT,
    ObservedCall,
    RehearsalGoal,
    RehearsalStarted,
    Rehearse,
    Rehearsed,
    ScriptRun,
)

_ATTEMPTS = 3  # each without the kernels and tests that ended the earlier ones
_GATHERING_SECONDS = 0.05
_SHARE = (8, 48)  # the errands of a job: at least, if so many wait, and at most

_log = logging.getLogger(__name__)


@dataclass
class RehearsalProgress:
    """What a rehearsal has sent so far."""

    calls: dict[int, ObservedCall] = field(default_factory=dict)
    inputs: Inputs = field(default_factory=Inputs)
    failures: dict[str, Finding] = field(default_factory=dict)
    running: dict[int, str] = field(default_factory=dict)  # the kernels whose Python is
    test: str = AS_SCRIPT
    has_died: bool = False  # by a crash, a kill or a time-out, so that calls may be missing

    def add(self, result: object) -> None:
        if isinstance(result, ObservedCall):
            self.calls[result.number] = result._replace(file=_paths.absolute(result.file))
            self.running.pop(result.number, None)
            if result.state == "running":
                self.running[result.number] = f"{result.file}:{result.kernel}"
        elif isinstance(result, Rehearsed):
            self.inputs, self.test = result.inputs or self.inputs, result.test
            self.failures |= result.failures


@dataclass(eq=False)
class _Request:
    scope: Scope
    toolchain: Toolchain
    program: Program
    run: ScriptRun
    ticket: Ticket
    result: asyncio.Future[RehearsalProgress]
    progress: RehearsalProgress = field(default_factory=RehearsalProgress)

    @property
    def world(self) -> object:
        """Equal for those that can share a job."""
        program = self.program._replace(file="", module="", source=b"", kernel_lines={})
        return self.toolchain, self.scope.settings, program._replace(trailing_path=[])


class ScriptRuns:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._waiting: list[_Request] = []
        self._jobs: dict[asyncio.Task[None], list[_Request]] = {}

    async def run(
        self,
        scope: Scope,
        toolchain: Toolchain,
        program: Program,
        goal: RehearsalGoal | None,
        ticket: Ticket,
    ) -> RehearsalProgress:
        loop, run = asyncio.get_running_loop(), ScriptRun(program.file, goal)
        request = _Request(scope, toolchain, program, run, ticket, loop.create_future())
        if not run.is_for_tests:
            await self._carry_out([request])
            return request.result.result()
        self._waiting.append(request)
        loop.call_later(_GATHERING_SECONDS, self._start_jobs)
        try:
            return await request.result
        except asyncio.CancelledError:
            for job, requests in self._jobs.items():
                if not _unanswered(requests):
                    job.cancel()
            raise

    def _start_jobs(self) -> None:
        """One for each slot. Those that must wait for a slot anyway wait here, for company."""
        slots = self._executor.slots.size
        self._waiting = sorted(_unanswered(self._waiting), key=lambda r: r.ticket.urgency)
        while self._waiting and len(self._jobs) < slots:
            world = self._waiting[0].world
            alike = [request for request in self._waiting if request.world == world]
            alike[1:] = sorted(alike[1:], key=lambda request: request.run.file)
            requests = alike[: min(max(math.ceil(len(alike) / slots), _SHARE[0]), _SHARE[1])]
            self._waiting = [request for request in self._waiting if request not in requests]
            job = asyncio.create_task(self._carry_out(requests))
            self._jobs[job] = requests
            job.add_done_callback(self._end_job)

    def _end_job(self, job: asyncio.Task[None]) -> None:
        del self._jobs[job]
        asyncio.get_running_loop().call_later(_GATHERING_SECONDS, self._start_jobs)

    async def _carry_out(self, requests: list[_Request]) -> None:
        try:
            while unanswered := _unanswered(requests):
                await self._attempt(unanswered)
        except Exception as error:
            for request in _unanswered(requests):
                request.result.set_exception(error)

    async def _attempt(self, requests: list[_Request]) -> None:
        first, left = requests[0], list(requests)
        files = {request.run.file for request in requests}
        folders = [folder for request in requests for folder in request.program.trailing_path]
        program = first.program._replace(trailing_path=list(dict.fromkeys(folders)))
        first.progress.running, first.progress.test = {}, AS_SCRIPT

        to_skip = 0  # after a restart: the errands that are answered already

        def receive(result: object) -> None:
            nonlocal to_skip
            if isinstance(result, RehearsalStarted):
                to_skip = len(requests) - len(left)
            if to_skip or not left:
                if to_skip and isinstance(result, Rehearsed) and result.is_over:
                    to_skip -= 1
                return
            request, progress = left[0], left[0].progress
            progress.add(result)
            if isinstance(result, Rehearsed):
                name = os.path.basename(request.run.file)
                request.scope.note_job(f"rehearsing {name} {result.test}".rstrip())
                if result.is_over:
                    _answer(left.pop(0), files)

        job = Rehearse(program, [request.run for request in requests])
        try:
            await self._executor.run(first.scope, first.toolchain, job, first.ticket, receive)
        except JobDied as death:
            _log.info("the rehearsal of %s ended with status %d", program.file, death.status)
            if len(left) == len(requests) > 1 and first.progress.test == AS_SCRIPT:
                await self._carry_out(left[: len(left) // 2])  # any of them may be the cause
            elif left and not _may_go_on(left[0], death):
                _answer(left[0], files)
        else:
            for request in left:
                _answer(request, files)


def _unanswered(requests: list[_Request]) -> list[_Request]:
    return [request for request in requests if not request.result.done()]


def _may_go_on(request: _Request, death: JobDied) -> bool:
    """Without the kernel or the test that has ended the job, if there is one."""
    progress, run = request.progress, request.run
    progress.has_died = True
    progress.inputs = progress.inputs._replace(files=death.inputs.files | progress.inputs.files)
    if not progress.running:
        why = crashes.finding_for(death, "running the file", request.scope, request.toolchain)
        progress.failures[progress.test] = why
    culprit = progress.running.popitem()[1] if progress.running else progress.test
    request.run = run._replace(fatal=[*run.fatal, culprit])
    return bool(culprit) and len(request.run.fatal) < _ATTEMPTS


def _answer(request: _Request, companions: set[str]) -> None:
    inputs = request.progress.inputs
    files = {path: known for path, known in inputs.files.items() if path not in companions}
    request.progress.inputs = inputs._replace(
        files=files, trailing_path=request.program.trailing_path if inputs.imports else []
    )
    if not request.result.done():
        request.result.set_result(request.progress)
