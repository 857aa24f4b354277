"""Takes one kernel's specializations on from lowering, and tells the editor what is known."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tld._daemon.base.scope import Scope
from tld._daemon.diagnostics import locate
from tld._daemon.incremental.watched_file import BuildTools
from tld._daemon.stages.outcome import Outcome
from tld._errors import ToolchainFault, UsageError
from tld._protocol import editing
from tld._protocol.benching import Sass
from tld._protocol.dry_runs import DryRunReport
from tld._protocol.editing import Code, Verdict, View
from tld._protocol.jobs import Facts
from tld._protocol.model import Diagnostic, Stage

_LOWERED = ("checked", "cached")


@dataclass
class KernelMemory:
    """What is kept of a kernel from one check to the next."""

    text: str = ""
    specializations: int = 1
    code: Code | None = None  # as the editor has it
    chosen_at: tuple[str, int, int] | None = None  # a choice, and that it was the nth of so many


@dataclass
class _Progress:
    outcome: Outcome
    through: Stage = Stage.NONE
    found: dict[Stage, list[Diagnostic]] = field(default_factory=dict)
    dry_run: DryRunReport | None = None
    sass: Sass | None = None

    def note(self, outcome: Outcome) -> None:
        self.outcome = outcome
        earlier = [d for stage in self.found if stage < outcome.reached for d in self.found[stage]]
        self.found[outcome.reached] = [d for d in outcome.diagnostics if d not in earlier]
        goes_on = outcome.status in ("building", *_LOWERED)
        self.through = outcome.reached if goes_on else Stage.DRY_RUN


@dataclass
class KernelCheck:
    tools: BuildTools
    scope: Scope
    memory: KernelMemory
    chosen: str | None
    wants_sass: bool
    digests: dict[str, str]
    group: asyncio.TaskGroup
    send: Callable[[object], bool]  # False once the check is superseded
    on_done: Callable[[str], None]

    def __post_init__(self) -> None:
        self._progress: dict[Outcome, _Progress] = {}
        self._concluded = False
        self._viewed: Outcome | None = None
        self._code: Code | None = None  # of `_viewed`, until it is sent
        self._busy = 0
        self._reporting = False

    def observe(self, outcome: Outcome) -> None:
        progress = self._progress.setdefault(outcome, _Progress(outcome))
        progress.note(outcome)
        self._report_soon()
        if outcome.status != "building":
            self._show_soon()
        if outcome.status in _LOWERED:
            self.group.create_task(self._compile(progress))

    def conclude(self, outcomes: list[Outcome]) -> None:
        """These are all the specializations there are, in their order."""
        for outcome in outcomes:
            if outcome not in self._progress:
                self.observe(outcome)
        self._progress = {outcome: self._progress[outcome] for outcome in outcomes}
        self._concluded = True
        self.memory.specializations = len(outcomes)
        self._report_soon()
        self._show_soon()
        self._find_fixes_soon([outcome for outcome in outcomes if outcome.has_errors])

    def _find_fixes_soon(self, failed: list[Outcome]) -> None:
        async def find_fixes() -> None:
            for outcome in await self.tools.builder.find_fixes(self.scope, failed):
                progress = next(one for one in self._progress.values() if one.outcome is outcome)
                progress.note(outcome)
            self._busy -= 1
            self._report_soon()

        if failed:
            self._busy += 1
            self.group.create_task(find_fixes())

    async def _compile(self, progress: _Progress) -> None:
        def observe(outcome: Outcome) -> None:
            if outcome.reached == Stage.LINK or outcome.status != "building":
                progress.note(outcome)

        # What may rest on pretence can be compiled for its diagnostics, since nobody is served.
        elaborated = progress.outcome.elaborated._replace(unservable="", import_failure=None)
        again = replace(progress.outcome, elaborated=elaborated, status="building", diagnostics=[])
        tried = replace(progress.outcome, diagnostics=[])
        dry_run = self.group.create_task(self.tools.builder.dry_run(self.scope, tried))
        await self.tools.builder.advance(self.scope, again, Stage.LINK, observe)
        progress.through = Stage.LINK
        self._report_soon()
        self._find_fixes_soon([again] if again.has_errors else [])
        if self.wants_sass and again.library:
            progress.sass = await self._sass(again)
        await dry_run
        progress.found[Stage.DRY_RUN], progress.dry_run = tried.diagnostics, tried.dry_run
        progress.through = Stage.DRY_RUN
        self._report_soon()

    async def _sass(self, outcome: Outcome) -> Sass:
        try:
            return await self.tools.machine_code.sass(self.scope, outcome)
        except (ToolchainFault, UsageError) as error:
            return Sass(f"// {error}".replace("\n", " "), [0])

    def _chosen(self) -> Outcome | None:
        """An edit of its directive gives a specialization another label, but the same place."""
        outcomes = list(self._progress)
        labels = [editing.label(outcome.report()) for outcome in outcomes]
        alike = [label for label in labels if editing.is_same_label(label, self.chosen or "")]
        if self.chosen is not None and alike:
            index = labels.index(self.chosen if self.chosen in alike else alike[0])
            if self._concluded:
                self.memory.chosen_at = (self.chosen, index, len(outcomes))
            return outcomes[index]
        if self._concluded and self.memory.chosen_at:
            label, index, count = self.memory.chosen_at
            if (label, count) == (self.chosen, len(outcomes)):
                return outcomes[index]
        return None

    def _to_show(self) -> Outcome | None:
        if self.chosen and ((chosen := self._chosen()) or not self._concluded):
            return chosen
        return next(iter(self._progress), None)

    def _show_soon(self) -> None:
        outcome = self._to_show()
        if outcome and outcome is not self._viewed and outcome.status != "building":
            self._viewed, self._code = outcome, None
            self._busy += 1
            self.group.create_task(self._show(outcome))

    async def _show(self, outcome: Outcome) -> None:
        unit, lowered = outcome.elaborated.unit, outcome.lowered
        code = unit and Code(unit.script)
        if unit and lowered:
            facts = (
                await self.tools.compilation.lowerings.facts(self.scope, outcome.toolchain, unit)
                or Facts()
            )
            code = Code(
                unit.script, lowered.script, lowered.device_source, lowered.device_sites, facts
            )
        if outcome is self._viewed:
            self._code = code
        self._busy -= 1
        self._report_soon()

    def _report_soon(self) -> None:
        """Results that arrive together make one message."""
        if not self._reporting:
            self._reporting = True
            self.group.create_task(self._report())

    async def _report(self) -> None:
        self._reporting = False
        progress = list(self._progress.values())
        if not progress:
            return
        first = progress[0].outcome
        all_seen = self._concluded or len(progress) >= self.memory.specializations
        through = min(one.through for one in progress) if all_seen else Stage.NONE
        code, self._code = self._code, None
        viewed = self._progress.get(self._viewed) if self._viewed else None
        plan = viewed.outcome.plan if viewed else None
        sent = self.send(
            Verdict(
                path=first.source.path,
                kernel=first.kernel.name,
                digests=self.digests,
                diagnostics=[
                    locate.merged(d for one in progress for d in one.found.get(stage, []))
                    for stage in editing.STAGES
                ],
                through=through,
                blocked=any(one.outcome.has_errors and not one.outcome.lowered for one in progress),
                reports=[one.outcome.report() for one in progress],
                view=self._view(code) if code else None,
                dry_run=viewed.dry_run if viewed else None,
                profile=self.tools.machine_code.profile(plan.key) if plan else None,
                sass=viewed.sass if viewed else None,
                current=progress.index(viewed) if viewed else None,
                choice_is_gone=bool(self.chosen) and self._concluded and not self._chosen(),
            )
        )
        if sent:
            self.memory.code = code or self.memory.code
            if self._concluded and not self._busy and through == Stage.DRY_RUN:
                self.on_done(first.kernel.name)

    def _view(self, code: Code) -> View:
        assert self._viewed is not None
        elaborated = self._viewed.elaborated
        return View(
            report=self._viewed.report(),
            sites=elaborated.sites,
            names=elaborated.names,
            arguments=self._viewed.specialization.kwargs or elaborated.canonical or {},
            code=None if code == self.memory.code else code,
        )
