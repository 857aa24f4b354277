"""Keeps one file's kernels built, for the watcher."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from tld._daemon.base.background import first_cause
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.build import precompiling
from tld._daemon.build.builder import Order
from tld._daemon.diagnostics import locate
from tld._daemon.stages.outcome import Outcome, Stage
from tld._errors import ToolchainFault, UsageError
from tld._protocol.model import Diagnostic, KernelReport
from tld._source.discovery import Kernel, SourceFile

if TYPE_CHECKING:
    from tld._daemon.app import Daemon

_log = logging.getLogger(__name__)


class TrackedFile:
    """Holds reports and not outcomes, so that memory does not grow with the kernels' code."""

    def __init__(self, daemon: "Daemon", path: str, on_change: Callable[[], None]) -> None:
        self._daemon = daemon
        self._on_change = on_change
        self.path = path
        self.inputs: dict[str, str] = {}
        self.task: asyncio.Task[None] | None = None
        self._faulted = False
        self._unchecked: dict[str, str] = {}
        self._basis: object = None
        self._texts: dict[str, str] | None = None
        self._reports: dict[str, list[KernelReport]] = {}
        self._diagnostics: dict[str | None, list[Diagnostic]] = {}

    @property
    def reports(self) -> list[KernelReport]:
        return [report for reports in self._reports.values() for report in reports]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return [each for found in self._diagnostics.values() for each in found]

    def refresh(self, scope: Scope, names: set[str | None]) -> bool:
        """Rebuild if anything that matters has changed, and say whether it has."""
        daemon = self._daemon
        source = daemon.files.source(self.path, {})
        recorded = [
            each
            for each in daemon.records.of(self.path)
            if each.specialization.args_from == "recorded"
        ]
        basis = (source.digest, scope.settings, names, recorded)
        if basis == self._basis and not self._faulted and not daemon.files.changed(self.inputs, {}):
            return False
        self.cancel()
        self._basis, self.inputs, self._faulted = basis, {}, False
        kernels = [kernel for kernel in source.kernels if None in names or kernel.name in names]
        self._diagnostics = {None: locate.of_file(source, scope, daemon.files)}
        self._reports = {
            kernel.name: [
                report._replace(status="building")
                for report in self._reports.get(kernel.name)
                or [KernelReport(self.path, kernel.name, "")]
            ]
            for kernel in kernels
        }
        edited = [k for k in kernels if self._texts and self._texts.get(k.name) != k.text_digest]
        if kernels:
            self._texts = {kernel.name: kernel.text_digest for kernel in kernels}
        self.task = asyncio.create_task(self._build(scope, source, kernels, edited))
        self.task.add_done_callback(lambda _: self._on_change())
        return True

    def missed_a_change(self) -> bool:
        """Whether an input changed between a worker's reading it and our learning of it."""
        unchecked, self._unchecked = self._unchecked, {}
        return self._daemon.files.changed(unchecked, {}) is not None

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()

    async def _build(
        self, scope: Scope, source: SourceFile, kernels: list[Kernel], edited: list[Kernel]
    ) -> None:
        rest = [kernel for kernel in kernels if kernel not in edited]
        try:
            if kernels:
                self._daemon.executor.warm(scope, source.frontend)
            # The rest have seldom changed, and finding that out would slow the edited ones.
            await self._part(replace(scope, urgency=Urgency.EDIT), source, edited)
            await self._part(scope, source, rest)
        except* (ToolchainFault, UsageError) as faults:
            self._fail(faults)
        except* Exception as errors:
            _log.error("building %s failed", self.path, exc_info=errors)
            self._fail(errors)

    async def _part(self, scope: Scope, source: SourceFile, kernels: list[Kernel]) -> None:
        outcomes: dict[str, dict[Outcome, None]] = {}

        def observe(outcome: Outcome) -> None:
            name = outcome.kernel.name
            own = outcomes.setdefault(name, {})
            own[outcome] = None
            self._unchecked |= dict(outcome.inputs.items() - self.inputs.items())
            self.inputs |= outcome.inputs
            self._reports[name] = [each.report() for each in own]
            self._diagnostics[name] = [d for each in own for d in each.diagnostics]
            self._on_change()

        daemon, unhurried = self._daemon, replace(scope, urgency=Urgency.BACKGROUND)
        for each in await daemon.builder.build(scope, Order(source, kernels, Stage.LINK), observe):
            daemon.background.start(precompiling.prepare_for_edits(daemon, unhurried, each))

    def _fail(self, error: BaseException) -> None:
        error = first_cause(error)
        _log.warning("cannot build %s: %s", self.path, error)
        self._faulted = True
        self._diagnostics[None].append(fault_diagnostic(self.path, error))
        for reports in self._reports.values():
            reports[:] = [
                r._replace(status="failed") if r.status == "building" else r for r in reports
            ]


def fault_diagnostic(path: str, error: BaseException) -> Diagnostic:
    """For where there is no exit status to say that the kernel is not at fault."""
    code = "settings" if isinstance(error, UsageError) else "toolchain"
    return Diagnostic(path, 1, 1, 1, 1, "error", code, str(error))
