"""Takes the kernels of one file through the stages."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from tld._daemon.arguments.search import Chooser
from tld._daemon.base.scope import Scope
from tld._daemon.build import origin_notes
from tld._daemon.diagnostics import locate
from tld._daemon.execution.executor import Toolchain
from tld._daemon.stages.outcome import Outcome, Stage
from tld._protocol.model import Finding, Specialization
from tld._source.discovery import Kernel, SourceFile

if TYPE_CHECKING:
    from tld._daemon.app import Daemon

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    """What to build of a file."""

    source: SourceFile
    kernels: list[Kernel]
    goal: Stage
    only: Specialization | None = None  # exactly this, as a program asks for it
    kwargs: dict[str, str] = field(default_factory=dict)  # from the command line
    options: dict[str, str] = field(default_factory=dict)


Observer = Callable[[Outcome], None]  # called after each stage of each specialization


class Builder:
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon

    async def build(
        self, scope: Scope, order: Order, observe: Observer = lambda _: None
    ) -> list[Outcome]:
        """Raises UsageError or ToolchainFault, perhaps in a group. Kernels' faults are outcomes."""
        if not order.kernels:
            return []
        build = partial(self._build, scope, order, observe)
        return await self._daemon.executor.with_toolchain(scope, order.source.frontend, build)

    async def _build(
        self, scope: Scope, order: Order, observe: Observer, toolchain: Toolchain
    ) -> list[Outcome]:
        started = time.monotonic()

        def note(outcome: Outcome) -> None:
            outcome.seconds = time.monotonic() - started
            if outcome.status in ("built", "failed"):
                where = f"{outcome.source.path}:{outcome.kernel.name}"
                _log.info("%s %s in %.2f s", outcome.status, where, outcome.seconds)
            observe(outcome)

        def start(outcome: Outcome) -> None:
            if outcome.status == "building":
                group.create_task(self.advance(scope, outcome, order.goal, note))
            else:
                observe(outcome)

        async with asyncio.TaskGroup() as group:
            return await Chooser(self._daemon, scope, toolchain, order, start).run()

    async def advance(
        self, scope: Scope, outcome: Outcome, goal: Stage, observe: Observer = lambda _: None
    ) -> None:
        """Take an elaborated kernel on to `goal`, or as far as it gets."""
        stages, toolchain, elaborated = self._daemon.stages, outcome.toolchain, outcome.elaborated
        unit, ready = elaborated.unit, not outcome.just_lowered

        def reach(stage: Stage, findings: list[Finding]) -> bool:
            outcome.reached = stage
            if outcome.is_doubtful and any(each.severity == "error" for each in findings):
                findings = [each._replace(severity="info") for each in findings]
                outcome.status, outcome.reached = "unspecialized", goal
            outcome.diagnostics += locate.of_kernel(findings, outcome, scope, self._daemon.files)
            failed = any(finding.severity == "error" for finding in findings)
            if outcome.status == "building" and (failed or stage == goal):
                done = "cached" if ready else "built" if goal == Stage.LINK else "checked"
                outcome.status = "failed" if failed else done
            observe(outcome)
            return outcome.status == "building"

        findings = elaborated.findings
        if goal == Stage.LINK and elaborated.import_failure:
            findings = [elaborated.import_failure]
        elif goal == Stage.LINK and elaborated.unservable:
            findings, goal = [*findings, _refusal(outcome)], Stage.LOWER
        if not reach(Stage.ELABORATE, findings):
            return
        assert unit is not None
        lowered = elaborated.lowered
        if lowered is None:
            lowered, stored = await stages.lower(scope, toolchain, unit)
            ready &= stored
        outcome.lowered = lowered
        if lowered.signature:
            outcome.plan = await stages.plan(scope, toolchain, unit, lowered)
            self._daemon.history.note(outcome)
        if reach(Stage.LOWER, lowered.findings) and outcome.plan:
            outcome.plan, outcome.library, findings, ready = await stages.link(
                scope, toolchain, unit, lowered, outcome.plan
            )
            origin_notes.note(self._daemon.cache, self._daemon.files, scope, outcome)
            reach(Stage.LINK, findings)


def _refusal(outcome: Outcome) -> Finding:
    """An error only where somebody has asked for this very kernel."""
    return Finding(
        "pretence",
        f"tld checks `{outcome.kernel.name}` but cannot build it: {outcome.elaborated.unservable}",
        severity="info" if outcome.specialization.args_from in ("rehearsal", "guess") else "error",
        notes=["help: pass the value as an argument, or run the program with `tld run`"],
    )
