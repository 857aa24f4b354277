"""Takes the kernels of one file through the stages."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tld._daemon.arguments.search import ArgumentSearch, SearchTools
from tld._daemon.base.lru import Lru
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.build.history import History
from tld._daemon.build.record_writer import RecordWriter
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.stages.dry_runs import DryRuns
from tld._daemon.stages.fix_search import FixSearch
from tld._daemon.stages.outcome import BuildSpec, Outcome
from tld._protocol.jobs import DeviceInput
from tld._protocol.model import Finding, KernelStatus, Position, Stage

Observe = Callable[[Outcome], None]  # called after each stage of each specialization

_KERNELS_REMEMBERED = 32

_log = logging.getLogger(__name__)


class Builder:
    def __init__(
        self,
        executor: Executor,
        tools: SearchTools,
        dry_runs: DryRuns,
        fix_search: FixSearch,
        history: History,
        record_writer: RecordWriter,
    ) -> None:
        self._executor = executor
        self._tools = tools
        self._dry_runs = dry_runs
        self._fix_search = fix_search
        self._history = history
        self._record_writer = record_writer
        self._last_compiled: Lru[tuple[str, str, str], DeviceInput] = Lru(_KERNELS_REMEMBERED)

    async def build(
        self, scope: Scope, spec: BuildSpec, observe: Observe = lambda _: None
    ) -> list[Outcome]:
        """Raises UsageError or ToolchainFault, perhaps in a group. Kernels' faults are outcomes."""
        if not spec.kernels:
            return []
        build = partial(self._build, scope, spec, observe)
        return await self._executor.with_toolchain(scope, spec.source.frontend, build)

    async def _build(
        self, scope: Scope, spec: BuildSpec, observe: Observe, toolchain: Toolchain
    ) -> list[Outcome]:
        started = time.monotonic()

        def note(outcome: Outcome) -> None:
            outcome.seconds = time.monotonic() - started
            if outcome.status in ("built", "failed"):
                where = f"{outcome.source.path}:{outcome.kernel.name}"
                _log.info("%s %s in %.2f s", outcome.status, where, outcome.seconds)
            observe(outcome)

        async def finish(outcome: Outcome) -> None:
            await self.advance(scope, outcome, spec.goal, note)
            if spec.dry_runs and await self.dry_run(scope, outcome):
                observe(outcome)

        def start(outcome: Outcome) -> None:
            if outcome.status == "building":
                group.create_task(finish(outcome))
            else:
                observe(outcome)

        async with asyncio.TaskGroup() as group:
            outcomes = await ArgumentSearch(self._tools, scope, toolchain, spec, start).run()
        for fixed in await self.find_fixes(scope, outcomes) if spec.finds_fixes else []:
            observe(fixed)
        return outcomes

    async def advance(
        self, scope: Scope, outcome: Outcome, goal: Stage, observe: Observe = lambda _: None
    ) -> None:
        """Take an elaborated kernel on to `goal`, or as far as it gets."""
        compilation, toolchain = self._tools.compilation, outcome.toolchain
        elaborated = outcome.elaborated
        unit, ready = elaborated.unit, not outcome.just_lowered

        def reach(stage: Stage, findings: list[Finding]) -> bool:
            outcome.reached = stage
            if outcome.is_uncertain and any(finding.severity == "error" for finding in findings):
                findings = [finding._replace(severity="info") for finding in findings]
                outcome.status, outcome.reached = "unspecialized", goal
            outcome.diagnostics += outcome.placed(findings, scope, self._tools.files)
            failed = any(finding.severity == "error" for finding in findings)
            if outcome.status == "building" and (failed or stage == goal):
                outcome.status = "failed" if failed else _success(goal, ready)
            observe(outcome)
            return outcome.status == "building"

        findings = elaborated.findings
        if scalar := outcome.specialization.marks.untunable_scalar:
            findings = [*findings, _untunable(outcome, scalar)]
        if goal == Stage.LINK and elaborated.import_failure:
            findings = [elaborated.import_failure]
        elif goal == Stage.LINK and elaborated.unservable:
            findings, goal = [*findings, _refusal(outcome)], Stage.LOWER
        if not reach(Stage.ELABORATE, findings):
            return
        assert unit is not None
        lowered = elaborated.lowered
        kernel = (outcome.source.path, outcome.kernel.name, unit.target)
        if lowered is None:
            earlier = self._last_compiled.get(kernel)
            lowered, stored = await compilation.lowerings.lower(scope, toolchain, unit, earlier)
            ready &= stored
        outcome.lowered = lowered
        if lowered.signature:
            outcome.plan = await compilation.plan(scope, toolchain, unit, lowered)
            self._history.note(scope, outcome)
        if reach(Stage.LOWER, lowered.findings) and outcome.plan:
            self._last_compiled.put(kernel, outcome.plan.device)
            outcome.plan, outcome.library, findings, ready = await compilation.link(
                scope, toolchain, unit, lowered, outcome.plan
            )
            self._record_writer.note(scope, outcome)
            reach(Stage.LINK, findings)

    async def dry_run(self, scope: Scope, outcome: Outcome) -> bool:
        """Adds to an outcome's diagnostics, and returns whether there was anything to run."""
        if outcome.has_errors or outcome.status == "unspecialized":
            return False
        outcome.dry_run = await self._dry_runs.report(_in_background(scope), outcome)
        if outcome.dry_run is None or outcome.lowered is None:
            return False
        known = {(finding.code, finding.site) for finding in outcome.lowered.findings}
        findings = [one for one in outcome.dry_run.findings if (one.code, one.site) not in known]
        if outcome.is_uncertain:  # with the real arguments, all may be well
            findings = [finding._replace(severity="info") for finding in findings]
        outcome.diagnostics += outcome.placed(findings, scope, self._tools.files)
        return True

    async def find_fixes(self, scope: Scope, outcomes: list[Outcome]) -> list[Outcome]:
        """Adds help to errors, and returns the outcomes that have got some."""
        # Of the specializations that share a fault, only the first is shown.
        firsts: dict[tuple[str, str, int], Outcome] = {}
        for outcome in outcomes:
            if error := outcome.first_error:
                firsts.setdefault((error.code, error.file, error.line), outcome)
        return [
            one
            for one in firsts.values()
            if await self._fix_search.add_to(_in_background(scope), one)
        ]


def _in_background(scope: Scope) -> Scope:
    return replace(scope, urgency=Urgency.BACKGROUND) if scope.urgency == Urgency.EDIT else scope


def _success(goal: Stage, was_ready: bool) -> KernelStatus:
    if was_ready:
        return "cached"
    return "built" if goal == Stage.LINK else "checked"


def _refusal(outcome: Outcome) -> Finding:
    """For a kernel that can be checked but not built. An error if its arguments were stated."""
    return Finding(
        "pretence",
        f"tld checks `{outcome.kernel.name}` but cannot build it: {outcome.elaborated.unservable}",
        severity="info" if outcome.specialization.args_from in ("rehearsal", "guess") else "error",
        notes=["help: pass the value as an argument, or run the program with `tld run`"],
    )


def _untunable(outcome: Outcome, scalar: str) -> Finding:
    return Finding(
        "autotune",
        f"the autotuner cannot start: it makes up tensors, but no value for the scalar `{scalar}`",
        position=Position(outcome.source.path, outcome.kernel.first_line),
        notes=["help: pass `supply_prog=`, or call it under `with set_autotune_inputs(...)`"],
    )
