"""This module has what a build is asked for, and the state of each specialization in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tld._codes import PARTLY_CHECKED
from tld._daemon.base.files import Files
from tld._daemon.base.scope import Scope
from tld._daemon.diagnostics import locate
from tld._daemon.execution.executor import Toolchain
from tld._daemon.stages.compilation import Plan
from tld._protocol import fingerprints
from tld._protocol.dry_runs import DryRunReport
from tld._protocol.jobs import Elaborated, Library, Lowered
from tld._protocol.model import (
    Diagnostic,
    Finding,
    KernelReport,
    KernelStatus,
    Marks,
    Specialization,
    Stage,
)
from tld._protocol.requests import Fetched
from tld._source.discovery import KernelDef, SourceFile


@dataclass(frozen=True)
class BuildSpec:
    """Says which kernels of a file to build, how far, and with which arguments."""

    source: SourceFile
    kernels: list[KernelDef]
    goal: Stage
    only: Specialization | None = None  # the one specialization to build, as for a program
    kwargs: dict[str, str] = field(default_factory=dict)  # from the command line
    options: dict[str, str] = field(default_factory=dict)
    calls: Mapping[str, list[Specialization]] = field(default_factory=dict)  # of named scripts
    only_for_calls: frozenset[str] = frozenset()  # kernels that only those scripts have selected
    may_skip_link: bool = False  # lowering is the goal where there is no device compiler
    dry_runs: bool = False
    finds_fixes: bool = False  # whether to search for fixes where a kernel fails


@dataclass(eq=False)
class Outcome:
    """Holds what the stages have made of one specialization so far."""

    source: SourceFile
    kernel: KernelDef
    specialization: Specialization
    toolchain: Toolchain
    elaborated: Elaborated
    status: KernelStatus = "building"
    reached: Stage = Stage.ELABORATE  # the last stage whose diagnostics are in
    lowered: Lowered | None = None
    plan: Plan | None = None
    library: Library | None = None
    dry_run: DryRunReport | None = None
    by_stage: dict[Stage, list[Diagnostic]] = field(default_factory=dict)
    left_out: list[Diagnostic] = field(default_factory=list)  # warns of the kernel's other calls
    # Mistakes of the code that launches it. They stop no stage, since the kernel is not at fault.
    call_faults: list[Diagnostic] = field(default_factory=list)
    launch_marks: list[Marks] = field(default_factory=list)  # of each call that has its sizes
    seconds: float = 0.0
    was_stored: bool = True  # whether the result of the last stage was found, and not built
    awaits_dry_run: bool = False
    from_client: bool = False  # a running program has made the TIR

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return self._own_diagnostics + self.left_out + self.call_faults

    @property
    def _own_diagnostics(self) -> list[Diagnostic]:
        return [found for stage in sorted(self.by_stage) for found in self.by_stage[stage]]

    @property
    def is_past_lowering(self) -> bool:
        """Tells whether the specialization has been lowered, or has stopped before that."""
        return self.reached >= Stage.LOWER or self.status != "building"

    @property
    def has_errors(self) -> bool:
        return self.first_error is not None

    @property
    def first_error(self) -> Diagnostic | None:
        return next((one for one in self._own_diagnostics if one.severity == "error"), None)

    @property
    def is_uncertain(self) -> bool:
        """Tells whether the arguments may be wrong, in which case a failure is not the user's."""
        return self.specialization.marks.may_be_wrong

    def add_findings(
        self, stage: Stage, findings: list[Finding], scope: Scope, files: Files
    ) -> None:
        """Puts a stage's findings on lines of the current text, and keeps them as diagnostics."""
        self.by_stage[stage] = self.placed(findings, scope, files)

    def placed(self, findings: list[Finding], scope: Scope, files: Files) -> list[Diagnostic]:
        """Returns findings as diagnostics of this specialization."""
        sites = self.elaborated.sites
        return [
            diagnostic._replace(
                kernel=self.kernel.name,
                args=self.elaborated.args or self.specialization.kwargs,
                args_from=self.specialization.args_from,
                args_at=self.specialization.args_at,
            )
            for diagnostic in locate.placed(
                findings, self.source, scope, files, self.kernel.line, sites
            )
        ]

    def replace_diagnostic(self, old: Diagnostic, new: Diagnostic) -> None:
        for stage, diagnostics in self.by_stage.items():
            self.by_stage[stage] = [new if one is old else one for one in diagnostics]

    def fetched(self) -> Fetched:
        """Returns the reply for a program that has asked for this specialization."""
        if self.library is None or self.plan is None:
            return Fetched(self.diagnostics, calling=self.elaborated.calling)
        calling, packages = self.elaborated.calling, self.toolchain.info.packages
        return Fetched(self.diagnostics, self.plan.key, self.library, calling, packages)

    def report(self, library_path: str | None = None) -> KernelReport:
        """Returns the summary that commands and editors show."""
        unit, furthest = self.elaborated.unit, self.library or self.lowered
        call, signature = self.specialization, self.lowered and self.lowered.signature
        tensors = [(one.shape, one.dtype) for one in signature.parameters] if signature else None
        return KernelReport(
            file=self.source.path,
            name=self.kernel.name,
            status=self.status,
            args=self.elaborated.args or self.specialization.kwargs,
            args_from=None if self.status == "unspecialized" else self.specialization.args_from,
            target=unit.target if unit else None,
            key=self.plan.key if self.plan else None,
            library=library_path,
            seconds=self.seconds,
            launches=furthest.launches if furthest else [],
            reason=self._why_unchecked(),
            error=self.first_error.message if self.first_error else None,
            instructions=self.lowered.instructions if self.lowered else [],
            code=self._code(),
            covered=self.dry_run.covered if self.dry_run else None,
            not_covered=[gap.what for gap in self.dry_run.gaps] if self.dry_run else [],
            call=fingerprints.key_of(call.args, call.kwargs, call.options),
            tensors="" if tensors is None else fingerprints.key_of(tensors),
            is_partial=any(found.code in PARTLY_CHECKED for found in self.diagnostics),
        )

    def _code(self) -> str | None:
        """Returns a digest of the library's code, if there is a library."""
        if self.library is None:
            return None
        return self.library.digest or fingerprints.key_of(self.library.device_source)

    def _why_unchecked(self) -> str | None:
        note = next(iter(self.diagnostics), None)
        if self.status != "unspecialized":
            return (
                f"its file cannot be imported: {note.message}"
                if note and note.code == "import"
                else None
            )
        if note is None:
            return "tld has no arguments for it"
        if note.code != "unspecialized":
            return f"with arguments that tld is not sure of, it fails: {note.message}"
        attempts = [f"{found.message} ({found.file}:{found.line})" for found in note.related]
        *reasons, _help = note.notes
        return "; ".join([*reasons, *(attempts or ["no test or script leads to it"])])
