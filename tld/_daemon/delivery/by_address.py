"""What `tld.load` and `tld.install` share: getting a running program its library.

Imported entries come first, since they need no compiler at all. Then comes the store, and then a
compile unless the `no-compile` setting forbids it. Either way the call is recorded.
"""

import contextlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tld._daemon.base.background import first_cause
from tld._daemon.base.scope import Scope
from tld._daemon.build import origin_notes, selection
from tld._daemon.build.builder import Order
from tld._daemon.delivery import calls, recording
from tld._daemon.delivery.archive_match import Match, Prebuilt
from tld._daemon.diagnostics import locate
from tld._daemon.execution.executor import Toolchain
from tld._daemon.stages.compilation import NotBuilt
from tld._daemon.stages.outcome import Outcome, Stage
from tld._errors import ToolchainFault, UsageError
from tld._protocol import fingerprints
from tld._protocol.jobs import Library, Lowered, Unit
from tld._protocol.model import Calling, Diagnostic, Finding, Position, Specialization
from tld._protocol.requests import Fetch, Fetched
from tld._source.discovery import Kernel, SourceFile
from tld._store import origins

if TYPE_CHECKING:
    from tld._daemon.app import Daemon


@dataclass(frozen=True)
class Call:
    """The kernel function that a program called, with the arguments it gave and no defaults."""

    file: str
    name: str
    specialization: Specialization


@dataclass(frozen=True)
class Provided:
    """Without a library, the findings say why. One of code `no-compile` forbids any fallback."""

    findings: list[Finding]
    key: str = ""
    lowered: Lowered | None = None
    library: Library | None = None
    ready: bool = False


@dataclass(frozen=True)
class Delivery:
    fetched: Fetched
    inputs: dict[str, str] = field(default_factory=dict)  # beside the kernel's own file
    ready: bool = False


async def provide(daemon: "Daemon", scope: Scope, unit: Unit, call: Call | None) -> Provided:
    """For TIR that a client has elaborated. Counts the hit or the miss, and records the call."""
    provided = await _Provision(daemon, scope, unit, call).run()
    daemon.counters["hits" if provided.ready else "misses"] += 1
    return provided


async def deliver(daemon: "Daemon", request: Fetch) -> Delivery:
    """For a kernel that a client names by its address."""
    scope = daemon.scopes.for_program(request.file, request.context)
    source = daemon.files.source(request.file, {})
    if not selection.parses(source):
        return Delivery(Fetched(locate.of_file(source, scope, daemon.files)))
    kernel = selection.kernel_named(source, request.name)
    return await _Delivering(daemon, scope, source, kernel, request.specialization).run()


class _Provision:
    def __init__(self, daemon: "Daemon", scope: Scope, unit: Unit, call: Call | None) -> None:
        self._daemon = daemon
        self._scope = scope
        self._unit = unit
        self._named: tuple[SourceFile, Kernel, Specialization] | None = None
        if call:
            with contextlib.suppress(UsageError):
                source = daemon.files.source(call.file, {})
                kernel = selection.kernel_named(source, call.name)
                self._named = source, kernel, call.specialization

    async def run(self) -> Provided:
        imported = Prebuilt(self._daemon, self._scope, origins.imported_store(self._daemon.home))
        file = self._named[0].path if self._named else ""
        match = await imported.by_unit(self._unit, "tilelang", file)
        if match and match.library and (lowered := imported.lowering(match.origin)):
            findings = lowered.findings + match.library.findings
            return Provided(findings, match.origin.key, lowered, match.library, ready=True)
        try:
            provided = await self._daemon.executor.with_toolchain(
                self._scope, "tilelang", self._build
            )
            if not provided.library:
                return provided
        except (NotBuilt, ToolchainFault):
            if self._scope.may_compile:
                raise
            provided = Provided([await self._miss(imported)])
        if self._named:
            source, kernel, call = self._named
            target = self._unit.target
            await recording.record(
                self._daemon, self._scope, source.path, kernel.name, call, target
            )
        return provided

    async def _build(self, toolchain: Toolchain) -> Provided:
        daemon, scope, unit = self._daemon, self._scope, self._unit
        lowered, _ = await daemon.stages.lower(scope, toolchain, unit)
        if not lowered.signature or any(each.severity == "error" for each in lowered.findings):
            return Provided(lowered.findings, lowered=lowered)
        plan = await daemon.stages.plan(scope, toolchain, unit, lowered)
        plan, library, findings, ready = await daemon.stages.link(
            scope, toolchain, unit, lowered, plan
        )
        if library:
            source = self._named[0] if self._named else None
            origin = origin_notes.of_unit(
                daemon.files, scope, toolchain, unit, plan, library, source
            )
            if self._named:
                source, kernel, call = self._named
                given = calls.parameters_at(source.data, kernel.line).by_name(call)
                origin = origin._replace(name=kernel.name, arguments=given or {})
            origin_notes.keep(daemon.cache, origin)
        return Provided(lowered.findings + findings, plan.key, lowered, library, ready)

    async def _miss(self, imported: Prebuilt) -> Finding:
        stores = [imported, Prebuilt(self._daemon, self._scope, self._daemon.cache.store)]
        nearest = [await each.by_unit(self._unit, "tilelang") for each in stores]
        if self._named and not any(nearest):
            nearest = [each.nearest_call(*self._named, self._unit) for each in stores]
        return _not_built(self._named[1].name if self._named else self._unit.name, nearest)


