"""One specialization on its way through the stages."""

import enum
from dataclasses import dataclass, field

from tld._daemon.execution.executor import Toolchain
from tld._daemon.stages.compilation import Plan
from tld._protocol import rehearsal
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
    just_lowered: bool = False  # before it was chosen, to see whether it would lower
    rehearsal_inputs: dict[str, str] = field(default_factory=dict)

    @property
    def has_errors(self) -> bool:
        return any(each.severity == "error" for each in self.diagnostics)

    @property
    def is_doubtful(self) -> bool:
        """Whether the arguments may be wrong, so that a failure is not the user's."""
        marks = (rehearsal.GUESS, rehearsal.DOUBTFUL)
        return any(rehearsal.mark(self.specialization, each) is not None for each in marks)

    @property
    def inputs(self) -> dict[str, str]:
        """Every other file that the result depends on, with its fingerprint."""
        headers = self.plan.includes.inputs if self.plan else {}
        return self.rehearsal_inputs | self.elaborated.inputs.files | headers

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
