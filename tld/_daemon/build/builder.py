"""This module takes the kernels of one file through the stages, for every kind of client."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from tld._daemon.arguments.search import ArgumentSearch, SearchTools
from tld._daemon.base import notices
from tld._daemon.base.lru import Lru
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.build.history import History
from tld._daemon.build.record_writer import RecordWriter
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.stages.dry_runs import DryRuns
from tld._daemon.stages.fix_search import FixSearch
from tld._daemon.stages.outcome import BuildSpec, Outcome
from tld._device_compiler import why_missing
from tld._protocol.dry_runs import Gap
from tld._protocol.jobs import DeviceInput, Unit
from tld._protocol.model import Finding, Position, Stage

Observe = Callable[[Outcome], None]  # called after each stage of each specialization

_KERNELS_REMEMBERED = 32

_log = logging.getLogger(__name__)


class Builder:
    """Runs the stages in their order. Each stage's own module has its key, look-up and job."""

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
        self,
        scope: Scope,
        spec: BuildSpec,
        observe: Observe = lambda _: None,
        on_lowered: Callable[[list[Outcome]], None] = lambda _: None,
    ) -> list[Outcome]:
        """Finds each kernel's specializations, and takes them to the goal side by side.

        `on_lowered` gets all of them, in order, once each has been lowered or has failed.

        A kernel's own faults are diagnostics of its outcome. Other faults are raised, as UsageError
        or ToolchainFault, and perhaps in an exception group.
        """
        if not spec.kernels:
            return []
        build = partial(self._build, scope, spec, observe, on_lowered)
        return await self._executor.with_toolchain(scope, spec.source.frontend, build)

    async def _build(
        self,
        scope: Scope,
        spec: BuildSpec,
        observe: Observe,
        on_lowered: Callable[[list[Outcome]], None],
        toolchain: Toolchain,
    ) -> list[Outcome]:
        started = time.monotonic()
        if spec.may_skip_link and (problem := why_missing(toolchain.info.problems)):
            notices.warn(f"kernels are lowered but not compiled: {problem}")
            spec = replace(spec, goal=Stage.LOWER)
        lowerings: list[asyncio.Task[None]] = []
        is_searched = asyncio.Event()

        def note(outcome: Outcome) -> None:
            outcome.seconds = time.monotonic() - started
            if outcome.status in ("built", "failed"):
                where = f"{outcome.source.path}:{outcome.kernel.name}"
                _log.info("%s %s in %.2f s", outcome.status, where, outcome.seconds)
            observe(outcome)

        def start(outcome: Outcome) -> None:
            if outcome.status == "building":
                lowerings.append(group.create_task(lower(outcome)))
            else:
                observe(outcome)

        async def lower(outcome: Outcome) -> None:
            await self._lower(scope, outcome, spec.goal, note)
            if outcome.status == "building":
                group.create_task(self._link(scope, outcome, note))
            if spec.dry_runs and outcome.status not in ("failed", "unspecialized"):
                outcome.awaits_dry_run = True
                group.create_task(dry_run(outcome))

        async def dry_run(outcome: Outcome) -> None:
            if scope.takes_all_calls:  # a call that is yet to come may launch it with other sizes
                await is_searched.wait()
            await self.dry_run(scope, outcome)
            outcome.awaits_dry_run = False
            observe(outcome)

        async with asyncio.TaskGroup() as group:
            outcomes = await ArgumentSearch(self._tools, scope, toolchain, spec, start).run()
            is_searched.set()
            if lowerings:
                await asyncio.wait(lowerings)
            on_lowered(outcomes)
            failed_early = {outcome: None for outcome in outcomes if outcome.has_errors}
            if spec.finds_fixes:
                await self._add_fixes(scope, failed_early, observe)
        if spec.finds_fixes:
            others = (outcome for outcome in outcomes if outcome not in failed_early)
            await self._add_fixes(scope, others, observe)
        return outcomes

    async def link(self, scope: Scope, outcome: Outcome) -> None:
        """Takes one elaborated specialization on to a library, or as far as it gets."""
        await self._lower(scope, outcome, Stage.LINK, lambda _: None)
        if outcome.status == "building":
            await self._link(scope, outcome, lambda _: None)

    async def dry_run(self, scope: Scope, outcome: Outcome) -> None:
        """Dry-runs a specialization that has no errors, and adds the findings to its outcome."""
        if outcome.has_errors or outcome.status == "unspecialized":
            return
        outcome.dry_run = await self._dry_runs.report(_in_background(scope), outcome)
        if outcome.dry_run is None or outcome.lowered is None:
            return
        known = {(finding.code, finding.site) for finding in outcome.lowered.findings}
        findings = [one for one in outcome.dry_run.findings if (one.code, one.site) not in known]
        if outcome.is_uncertain:  # with the real arguments, all may be well
            findings = [finding._replace(severity="info") for finding in findings]
        elif not any(finding.severity != "info" for finding in findings):
            findings += [_not_covered(gap) for gap in outcome.dry_run.gaps if gap.gave_up][:1]
        outcome.add_findings(Stage.DRY_RUN, findings, scope, self._tools.files)

    async def _lower(self, scope: Scope, outcome: Outcome, goal: Stage, observe: Observe) -> None:
        """Reports the elaboration's findings, then lowers the TIR and plans its compile."""
        elaborated, toolchain = outcome.elaborated, outcome.toolchain
        findings = elaborated.findings
        if scalar := outcome.specialization.marks.untunable_scalar:
            findings = [*findings, _untunable(outcome, scalar)]
        if lengths := outcome.specialization.marks.random_trip_counts:
            findings = [*findings, _tuned_on_random_lengths(outcome, lengths)]
        # A check compiles only for diagnostics, so it may compile what must not be served.
        if goal == Stage.LINK and not (scope.in_editor or scope.purpose == "check"):
            if elaborated.import_failure:
                findings = [elaborated.import_failure]
            elif elaborated.unservable:
                findings, goal = [*findings, _refusal(outcome)], Stage.LOWER
        self._end_stage(scope, outcome, Stage.ELABORATE, goal, findings)
        observe(outcome)
        if outcome.status != "building":
            return
        compilation, unit, lowered = self._tools.compilation, elaborated.unit, elaborated.lowered
        assert unit is not None
        if lowered is None:
            earlier = self._last_compiled.get(_kernel_key(outcome, unit))
            lowered, was_stored = await compilation.lowerings.lower(scope, toolchain, unit, earlier)
            outcome.was_stored &= was_stored
        outcome.lowered = lowered
        if lowered.signature:
            outcome.plan = await compilation.plan(scope, toolchain, unit, lowered)
            self._history.note(scope, outcome)
        self._end_stage(scope, outcome, Stage.LOWER, goal, lowered.findings)
        observe(outcome)

    async def _link(self, scope: Scope, outcome: Outcome, observe: Observe) -> None:
        """Compiles and links a specialization that has been lowered."""
        unit, lowered, plan = outcome.elaborated.unit, outcome.lowered, outcome.plan
        if not (unit and lowered and plan):
            return
        self._last_compiled.put(_kernel_key(outcome, unit), plan.device)
        linked = await self._tools.compilation.link(scope, outcome.toolchain, unit, lowered, plan)
        outcome.plan, outcome.library, findings, outcome.was_stored = linked
        self._record_writer.note(scope, outcome)
        self._end_stage(scope, outcome, Stage.LINK, Stage.LINK, findings)
        observe(outcome)

    def _end_stage(
        self, scope: Scope, outcome: Outcome, stage: Stage, goal: Stage, findings: list[Finding]
    ) -> None:
        """Adds a stage's findings to an outcome, and sets its status if it goes no further."""
        outcome.reached = stage
        has_error = any(finding.severity == "error" for finding in findings)
        if has_error and outcome.is_uncertain:  # with the real arguments, all may be well
            findings = [finding._replace(severity="info") for finding in findings]
            outcome.status, outcome.reached = "unspecialized", goal
        elif has_error:
            outcome.status = "failed"
        elif stage == goal and outcome.was_stored:
            outcome.status = "cached"
        elif stage == goal:
            outcome.status = "built" if goal == Stage.LINK else "checked"
        outcome.add_findings(outcome.reached, findings, scope, self._tools.files)

    async def _add_fixes(self, scope: Scope, outcomes: Iterable[Outcome], observe: Observe) -> None:
        """Searches for fixes, once for each error that several specializations may share."""
        firsts: dict[tuple[str, str, int], Outcome] = {}
        for outcome in outcomes:
            if error := outcome.first_error:
                firsts.setdefault((error.code, error.file, error.line), outcome)
        for outcome in firsts.values():
            if await self._fix_search.add_to(_in_background(scope), outcome):
                observe(outcome)