class _Delivering:
    def __init__(
        self,
        daemon: "Daemon",
        scope: Scope,
        source: SourceFile,
        kernel: Kernel,
        call: Specialization,
    ) -> None:
        self._daemon = daemon
        self._scope = scope
        self._source = source
        self._kernel = kernel
        self._call = call
        self._imported = Prebuilt(daemon, scope, origins.imported_store(daemon.home))

    async def run(self) -> Delivery:
        nearest = None
        if self._imported:
            nearest = await self._imported.by_address(self._source, self._kernel, self._call)
            if nearest and nearest.library and nearest.origin.derivation:
                return _from_origin(nearest, nearest.origin.derivation.calling, {})
        try:
            return await self._from_source(nearest)
        except (ToolchainFault, UsageError, ExceptionGroup) as error:
            fault = first_cause(error)
            # An interpreter that the settings name, and the image lacks, is a usage error.
            lacking = ToolchainFault | UsageError if nearest else ToolchainFault
            if not self._imported or not isinstance(fault, lacking):
                raise
            if not self._scope.may_compile:
                return Delivery(Fetched([self._placed(_not_built(self._kernel.name, [nearest]))]))
            reasons = "; ".join(nearest.reasons) if nearest else "it is in no imported archive"
            raise ToolchainFault(
                f"`{self._kernel.name}` must be built ({reasons}), but {fault}"
            ) from None

    async def _from_source(self, nearest: Match | None) -> Delivery:
        if self._imported:
            # Another spelling of the arguments, or another comment, may still give the same TIR.
            outcome = await self._build(Stage.ELABORATE)
            unit, source = outcome.elaborated.unit, self._source
            is_refused = outcome.elaborated.unservable or outcome.elaborated.import_failure
            if unit and not outcome.has_errors and not is_refused:
                match = await self._imported.by_unit(unit, source.frontend, source.path)
                if match and match.library:
                    return _from_origin(match, outcome.elaborated.calling, outcome.inputs)
                nearest = match or nearest
        try:
            outcome = await self._build(Stage.LINK)
        except ExceptionGroup as error:
            if not isinstance(first_cause(error), NotBuilt):
                raise
            return await self._refuse(nearest)
        if outcome.library is None or outcome.plan is None:
            return Delivery(Fetched(outcome.diagnostics), outcome.inputs)
        await self._record(outcome)
        calling, packages = outcome.elaborated.calling, outcome.toolchain.info.packages
        fetched = Fetched(outcome.diagnostics, outcome.plan.key, outcome.library, calling, packages)
        return Delivery(fetched, outcome.inputs, outcome.status == "cached")

    async def _refuse(self, imported: Match | None) -> Delivery:
        outcome = await self._build(Stage.ELABORATE)
        await self._record(outcome)
        stored = Prebuilt(self._daemon, self._scope, self._daemon.cache.store)
        nearest = [imported, await stored.by_address(self._source, self._kernel, self._call)]
        findings = [_not_built(self._kernel.name, nearest)]
        diagnostics = locate.of_kernel(findings, outcome, self._scope, self._daemon.files)
        return Delivery(Fetched(diagnostics), outcome.inputs)

    async def _build(self, goal: Stage) -> Outcome:
        order = Order(self._source, [self._kernel], goal, self._call)
        return (await self._daemon.builder.build(self._scope, order))[0]

    async def _record(self, outcome: Outcome) -> None:
        if unit := outcome.elaborated.unit:
            parameters = calls.parameters_at(self._source.data, self._kernel.line)
            call = calls.repeatable(self._call, parameters, outcome.elaborated)
            file, name = self._source.path, self._kernel.name
            await recording.record(self._daemon, self._scope, file, name, call, unit.target)

    def _placed(self, finding: Finding) -> Diagnostic:
        """For where there is no elaboration to go by."""
        source, kernel = self._source, self._kernel
        finding = finding._replace(position=Position(source.path, kernel.line))
        source = replace(source, findings=[finding])
        (diagnostic,) = locate.of_file(source, self._scope, self._daemon.files)
        given = calls.parameters_at(source.data, kernel.line).by_name(self._call)
        return diagnostic._replace(kernel=kernel.name, args=given or {})


def _from_origin(match: Match, calling: Calling, inputs: dict[str, str]) -> Delivery:
    fetched = Fetched([], match.origin.key, match.library, calling, match.packages)
    checked = {path: fingerprints.of_path(path) for path in match.inputs}
    return Delivery(fetched, checked | inputs, ready=True)


def _not_built(name: str, nearest: list[Match | None]) -> Finding:
    reasons = min((each.reasons for each in nearest if each), key=len, default=None)
    if reasons is None:
        missed = "no build of it is known"
    else:
        missed = "; ".join(reasons) or "its TIR or the toolchain is not that of any build"
    return Finding(
        "no-compile",
        f"`{name}` is not built, and `no-compile` is set: {missed}",
        notes=["help: add this call to the records file, and run `tld build`"],
    )
