"""This module gets `tld.load` a library for a kernel that a program names.

The program gives the kernel's *address*, which is its file or module and its name, and not its TIR.

Imported archives come first, since they need no compiler at all. Then comes the store, and then a
compile unless the `no-compile` setting forbids it. A call that no archive serves is recorded.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tld._daemon.base.background import first_cause
from tld._daemon.base.files import Files
from tld._daemon.base.resolver import ResolvedKernel
from tld._daemon.base.scope import Scope
from tld._daemon.build.builder import Builder
from tld._daemon.delivery import calls
from tld._daemon.delivery.archive_match import Match, PrebuiltLibraries, not_built
from tld._daemon.delivery.recording import Recorder
from tld._daemon.diagnostics import locate
from tld._daemon.stages.lowerings import NotBuilt
from tld._daemon.stages.outcome import BuildSpec, Outcome
from tld._errors import ToolchainFault, UsageError
from tld._protocol import fingerprints
from tld._protocol.model import CallingConvention, Finding, Specialization, Stage
from tld._protocol.requests import Fetched
from tld._source.discovery import KernelDef, SourceFile


@dataclass(frozen=True)
class LibrarySources:
    """Holds the places that a program's libraries come from, and the recorder of its calls."""

    files: Files
    imported: PrebuiltLibraries  # from archives
    stored: PrebuiltLibraries  # from earlier builds; searched only to explain a miss
    builder: Builder
    recorder: Recorder


class Delivery(NamedTuple):
    """Holds the reply for a program, and whether it was ready without any compile."""

    fetched: Fetched
    was_ready: bool = False


async def deliver(
    libraries: LibrarySources, resolved: ResolvedKernel, call: Specialization
) -> Delivery:
    """Returns the library for one call of a kernel, or the diagnostics that prevent it."""
    scope, source, kernel = resolved
    if kernel is None:
        return Delivery(Fetched(locate.of_file(source, scope, libraries.files)))
    delivery = await _AddressLookup(libraries, scope, source, kernel, call).run()
    if delivery.fetched.library and delivery.fetched.calling.does_more:
        message = f"`{kernel.name}` compiles a kernel and returns something else"
        notes = ["help: return the kernel or its prim_func, or run the program with `tld run`"]
        finding = Finding("bad-argument", message, notes=notes)
        return Delivery(
            Fetched(locate.placed([finding], source, scope, libraries.files, kernel.line))
        )
    return delivery


@dataclass(frozen=True)
class _AddressLookup:
    libraries: LibrarySources
    scope: Scope
    source: SourceFile
    kernel: KernelDef
    call: Specialization

    async def run(self) -> Delivery:
        """Looks in the archives by address and then by TIR, and failing that builds the kernel."""
        imported = self.libraries.imported
        if imported.is_empty():
            return await self._from_source(None)
        nearest = await imported.by_address(self.scope, self.source, self.kernel, self.call)
        derivation = nearest.record.derivation if nearest else None
        if nearest and nearest.library and derivation and not derivation.calling.does_more:
            return self._from_record(nearest, derivation.calling)
        try:
            return await self._by_tir_or_from_source(nearest)
        except (ToolchainFault, UsageError, ExceptionGroup) as error:
            fault = first_cause(error)
            # An interpreter that the settings name, and the image lacks, is a usage error.
            if not isinstance(fault, ToolchainFault | UsageError if nearest else ToolchainFault):
                raise
            if not self.scope.may_compile:
                return self._not_built_error([nearest])
            reasons = "; ".join(nearest.reasons) if nearest else "it is in no imported archive"
            raise ToolchainFault(
                f"`{self.kernel.name}` must be built ({reasons}), but {fault}"
            ) from None

    async def _by_tir_or_from_source(self, nearest: Match | None) -> Delivery:
        """Looks in the archives by TIR, which other arguments or comments may leave the same."""
        outcome, source = await self._build(Stage.ELABORATE), self.source
        elaborated, unit = outcome.elaborated, outcome.elaborated.unit
        if unit and not (outcome.has_errors or elaborated.unservable or elaborated.import_failure):
            match = await self.libraries.imported.by_unit(
                self.scope, unit, source.frontend, source.path
            )
            if match and match.library:
                return self._from_record(match, elaborated.calling)
            nearest = match or nearest
        return await self._from_source(nearest)

    async def _from_source(self, nearest: Match | None) -> Delivery:
        """Builds the kernel or finds it in the store. `nearest` is the archives' closest miss."""
        try:
            outcome = await self._build(Stage.LINK)
        except ExceptionGroup as error:
            if not isinstance(first_cause(error), NotBuilt):
                raise
            await self._record(await self._build(Stage.ELABORATE))
            stored = await self.libraries.stored.by_address(
                self.scope, self.source, self.kernel, self.call
            )
            return self._not_built_error([nearest, stored])
        fetched = outcome.fetched()
        if outcome.library:
            fetched = fetched._replace(sizes_file=await self._record(outcome))
        return Delivery(fetched, outcome.status == "cached")

    async def _build(self, goal: Stage) -> Outcome:
        spec = BuildSpec(self.source, [self.kernel], goal, self.call)
        return (await self.libraries.builder.build(self.scope, spec))[0]

    async def _record(self, outcome: Outcome) -> str:
        """Records the call, and returns the file in which to note its sizes, or ""."""
        if (unit := outcome.elaborated.unit) is None:
            return ""
        call = calls.repeatable(self.call, self.kernel.parameters, outcome.elaborated)
        return await self.libraries.recorder.record(
            self.scope, self.source.path, self.kernel.name, call, unit.target
        )

    def _from_record(self, match: Match, calling: CallingConvention) -> Delivery:
        """Returns the library of an archive's entry, and notes the files on which it depends."""
        self.scope.note_inputs({path: fingerprints.of_path(path) for path in match.inputs})
        return Delivery(Fetched([], match.record.key, match.library, calling, match.packages), True)

    def _not_built_error(self, nearest: list[Match | None]) -> Delivery:
        kernel, findings = self.kernel, [not_built(self.kernel.name, nearest)]
        (found,) = locate.placed(
            findings, self.source, self.scope, self.libraries.files, kernel.line
        )
        given = kernel.parameters.by_name(self.call) or {}
        return Delivery(Fetched([found._replace(kernel=kernel.name, args=given)]))