def _kernel_key(outcome: Outcome, unit: Unit) -> tuple[str, str, str]:
    return outcome.source.path, outcome.kernel.name, unit.target


def _in_background(scope: Scope) -> Scope:
    """Lowers an edit's urgency, for work that must not delay the next keystroke's check."""
    return replace(scope, urgency=Urgency.BACKGROUND) if scope.urgency == Urgency.EDIT else scope


def _not_covered(gap: Gap) -> Finding:
    """Returns the finding that keeps a dry run which gave up from passing for a clean one."""
    return Finding(
        "not-covered",
        f"the dry run does not cover {gap.what.replace('all of it', 'this kernel')}",
        "info",
        gap.site,
        notes=["help: check it with `tld bench --sanitize`, then `# tld: ignore[not-covered]`"],
    )


def _refusal(outcome: Outcome) -> Finding:
    """Returns the finding for a kernel that can be checked but not built.

    It is an error unless tld found the arguments by itself.
    """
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


def _tuned_on_random_lengths(outcome: Outcome, tensor: str) -> Finding:
    return Finding(
        "random-trip-count",
        f"the autotuner fills `{tensor}` with small random integers, and they set a loop's "
        "length, so it times almost no work",
        "warning",
        position=Position(outcome.source.path, outcome.kernel.first_line),
        notes=["help: pass `supply_prog=`, or call it under `with set_autotune_inputs(...)`"],
    )
