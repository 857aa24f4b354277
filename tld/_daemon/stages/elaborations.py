"""The first stage: from a file and arguments to TIR.

A result is stored under the file's contents and the task, along with everything else that the run
looked at. It is used again only while all of that is unchanged.
"""

import asyncio
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tld import _paths
from tld._daemon.base import machine
from tld._daemon.base.files import Files
from tld._daemon.base.scheduler import Flight, Flights, Ticket
from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.diagnostics import crashes
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied
from tld._daemon.stages import freshness
from tld._protocol import fingerprints, rehearsal
from tld._protocol.jobs import Elaborate, Elaborated, Imported, Inputs, Program, Task
from tld._protocol.model import Finding
from tld._source.addresses import folders_for, module_of
from tld._source.discovery import SourceFile

Deliver = Callable[[Task, Elaborated], None]

_VARIANTS = 3  # an editor's, a client's and the watcher's may differ
_TASKS_PER_JOB = 32
_STANDARD_LIBRARY = re.compile(r"/python3\.?\d+t?(?:\.zip)?$")
_TRANSIENT = ("timeout", "crash", "out-of-memory")

_log = logging.getLogger(__name__)


class _Variants(NamedTuple):
    results: list[Elaborated]


@dataclass(frozen=True)
class _Run:
    scope: Scope
    toolchain: Toolchain
    source: SourceFile
    program: Program

    def key(self, task: Task) -> str:
        program = self.program
        return fingerprints.key_of(
            self.toolchain.info.python_identity,
            [program.file, self.source.digest, program.module, program.search_path],
            [program.default_target, program.short_cut, program.unconfined],
            [task.kernel, task.specialization._replace(default_target="", device=None)],
        )


def _is_interpreters(folder: str) -> bool:
    """Whether this entry of a module path is the standard library's, or comes after that."""
    return _paths.is_installed(folder) or bool(_STANDARD_LIBRARY.search(folder))


def _batches(tasks: list[Task]) -> list[list[Task]]:
    """A replay runs the file anew, so it cannot share an import."""
    replays = [task for task in tasks if rehearsal.mark(task.specialization, rehearsal.REPLAY)]
    others = [task for task in tasks if task not in replays]
    starts = range(0, len(others), _TASKS_PER_JOB)
    return [*(others[at : at + _TASKS_PER_JOB] for at in starts), *([task] for task in replays)]


