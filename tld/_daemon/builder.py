"""Takes the kernels of one file through the stages."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tld._daemon import placement, specializations
from tld._daemon.executor import Toolchain
from tld._daemon.outcome import Outcome, Stage
from tld._daemon.scope import Scope
from tld._daemon.specializations import Tier
from tld._errors import UsageError
from tld._protocol.jobs import Elaborated, Task
from tld._protocol.model import Finding, Specialization
from tld._source.discovery import Kernel, SourceFile

if TYPE_CHECKING:
    from tld._daemon.state import Daemon

MAX_SPECIALIZATIONS = 4096  # of one kernel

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
        toolchain = await self._daemon.executor.toolchain(scope, order.source.frontend)
        return await _Build(self._daemon, scope, toolchain, order, observe).run()

    async def advance(
        self, scope: Scope, outcome: Outcome, goal: Stage, observe: Observer = lambda _: None
    ) -> None:
        """Take an elaborated kernel on to `goal`, or as far as it gets."""
        stages, toolchain, elaborated = self._daemon.stages, outcome.toolchain, outcome.elaborated
        unit, ready = elaborated.unit, True

        def reach(stage: Stage, findings: list[Finding]) -> bool:
            outcome.reached = stage
            outcome.diagnostics += placement.of_kernel(findings, outcome, scope, self._daemon.files)
            failed = any(finding.severity == "error" for finding in findings)
            if failed or stage == goal:
                done = "cached" if ready else "built" if goal == Stage.LINK else "checked"
                outcome.status = "failed" if failed else done
            observe(outcome)
            return outcome.status == "building"

        refused = [Finding("pretence", elaborated.unservable)] if elaborated.unservable else []
        if not reach(Stage.ELABORATE, elaborated.findings + refused * (goal == Stage.LINK)):
            return
        assert unit is not None
        lowered = elaborated.lowered
        if lowered is None:
            lowered, ready = await stages.lower(scope, toolchain, unit)
        outcome.lowered = lowered
        if lowered.signature:
            outcome.plan = stages.plan(scope, toolchain, unit, lowered)
            self._daemon.history.note(outcome)
        if reach(Stage.LOWER, lowered.findings) and outcome.plan:
            outcome.library, findings, ready = await stages.link(
                scope, toolchain, lowered, outcome.plan
            )
            reach(Stage.LINK, findings)


class _Build:
    def __init__(
        self, daemon: "Daemon", scope: Scope, toolchain: Toolchain, order: Order, observe: Observer
    ) -> None:
        self._daemon = daemon
        self._scope = scope
        self._toolchain = toolchain
        self._order = order
        self._observe = observe
        self._started = time.monotonic()
        self._kernels = {kernel.name: kernel for kernel in order.kernels}
        self._outcomes: dict[str, dict[object, Outcome]] = {name: {} for name in self._kernels}
        self._rank: dict[int, int] = {}  # by a specialization's id: where it stands in its tier
        self._unfit: dict[str, Outcome] = {}  # the first arguments that did not fit

    async def run(self) -> list[Outcome]:
        async with asyncio.TaskGroup() as self._group:
            async for tier in self._tiers():
                await self._elaborate(
                    [
                        Task(name, each)
                        for name, found in tier.items()
                        for each in found
                        if not self._outcomes[name]
                    ]
                )
                if all(self._outcomes.values()):
                    break
            for name in [name for name, found in self._outcomes.items() if not found]:
                self._give_up(self._unfit[name])
        return [
            outcome
            for found in self._outcomes.values()
            for outcome in sorted(
                found.values(), key=lambda each: self._rank[id(each.specialization)]
            )
        ]

    async def _tiers(self) -> AsyncIterator[Tier]:
        order = self._order
        if order.only:
            yield {name: [order.only] for name in self._kernels}
            return
        if order.kwargs:
            yield {name: [self._with_flags(Specialization("cli"))] for name in self._kernels}
        # Arguments that are not enough by themselves are laid over those from other sources.
        async for tier in self._daemon.specializations.tiers(
            self._scope, order.source, order.kernels
        ):
            yield {name: list(map(self._with_flags, found)) for name, found in tier.items()}

    def _with_flags(self, specialization: Specialization) -> Specialization:
        kwargs, options = self._order.kwargs, self._order.options
        if kwargs:
            specialization = specialization._replace(
                args_from="cli", kwargs=specialization.kwargs | kwargs
            )
        return specialization._replace(
            options=[*specialization.options, *[options] * bool(options)]
        )

    async def _elaborate(self, tasks: list[Task]) -> None:
        expanded: list[Task] = []

        def deliver(task: Task, result: Elaborated) -> None:
            if result.expansion:
                expanded.extend(Task(task.kernel, each._replace()) for each in result.expansion)
            else:
                self._accept(task, result)

        for task in tasks:
            self._rank[id(task.specialization)] = len(self._rank)
        source = self._order.source
        await self._daemon.elaborations.elaborate(
            self._scope, self._toolchain, source, tasks, deliver
        )
        if expanded:
            await self._elaborate(expanded)

    def _accept(self, task: Task, result: Elaborated) -> None:
        name, specialization = task
        outcome = Outcome(
            self._order.source, self._kernels[name], specialization, self._toolchain, result
        )
        self._check_usage(outcome)
        if result.unfit and not self._order.only and specialization.args_from != "directive":
            self._unfit.setdefault(name, outcome)
            return
        # Several sources often give the same arguments. The first has the say.
        same = (
            (repr(result.args), result.unit._replace(tir=b"", script="").__repr__())
            if result.unit
            else outcome
        )
        found = self._outcomes[name]
        if same in found:
            if self._rank[id(specialization)] < self._rank[id(found[same].specialization)]:
                found[same].specialization = specialization
            return
        if len(found) >= MAX_SPECIALIZATIONS:
            raise UsageError(f"`{name}` has more than {MAX_SPECIALIZATIONS} specializations")
        found[same] = outcome
        self._group.create_task(
            self._daemon.builder.advance(self._scope, outcome, self._order.goal, self._note)
        )

    def _check_usage(self, outcome: Outcome) -> None:
        """Mistakes on the command line and in the settings are not the kernel's."""
        from_settings = outcome.specialization.args_from == "settings"
        for finding in outcome.elaborated.findings:
            if from_settings and finding.code in ("bad-argument", "bad-option"):
                raise UsageError(f"{self._scope.settings.file}: {finding.message}")
            if self._order.options and finding.code == "bad-option":
                raise UsageError(finding.message)

    def _give_up(self, outcome: Outcome) -> None:
        reason = outcome.elaborated.findings[0].message
        if self._order.kwargs:
            raise UsageError(reason)
        outcome.status, outcome.reached = "unspecialized", self._order.goal
        outcome.specialization = outcome.specialization._replace(kwargs={}, origin=None)
        self._rank[id(outcome.specialization)] = 0
        note = specializations.unspecialized(outcome.kernel, reason)
        outcome.diagnostics = placement.of_kernel([note], outcome, self._scope, self._daemon.files)
        self._outcomes[outcome.kernel.name][outcome] = outcome
        self._observe(outcome)

    def _note(self, outcome: Outcome) -> None:
        outcome.seconds = time.monotonic() - self._started
        if outcome.status in ("built", "failed"):
            where = f"{outcome.source.path}:{outcome.kernel.name}"
            _log.info("%s %s in %.2f s", outcome.status, where, outcome.seconds)
        self._observe(outcome)
