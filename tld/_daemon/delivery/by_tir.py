"""This module gets `tld.install` a library for TIR that a program has made itself.

It comes from the same places, in the same order, as one that is asked for by its address.
"""

import os
from dataclasses import dataclass

from tld._daemon.base.scope import Scope
from tld._daemon.base.source_files import SourceFiles
from tld._daemon.delivery.archive_match import not_built
from tld._daemon.delivery.by_address import LibrarySources
from tld._daemon.diagnostics import locate
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.stages.lowerings import NotBuilt
from tld._daemon.stages.outcome import BuildSpec, Outcome
from tld._device_compiler import LINE_TABLE
from tld._errors import ToolchainFault
from tld._protocol import fingerprints
from tld._protocol.dropin import KernelFunction, Provide, Provided
from tld._protocol.jobs import Elaborated, Library, Lowered, Unit
from tld._protocol.model import Diagnostic, Finding, Specialization, Stage
from tld._source.discovery import KernelDef, SourceFile
from tld._store import build_records

FRONTEND = "tilelang"
_NO_CALL = "no call with arguments that can be written down gives it"


async def provide(
    libraries: LibrarySources,
    sources: SourceFiles,
    executor: Executor,
    scope: Scope,
    request: Provide,
) -> Provided:
    """Returns the library for a program's TIR, and records the call that made it."""
    function = request.function
    source = await sources.read_if_there(scope, function.file) if function.specialization else None
    kernel = source.kernel(function.name) if source else None
    if not (source and kernel):
        source, kernel = SourceFile(function.file), KernelDef(function.name, function.line)
    return await _TirLookup(libraries, executor, scope, request, source, kernel).run()


def placed(
    finding: Finding, function: KernelFunction, scope: Scope, libraries: LibrarySources
) -> list[Diagnostic]:
    """Returns a finding as diagnostics on the function that made the TIR."""
    found = locate.placed(
        [finding], SourceFile(function.file), scope, libraries.files, function.line
    )
    return [_attributed(diagnostic, function) for diagnostic in found]


def _with_lines(request: Provide) -> Unit:
    """Returns the unit for a library that names Python's lines, which are then part of its key."""
    unit = request.unit
    return unit._replace(
        digest=fingerprints.key_of(unit.digest, request.sites),
        pass_configs={"tl.emit_line_directives": "2"} | unit.pass_configs,
        device_flags=[*unit.device_flags, LINE_TABLE],
    )


@dataclass(frozen=True)
class _TirLookup:
    libraries: LibrarySources
    executor: Executor
    scope: Scope
    request: Provide
    source: SourceFile  # unread, if the call cannot be repeated
    kernel: KernelDef

    @property
    def call(self) -> Specialization | None:
        """Returns the call that made the TIR, if a build could repeat it."""
        return self.request.function.specialization if self.source.digest else None

    async def run(self) -> Provided:
        unit, imported = self.request.unit, self.libraries.imported
        match = await imported.by_unit(
            self.scope, unit, FRONTEND, self.source.path if self.call else ""
        )
        if match and match.library and (lowered := imported.lowering(match.record)):
            findings = lowered.findings + match.library.findings
            files, sites = self.libraries.files, self.request.sites
            found = locate.placed(findings, self.source, self.scope, files, self.kernel.line, sites)
            return self._success(found, match.record.key, match.library, lowered, was_ready=True)
        try:
            provided = await self.executor.with_toolchain(self.scope, FRONTEND, self._build)
            if not provided.library:
                return provided
        except (NotBuilt, ToolchainFault):
            if self.scope.may_compile:
                raise
            miss = await self._not_built_finding()
            provided = Provided(placed(miss, self.request.function, self.scope, self.libraries))
        recorder, place = self.libraries.recorder, (self.source.path, self.kernel.name)
        if self.call:
            sizes_file = await recorder.record(
                self.scope, *place, self.call, unit.target, self._why_not_repeatable
            )
            provided = provided._replace(sizes_file=sizes_file)
        elif os.path.isfile(self.source.path):
            await recorder.omit(self.scope, *place, _NO_CALL)
        return provided

    async def _why_not_repeatable(self, call: Specialization) -> str:
        """Repeats a call as a build from the records would. Returns "" if it gives the same TIR."""
        spec = BuildSpec(self.source, [self.kernel], Stage.ELABORATE, call)
        try:
            (outcome,) = await self.libraries.builder.build(self.scope, spec)
        except (ToolchainFault, ExceptionGroup):
            return ""  # a serving image may be unable to tell
        again = outcome.elaborated
        if failure := again.import_failure or (None if again.unit else again.findings[0]):
            return f"calling it again fails: {failure.message}"
        if again.unit and build_records.unit_key(again.unit) != build_records.unit_key(
            self.request.unit
        ):
            return "the same call gives another kernel when its file is merely imported"
        return again.unservable

    async def _build(self, toolchain: Toolchain) -> Provided:
        request, wants_lines = self.request, self.scope.settings.line_info
        elaborated = Elaborated(
            args=request.function.args,
            canonical=self.kernel.parameters.by_name(self.call) if self.call else None,
            unit=_with_lines(request) if wants_lines else request.unit,
            sites=request.sites,
        )
        outcome = Outcome(
            self.source,
            self.kernel,
            Specialization("recorded"),
            toolchain,
            elaborated,
            from_client=True,
        )
        await self.libraries.builder.link(self.scope, outcome)
        if not (outcome.plan and outcome.library and outcome.lowered):
            return Provided(self._attributed(outcome.diagnostics))
        was_ready = outcome.status == "cached"
        return self._success(
            outcome.diagnostics, outcome.plan.key, outcome.library, outcome.lowered, was_ready
        )

    async def _not_built_finding(self) -> Finding:
        unit, stores = self.request.unit, (self.libraries.imported, self.libraries.stored)
        nearest = [await store.by_unit(self.scope, unit, FRONTEND) for store in stores]
        if self.call and not any(nearest):
            nearest = [s.closest_call(self.source, self.kernel, self.call, unit) for s in stores]
        return not_built(self.kernel.name, nearest)

    def _success(
        self, found: list[Diagnostic], key: str, library: Library, lowered: Lowered, was_ready: bool
    ) -> Provided:
        return Provided(
            diagnostics=self._attributed(found),
            key=key,
            library=library,
            host_source=lowered.host_source,
            compiler_warnings=lowered.compiler_warnings,
            ready=was_ready,
        )

    def _attributed(self, found: list[Diagnostic]) -> list[Diagnostic]:
        errors_first = sorted(found, key=lambda diagnostic: diagnostic.severity != "error")
        return [_attributed(diagnostic, self.request.function) for diagnostic in errors_first]


def _attributed(diagnostic: Diagnostic, function: KernelFunction) -> Diagnostic:
    return diagnostic._replace(
        kernel=function.name,
        args=function.args,
        args_from="rehearsal" if function.call else None,  # which reads as "the call"
        args_at=function.call,
    )