class Elaborations:
    def __init__(
        self, files: Files, cache: Cache, executor: Executor, counters: Counter[str]
    ) -> None:
        self._files = files
        self._cache = cache
        self._executor = executor
        self._counters = counters
        self._flights = Flights()

    async def program(self, scope: Scope, source: SourceFile, target: str | None = None) -> Program:
        target = target or await scope.default_target()
        module, root = module_of(source.path, source.outline.depth)
        installed = _paths.is_installed(source.path)
        nearby = [root] if installed else folders_for(source.path, source.outline.imports)
        folders = [root, scope.settings.root, f"{scope.settings.root}/src"]
        clients = scope.context.search_path
        leading = list(itertools.takewhile(lambda folder: not _is_interpreters(folder), clients))
        return Program(
            file=source.path,
            module=module,
            source=source.data,
            kernel_lines={kernel.name: kernel.line for kernel in source.kernels},
            # An installed package is found where it is, without putting its neighbours first.
            search_path=[
                f
                for f in dict.fromkeys(folders)
                if not f.endswith("-packages") and os.path.isdir(f)
            ],
            leading_path=leading,
            trailing_path=[*clients[len(leading) :], *nearby],
            overlays=dict(scope.overlays),
            cwd=scope.context.cwd,
            environ=scope.context.environ,
            default_target=target,
            device=await scope.device_for(target),
            machine=machine.identity(),
            short_cut=scope.guesses,
            unconfined=scope.settings.unconfined,
        )

    def is_fresh(self, inputs: Inputs, program: Program) -> bool:
        return freshness.is_fresh(inputs, program, self._files)

    async def elaborate(
        self,
        scope: Scope,
        toolchain: Toolchain,
        source: SourceFile,
        tasks: list[Task],
        deliver: Deliver,
        target: str | None = None,
    ) -> None:
        """Call `deliver` once for each task, as soon as its result is known."""
        by_machine: dict[object, list[Task]] = {}
        for task in tasks:
            call = task.specialization
            by_machine.setdefault((call.default_target, call.device), []).append(task)
        async with asyncio.TaskGroup() as group:
            for part in by_machine.values():
                there = scope.repeating(part[0].specialization)
                group.create_task(self._elaborate(there, toolchain, source, part, deliver, target))

    async def _elaborate(
        self,
        scope: Scope,
        toolchain: Toolchain,
        source: SourceFile,
        tasks: list[Task],
        deliver: Deliver,
        target: str | None,
    ) -> None:
        run = _Run(scope, toolchain, source, await self.program(scope, source, target))
        misjudged: dict[str, list[Task]] = {}

        def check_device(task: Task, result: Elaborated) -> None:
            # The target may come from the file itself, after it has been told of another GPU.
            asked = "device" in result.inputs.surroundings
            if (
                asked
                and result.unit
                and not target
                and result.unit.target != run.program.default_target
            ):
                misjudged.setdefault(result.unit.target, []).append(task)
            else:
                deliver(task, result)

        missing = []
        for task in tasks:
            if result := self._stored(run, task):
                check_device(task, result)
            else:
                missing.append(task)
        async with asyncio.TaskGroup() as group:
            for batch in _batches(missing):
                group.create_task(self._batch(run, batch, check_device))
        for actual, again in misjudged.items():
            await self._elaborate(scope, toolchain, source, again, deliver, actual)

    def _stored(self, run: _Run, task: Task) -> Elaborated | None:
        variants = self._cache.get("elaboration", run.key(task), _Variants)
        fresh = (
            r
            for r in (variants.results if variants else [])
            if self.is_fresh(r.inputs, run.program)
        )
        return next(fresh, None)

    async def _batch(self, run: _Run, tasks: list[Task], deliver: Deliver) -> None:
        pending = dict(enumerate(tasks))
        wanted, is_own = True, False

        def offer(index: int, result: Elaborated) -> None:
            """Another's run may have had other surroundings, or begun before a file changed."""
            is_usable = is_own or self.is_fresh(result.inputs, run.program)
            if wanted and index in pending and is_usable:
                deliver(pending.pop(index), result)

        async def shared(flight: Flight[list[Elaborated]]) -> list[Elaborated]:
            nonlocal is_own
            is_own = True
            return await self._run(run, tasks, flight.ticket, offer)

        key = fingerprints.key_of([run.key(task) for task in tasks])
        try:
            for index, result in enumerate(
                await self._flights.join(key, run.scope.urgency, shared)
            ):
                offer(index, result)
        finally:
            wanted = False
        if again := list(pending.values()):
            # This run begins after the request did, so nothing that it reads is older than that.
            results = await self._run(run, again, Ticket(run.scope.urgency), lambda *_: None)
            for task, result in zip(again, results, strict=True):
                deliver(task, result)

    async def _run(
        self, run: _Run, tasks: list[Task], ticket: Ticket, offer: Callable[[int, Elaborated], None]
    ) -> list[Elaborated]:
        results: dict[int, Elaborated] = {}

        def finish(index: int, result: Elaborated) -> None:
            if index not in results:
                results[index] = result
                self._counters["elaborations"] += 1
                self._store(run, tasks[index], result)
                offer(index, result)

        while left := [index for index in range(len(tasks)) if index not in results]:
            await self._attempt(run, {index: tasks[index] for index in left}, ticket, finish)
        return [results[index] for index in range(len(tasks))]

    async def _attempt(
        self,
        run: _Run,
        tasks: dict[int, Task],
        ticket: Ticket,
        finish: Callable[[int, Elaborated], None],
    ) -> None:
        """Run one job. If it dies, fail the tasks that killed it and leave the others undone."""
        is_imported = False
        undone = list(tasks)

        def receive(result: object) -> None:
            nonlocal is_imported, undone
            if isinstance(result, Imported):
                is_imported, undone = True, list(tasks)
            elif isinstance(result, Elaborated):
                finish(undone.pop(0), result)

        job = Elaborate(run.program, list(tasks.values()))
        try:
            await self._executor.run(run.scope, run.toolchain, job, ticket, receive)
        except JobDied as death:
            doing = "running the kernel's Python" if is_imported else "importing the file"
            finding = crashes.finding_for(
                death, doing, run.scope.settings.timeout, run.toolchain.info
            )
            places = [finding.position, *(remark.position for remark in finding.remarks)]
            lines = [each.line for each in places if each and each.file == run.source.path]
            inside = {
                k.name for k in run.source.kernels for n in lines if k.first_line <= n <= k.end_line
            }
            guilty = [index for index in undone if tasks[index].kernel in inside]
            if is_imported:
                guilty = undone[:1]
            if (
                not is_imported
                and not run.program.short_cut
                and (inside or run.source.outline.drives)
            ):
                await self._check_despite(finding, death.inputs, run, tasks, ticket, finish)
                return
            for index in guilty or undone:
                finish(index, Elaborated(death.inputs, [finding]))

    async def _check_despite(
        self,
        death: Finding,
        read: Inputs,
        run: _Run,
        tasks: dict[int, Task],
        ticket: Ticket,
        finish: Callable[[int, Elaborated], None],
    ) -> None:
        """A script or another kernel has killed the import. The short cut may get round that."""

        def finish_unbuildable(index: int, result: Elaborated) -> None:
            inputs = read._replace(files=result.inputs.files | read.files)
            finish(index, result._replace(inputs=inputs, import_failure=death))

        short = replace(run, program=run.program._replace(short_cut=True))
        await self._attempt(short, tasks, ticket, finish_unbuildable)

    def _store(self, run: _Run, task: Task, result: Elaborated) -> None:
        failures = [*result.findings, *filter(None, [result.import_failure])]
        if any(finding.code in _TRANSIENT for finding in failures):
            return
        if why := result.inputs.unkeyed:
            _log.info("%s:%s will be elaborated again: %s", run.source.path, task.kernel, why)
            return
        key = run.key(task)
        known = self._cache.get("elaboration", key, _Variants)
        others = [each for each in (known.results if known else []) if each.inputs != result.inputs]
        self._cache.put("elaboration", key, _Variants([result, *others][:_VARIANTS]))
