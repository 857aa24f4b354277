"""This module keeps one file's kernels built, for the watcher."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

from tld._daemon.base.files import Files
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Requester, Scope
from tld._daemon.build.builder import Builder
from tld._daemon.build.selection import Selector
from tld._daemon.diagnostics import locate
from tld._daemon.execution.executor import Executor
from tld._daemon.stages.compilation import Compilation
from tld._daemon.stages.machine_code import MachineCode
from tld._daemon.stages.outcome import BuildSpec, Outcome
from tld._protocol.model import Diagnostic, KernelReport, Stage
from tld._source.discovery import KernelDef, SourceFile


@dataclass(frozen=True)
class BuildTools:
    """Holds the parts of the daemon that the watcher and editors build with."""

    files: Files
    selector: Selector
    builder: Builder
    compilation: Compilation
    executor: Executor
    machine_code: MachineCode


class WatchedFile:
    """Rebuilds one file. It keeps only reports, so it holds none of the kernels' code."""

    def __init__(self, tools: BuildTools, path: str, on_progress: Callable[[], None]) -> None:
        self._tools = tools
        self._on_progress = on_progress
        self.path = path
        self.names: list[str | None] = []  # of the kernels that are wanted
        self.has_fault = False  # of the toolchain or the settings
        self._task: asyncio.Task[None] | None = None
        self._text_digests: dict[str, str] | None = None
        self._reports: dict[str, list[KernelReport]] = {}
        self._diagnostics: dict[str | None, list[Diagnostic]] = {}

    @property
    def is_busy(self) -> bool:
        return self._task is not None and not self._task.done()

    @property
    def reports(self) -> list[KernelReport]:
        return [report for reports in self._reports.values() for report in reports]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return [diagnostic for found in self._diagnostics.values() for diagnostic in found]

    def rebuild(self, requester: Requester, names: list[str | None]) -> None:
        """Cancels any build under way, and starts one of these kernels. None stands for all."""
        self.cancel()
        self.names, self.has_fault, self._diagnostics = names, False, {None: []}
        for reports in self._reports.values():
            reports[:] = [report._replace(status="building") for report in reports]
        self._task = asyncio.create_task(self._build_or_fail(requester))
        self._task.add_done_callback(lambda _: self._on_progress())

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _build_or_fail(self, requester: Requester) -> None:
        task = self._task
        try:
            selected = await self._tools.selector.in_file(requester, self.path, self.names)
            await self._build(selected.scope, selected.source, selected.kernels)
        except Exception as error:
            if task is not self._task:
                return
            self.has_fault = True
            self._diagnostics[None].append(locate.of_fault(self.path, error))
            for reports in self._reports.values():
                reports[:] = [
                    r._replace(status="failed") if r.status == "building" else r for r in reports
                ]

    async def _build(self, scope: Scope, source: SourceFile, kernels: list[KernelDef]) -> None:
        self._diagnostics = {None: locate.of_file(source, scope, self._tools.files)}
        self._reports = {
            kernel.name: self._reports.get(kernel.name)
            or [KernelReport(self.path, kernel.name, "building")]
            for kernel in kernels
        }
        self._on_progress()
        if not kernels:
            return
        edited = [
            k
            for k in kernels
            if self._text_digests and self._text_digests.get(k.name) != k.text_digest
        ]
        self._text_digests = {kernel.name: kernel.text_digest for kernel in kernels}
        self._tools.executor.warm(scope, source.frontend)
        # The rest have seldom changed, and finding that out would slow the edited ones.
        await self._build_kernels(replace(scope, urgency=Urgency.EDIT), source, edited)
        await self._build_kernels(
            scope, source, [kernel for kernel in kernels if kernel not in edited]
        )

    async def _build_kernels(
        self, scope: Scope, source: SourceFile, kernels: list[KernelDef]
    ) -> None:
        reports: dict[str, dict[Outcome, KernelReport]] = {}
        diagnostics: dict[str, dict[Outcome, list[Diagnostic]]] = {}
        tools, task = self._tools, self._task

        def observe(outcome: Outcome) -> None:
            if task is self._task:
                name = outcome.kernel.name
                reports.setdefault(name, {})[outcome] = outcome.report()
                diagnostics.setdefault(name, {})[outcome] = outcome.diagnostics
                self._reports[name] = list(reports[name].values())
                self._diagnostics[name] = list(chain.from_iterable(diagnostics[name].values()))
                self._on_progress()

        spec = BuildSpec(source, kernels, Stage.LINK, dry_runs=True, finds_fixes=True)
        for outcome in await tools.builder.build(scope, spec, observe):
            observe(outcome)  # a better source may have given the same arguments meanwhile
