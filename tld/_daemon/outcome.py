"""One specialization on its way through the stages."""

import enum
from dataclasses import dataclass, field

from tld._daemon.executor import Toolchain
from tld._daemon.stages import Plan
from tld._protocol.jobs import Elaborated, Library, Lowered
from tld._protocol.model import Diagnostic, KernelReport, Specialization
from tld._source.discovery import Kernel, SourceFile


class Stage(enum.IntEnum):
    ELABORATE = 1
    LOWER = 2
    LINK = 3


@dataclass(eq=False)
class Outcome:
    source: SourceFile
    kernel: Kernel
    specialization: Specialization
    toolchain: Toolchain
    elaborated: Elaborated
    status: str = "building"
    reached: Stage = Stage.ELABORATE  # the last stage whose diagnostics are in
    lowered: Lowered | None = None
    plan: Plan | None = None
    library: Library | None = None
    diagnostics: list[Diagnostic] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def has_errors(self) -> bool:
        return any(each.severity == "error" for each in self.diagnostics)

    @property
    def inputs(self) -> dict[str, str]:
        """Every other file that the result depends on, with its fingerprint."""
        return self.elaborated.inputs.files | (self.plan.includes.inputs if self.plan else {})

    def report(self, library_path: str | None = None) -> KernelReport:
        unit, furthest = self.elaborated.unit, self.library or self.lowered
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
        )
