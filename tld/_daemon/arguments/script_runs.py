"""This module runs rehearsals as jobs.

Test files that wait at the same time share a job, and so one import of the library that they test.
"""

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from tld import _paths
from tld._daemon.base.batching import BatchedRequest, Batcher, unanswered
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
    RehearsalStarted,
    Rehearse,
    Rehearsed,
    ScriptRun,
)

_ATTEMPTS = 3  # each one leaves out the kernels and tests that killed the earlier ones
_BATCHING_SECONDS = 0.05
_MIN_BATCH, _MAX_BATCH = 8, 48  # files in a job; it has fewer only if fewer are waiting

_log = logging.getLogger(__name__)


@dataclass
class RehearsalProgress:
    """Collects what a worker has reported so far about one file's rehearsal."""

    calls: dict[int, ObservedCall] = field(default_factory=dict)
    inputs: Inputs = field(default_factory=Inputs)
    failures: dict[str, Finding] = field(default_factory=dict)
    cut_short: dict[str, Finding] = field(default_factory=dict)  # see `Rehearsal.cut_short`
    running: dict[int, str] = field(default_factory=dict)  # `file:kernel` of each call under way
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
            self.cut_short |= result.cut_short


@dataclass(eq=False)
class _Request(BatchedRequest[RehearsalProgress]):
    scope: Scope
    toolchain: Toolchain
    program: Program
    run: ScriptRun
    progress: RehearsalProgress = field(default_factory=RehearsalProgress)

    @property
    def batch_key(self) -> object:
        """Returns a value that is equal for the requests that can share a job."""
        program = self.program._replace(
            file="", module="", source=b"", kernel_lines={}, trailing_path=[]
        )
        return self.toolchain, self.scope.settings, program


class ScriptRuns:
    """Rehearses files in workers, and goes on past a kernel or a test that kills its worker."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._batcher = Batcher(self._next_batch, self._attempt, _BATCHING_SECONDS)

    async def run(
        self,
        scope: Scope,
        toolchain: Toolchain,
        program: Program,
        run: ScriptRun,
        ticket: Ticket,
    ) -> RehearsalProgress:
        """Rehearses one file. Its top level gets a job of its own, and its tests may share one."""
        request = _Request(scope, toolchain, program, run, ticket=ticket)
        if request.run.is_for_tests:
            self._batcher.submit(request)
        else:
            await self._run_now([request], ticket)
        return await request.result

    def _next_batch(self, waiting: Iterator[_Request], running: int) -> list[_Request]:
        """Spreads the requests over the slots. While all are taken, larger batches collect."""
        slots = self._executor.slots.size
        if running >= slots:
            return []
        first, *others = sorted(waiting, key=lambda request: request.ticket.urgency)
        others = [request for request in others if request.batch_key == first.batch_key]
        alike = [first, *sorted(others, key=lambda request: request.run.file)]
        even_share = math.ceil(len(alike) / slots)
        return alike[: min(max(even_share, _MIN_BATCH), _MAX_BATCH)]

    async def _run_now(self, requests: list[_Request], ticket: Ticket) -> None:
        while remaining := unanswered(requests):
            await self._attempt(remaining, ticket)

    async def _attempt(self, requests: list[_Request], ticket: Ticket) -> None:
        """Runs one job, and answers each request as its file is done."""
        first, left = requests[0], list(requests)
        files = {request.run.file for request in requests}
        folders = [folder for request in requests for folder in request.program.trailing_path]
        program = first.program._replace(trailing_path=list(dict.fromkeys(folders)))
        first.progress.running, first.progress.test = {}, AS_SCRIPT

        to_skip = 0  # if the executor restarts the job: the runs that are answered already

        def receive(result: object) -> None:
            nonlocal to_skip
            if isinstance(result, RehearsalStarted):
                to_skip = len(requests) - len(left)
            if to_skip or not left:
                if to_skip and isinstance(result, Rehearsed) and result.is_over:
                    to_skip -= 1
                return
            request = left[0]
            request.progress.add(result)
            if isinstance(result, Rehearsed):
                name = os.path.basename(request.run.file)
                request.scope.note_job(f"rehearsing {name} {result.test}".rstrip())
                if result.is_over:
                    _answer(left.pop(0), files)

        job = Rehearse(program, [request.run for request in requests])
        try:
            await self._executor.run(first.scope, first.toolchain, job, ticket, receive)
        except JobDied as death:
            _log.info("the rehearsal of %s ended with status %d", program.file, death.status)
            if len(left) == len(requests) > 1 and first.progress.test == AS_SCRIPT:
                # It died while pytest collected the files, so any of them may be the cause.
                await self._run_now(left[: len(left) // 2], ticket)
            elif left and not _prepare_retry(left[0], death):
                _answer(left[0], files)
        else:
            for request in left:
                _answer(request, files)


def _prepare_retry(request: _Request, death: JobDied) -> bool:
    """Excludes the kernel or test that killed the worker, and returns whether to try again."""
    progress, run = request.progress, request.run
    progress.has_died = True
    progress.inputs = progress.inputs._replace(files=death.inputs.files | progress.inputs.files)
    why = crashes.finding_for(death, "running the file", request.scope, request.toolchain)
    if not progress.running:
        progress.failures[progress.test] = progress.cut_short[progress.test] = why
    culprit = progress.running.popitem()[1] if progress.running else progress.test
    request.run = run._replace(fatal=[*run.fatal, culprit])
    may_retry = bool(culprit) and len(request.run.fatal) < _ATTEMPTS
    if not may_retry:
        progress.cut_short[AS_SCRIPT] = why
    return may_retry


def _answer(request: _Request, batch_files: set[str]) -> None:
    """Answers a request, without the inputs that it has only through sharing a job."""
    inputs = request.progress.inputs
    files = {path: known for path, known in inputs.files.items() if path not in batch_files}
    request.progress.inputs = inputs._replace(
        files=files, trailing_path=request.program.trailing_path if inputs.imports else []
    )
    request.answer(request.progress)
