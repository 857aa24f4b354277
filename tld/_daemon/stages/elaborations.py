"""This module runs the first stage, which takes a file and arguments to TIR.

A result is stored under the file's contents and the task, along with everything else that the run
looked at. It is used again only while all of that is unchanged.
"""

import logging
from collections import Counter
from typing import NamedTuple

from tld._daemon.base import gpu, machine, module_path
from tld._daemon.base.files import Files
from tld._daemon.base.scheduler import Flight, SingleFlight
from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.stages.elaboration_jobs import ElaborationRequest, batcher_for
from tld._daemon.stages.freshness import changed_facts, is_fresh
from tld._protocol import fingerprints, targets
from tld._protocol.jobs import Elaborated, Program, Task
from tld._source.discovery import SourceFile

_VARIANTS = 3  # an editor's, a client's and the watcher's may differ
_TRANSIENT = ("timeout", "crash", "out-of-memory")

_log = logging.getLogger(__name__)


class _Variants(NamedTuple):
    """Holds the results for one key that differ in what else their runs read, the latest first."""

    results: list[Elaborated]


async def program_for(scope: Scope, source: SourceFile, target: str | None = None) -> Program:
    """Describes for a worker how to import a file as the client would."""
    target = target or await scope.default_target()
    path, context = module_path.for_import(scope, source), scope.context
    device = await scope.device_for(target)
    gpus = await gpu.gpus_with(device, context)
    return Program(
        file=source.path,
        module=path.module,
        source=source.data,
        kernel_lines={kernel.name: kernel.line for kernel in source.kernels},
        search_path=path.project,
        leading_path=path.leading,
        trailing_path=path.trailing,
        overlays=dict(scope.overlays),
        cwd=context.cwd,
        environ=context.environ,
        default_target=target,
        device=device,
        machine=machine.identity(*context.cores),
        may_skip_statements=scope.in_editor,
        unconfined=scope.settings.unconfined,
        has_gpu=target != targets.CPU or bool(context.device or gpus.visible),
        gpus=gpus,
        stated_gpu_count=scope.settings.device.get("count", 0),
        process_group=context.process_group,
        cores=context.cores,
        optimize=context.optimize,
    )


class Elaborations:
    """Gives a kernel's TIR, from the store or from a new job."""

    def __init__(
        self, files: Files, cache: Cache, executor: Executor, counters: Counter[str]
    ) -> None:
        self._files = files
        self._cache = cache
        self._counters = counters
        self._flights = SingleFlight()
        self._batcher = batcher_for(executor)

    async def elaborate(
        self, scope: Scope, toolchain: Toolchain, source: SourceFile, task: Task
    ) -> Elaborated:
        """Elaborates one task. Tasks of one file that are asked for together share its import."""
        scope = scope.as_recorded(task.specialization)
        program = await program_for(scope, source)
        result = await self._result(scope, toolchain, source, program, task)
        # If the file states another target, its Python has been shown the wrong GPU. Where it
        # has looked at the GPU, it is run again with the right one.
        target = result.unit.target if result.unit else program.default_target
        if target != program.default_target:
            program = await program_for(scope, source, target)
            if "device" in result.inputs.surroundings or changed_facts(result.inputs, program):
                result = await self._result(scope, toolchain, source, program, task)
        scope.note_inputs(result.inputs.files)
        return result

    async def _result(
        self, scope: Scope, toolchain: Toolchain, source: SourceFile, program: Program, task: Task
    ) -> Elaborated:
        key = fingerprints.key_of(
            toolchain.info.python_identity,
            [program.file, source.digest, program.module, program.search_path],
            [program.default_target, program.may_skip_statements, program.unconfined],
            [task.kernel, task.specialization._replace(default_target="", device=None)],
        )
        for stored in self._variants(key):
            if is_fresh(stored.inputs, program, self._files, scope.verified):
                return stored
        is_own = False

        async def run(flight: Flight[Elaborated]) -> Elaborated:
            nonlocal is_own
            is_own = True
            request = ElaborationRequest(
                scope, toolchain, source, program, task, ticket=flight.ticket
            )
            self._batcher.submit(request)
            result = await request.result
            self._counters["elaborations"] += 1
            self._store(key, f"{source.path}:{task.kernel}", result)
            return result

        result = await self._flights.join(key, scope.urgency, run)
        # A run that another request started may have had other inputs than this one has.
        if is_own or is_fresh(result.inputs, program, self._files, scope.verified):
            return result
        return await run(Flight(scope.urgency))

    def _variants(self, key: str) -> list[Elaborated]:
        stored = self._cache.get("elaboration", key, _Variants)
        return stored.results if stored else []

    def _store(self, key: str, address: str, result: Elaborated) -> None:
        failures = [*result.findings, *filter(None, [result.import_failure])]
        if any(finding.code in _TRANSIENT for finding in failures):
            return
        if result.inputs.unkeyed:
            _log.info("%s will be elaborated again: %s", address, result.inputs.unkeyed)
            return
        others = [other for other in self._variants(key) if other.inputs != result.inputs]
        self._cache.put("elaboration", key, _Variants([result, *others][:_VARIANTS]))
