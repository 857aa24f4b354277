"""Elaborates a file's kernels with arguments from the best source that fits each of them."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from tld._daemon.arguments.callers import CallerSearch, FoundCalls
from tld._daemon.arguments.rehearsals import Rehearsal, Rehearsals
from tld._daemon.arguments.sources import ArgumentSources, CallsByKernel
from tld._daemon.base.files import Files
from tld._daemon.base.scope import Scope
from tld._daemon.base.source_files import SourceFiles
from tld._daemon.execution.executor import Toolchain
from tld._daemon.stages.compilation import Compilation
from tld._daemon.stages.elaborations import Elaborations
from tld._daemon.stages.outcome import BuildSpec, Outcome
from tld._errors import UsageError
from tld._protocol.jobs import Elaborated, Task
from tld._protocol.model import Finding, Marks, RelatedSite, Specialization
from tld._source.discovery import KernelDef

MAX_SPECIALIZATIONS = 4096  # of one kernel


@dataclass
class _Choice:
    """How the search stands for one kernel."""

    kernel: KernelDef
    chosen: dict[object, Outcome] = field(default_factory=dict)  # by what makes one differ
    unfit: Outcome | None = None  # the last whose arguments did not fit
    rejected: Finding | None = None  # why arguments that may be wrong were given up
    swept: int = 0  # how many specializations its sweeps have multiplied out to


@dataclass(frozen=True)
class SearchTools:
    files: Files
    sources: ArgumentSources
    texts: SourceFiles
    rehearsals: Rehearsals
    callers: CallerSearch
    elaborations: Elaborations
    compilation: Compilation


class ArgumentSearch:
    def __init__(
        self,
        tools: SearchTools,
        scope: Scope,
        toolchain: Toolchain,
        spec: BuildSpec,
        start: Callable[[Outcome], None],
    ) -> None:
        """`start` gets each outcome as soon as it is chosen."""
        self._tools = tools
        self._scope = scope
        self._toolchain = toolchain
        self._spec = spec
        self._start = start
        self._choices = {kernel.name: _Choice(kernel) for kernel in spec.kernels}
        self._rehearsal_scope = scope.with_target_option(spec.options)
        self._rehearsal = Rehearsal()
        self._survey = FoundCalls()
        self._ranks: dict[Outcome, int] = {}  # the order in which they were proposed
        self._numbers = itertools.count()

    async def run(self) -> list[Outcome]:
        if self._spec.only:
            await self._try({name: [self._spec.only] for name in self._choices})
        elif self._spec.kwargs:
            await self._try({name: [Specialization("cli")] for name in self._choices})
        # Arguments that are not enough by themselves are laid over those from other sources.
        if self._open():
            await self._search(self._open())
        for kernel in self._open():
            self._give_up(self._choices[kernel.name])
        return [
            outcome
            for choice in self._choices.values()
            for outcome in sorted(choice.chosen.values(), key=self._ranks.__getitem__)
        ]

    def _open(self) -> list[KernelDef]:
        return [choice.kernel for choice in self._choices.values() if not choice.chosen]

    async def _search(self, kernels: list[KernelDef]) -> None:
        source, tools = self._spec.source, self._tools
        stated = await tools.sources.stated(self._scope, source)
        others = [tools.sources.recorded(self._scope, source), self._spec.calls]
        known = {
            kernel.name: [call for tier in (stated, *others) for call in tier.get(kernel.name, [])]
            for kernel in kernels
        }
        found = await tools.rehearsals.known(self._rehearsal_scope, source)
        if found is None or self._lacking(stated, found):  # what is known does not wait
            async with asyncio.TaskGroup() as group:
                rehearsing = group.create_task(self._rehearse(stated))
                await self._try(known)
            found, known = rehearsing.result(), {}
        self._rehearsal = found
        rehearsed, queues = found.calls_of(source.path), {}
        for kernel in kernels:
            best = known.get(kernel.name, []) + self._survey.calls.get(kernel.name, [])
            best += [call.specialization for call in rehearsed if call.kernel == kernel.name]
            queues[kernel.name] = [best] if best else []
            if not self._choices[kernel.name].chosen:
                queues[kernel.name] += self._last_resorts(kernel)
        while tier := {name: queue.pop(0) for name, queue in queues.items() if queue}:
            await self._try(tier)
            queues = {name: queues[name] for name in queues if not self._choices[name].chosen}

    async def _rehearse(self, stated: CallsByKernel) -> Rehearsal:
        """The file itself, then the rest of its project."""
        scope, source = self._rehearsal_scope, self._spec.source
        found = await self._tools.rehearsals.of(scope, source)
        self._survey = await self._tools.callers.of(scope, source, self._lacking(stated, found))
        return found

    def _lacking(self, stated: CallsByKernel, own: Rehearsal) -> list[str]:
        """All such kernels of the file, if any is wanted, so that every order has one survey."""
        called = {call.kernel for call in own.calls_of(self._spec.source.path)}
        lacking = [name for name, calls in stated.items() if not calls and name not in called]
        is_wanted = (self._choices.keys() - self._spec.calls.keys()) & set(lacking)
        return lacking if is_wanted else []

    def _last_resorts(self, kernel: KernelDef) -> list[list[Specialization]]:
        defaults = Specialization("defaults")
        if self._scope.guesses and kernel.takes_arguments and kernel.parameters.any_required:
            # The first guess shares the import that the defaults, which will not fit, need anyway.
            return [[defaults, _guess(0)], [_guess(1)]]
        return [[defaults]]

    async def _try(self, tier: CallsByKernel) -> None:
        tasks = [
            Task(name, self._with_flags(specialization))
            for name, proposed in tier.items()
            for specialization in proposed
            if not (self._spec.kwargs and specialization.marks.replay)
        ]
        await self._screen(await self._elaborate_all(tasks))

    def _with_flags(self, specialization: Specialization) -> Specialization:
        kwargs, options = self._spec.kwargs, self._spec.options
        if kwargs:
            marks = specialization.marks._replace(
                guess=None, is_alternative=False, is_uncertain=False
            )
            specialization = specialization._replace(
                args_from="cli", kwargs=specialization.kwargs | kwargs, marks=marks, args_at=None
            )
        if options:
            specialization = specialization._replace(options=[*specialization.options, options])
        return specialization

    async def _elaborate_all(self, tasks: list[Task]) -> list[Outcome]:
        """Returns those that are not chosen until they are seen to lower."""
        async with asyncio.TaskGroup() as group:
            running = [
                group.create_task(self._elaborate(task, next(self._numbers))) for task in tasks
            ]
        return [outcome for tentative in running for outcome in tentative.result()]

    async def _elaborate(self, task: Task, rank: int) -> list[Outcome]:
        source, specialization = self._spec.source, task.specialization
        choice = self._choices[task.kernel]
        result = await self._elaborated(task)
        if result.expansion:
            choice.swept += len(result.expansion)
            _limit_count(task.kernel, choice.swept)
            return await self._elaborate_all([Task(task.kernel, call) for call in result.expansion])
        outcome = Outcome(source, choice.kernel, specialization, self._toolchain, result)
        self._ranks[outcome] = rank
        self._check_usage(outcome)
        if result.unfit and not self._spec.only and specialization.args_from != "directive":
            if specialization.args_from == "rehearsal":
                choice.rejected = choice.rejected or result.findings[0]
            if specialization.args_from != "guess":
                choice.unfit = outcome
        elif specialization.marks.may_be_wrong or specialization.marks.is_alternative:
            return [outcome]
        else:
            self._choose(outcome)
        return []

    async def _elaborated(self, task: Task) -> Elaborated:
        source, call = self._spec.source, task.specialization
        if call.marks.replay and call.args_at and call.args_at.file != source.path:
            source = await self._tools.texts.read_if_there(self._scope, call.args_at.file) or source
        # What a script has chosen for a GPU is elaborated for that GPU.
        scope = self._rehearsal_scope if call.args_from == "rehearsal" else self._scope
        return await self._tools.elaborations.elaborate(scope, self._toolchain, source, task)

    async def _screen(self, tentative: list[Outcome]) -> None:
        """Keep those that lower. Of alternatives that all fail, the first is to blame."""
        tentative = [
            outcome
            for outcome in tentative
            if outcome.specialization.args_from != "guess"
            or not self._choices[outcome.kernel.name].chosen
        ]
        async with asyncio.TaskGroup() as group:
            errors = {
                outcome: group.create_task(self._first_error(outcome)) for outcome in tentative
            }
        for outcome in sorted(tentative, key=lambda outcome: errors[outcome].result() is not None):
            choice, error = self._choices[outcome.kernel.name], errors[outcome].result()
            if error is None or not (outcome.is_uncertain or choice.chosen):
                self._choose(outcome)
            else:
                choice.rejected = choice.rejected or error

    async def _first_error(self, outcome: Outcome) -> Finding | None:
        elaborated = outcome.elaborated
        lowered = elaborated.lowered
        if elaborated.unit and not lowered:
            compilation = self._tools.compilation
            lowered, stored = await compilation.lowerings.lower(
                self._scope, self._toolchain, elaborated.unit
            )
            outcome.was_stored = stored
        findings = elaborated.findings + (lowered.findings if lowered else [])
        return next((finding for finding in findings if finding.severity == "error"), None)

    def _choose(self, outcome: Outcome) -> None:
        chosen, result = self._choices[outcome.kernel.name].chosen, outcome.elaborated
        # Several sources often give the same kernel. The first has the say.
        same: object = outcome
        if result.unit:
            gpu = outcome.specialization.device if "device" in result.inputs.surroundings else None
            same = repr((result.args, gpu, result.unit._replace(tir=b"", script="")))
        first = chosen.setdefault(same, outcome)
        _limit_count(outcome.kernel.name, len(chosen))
        if first is outcome:
            self._start(outcome)
        elif self._ranks[outcome] < self._ranks[first] and not outcome.is_uncertain:
            first.specialization, self._ranks[first] = outcome.specialization, self._ranks[outcome]

    def _check_usage(self, outcome: Outcome) -> None:
        """Mistakes on the command line and in the settings are not the kernel's."""
        from_settings = outcome.specialization.args_from == "settings"
        for finding in outcome.elaborated.findings:
            if from_settings and finding.code in ("bad-argument", "bad-option"):
                raise UsageError(f"{self._scope.settings.file}: {finding.message}")
            is_stated = self._spec.options.keys() - {"target"} or "target" in finding.message
            if self._spec.options and is_stated and finding.code == "bad-option":
                raise UsageError(finding.message)

    def _give_up(self, choice: _Choice) -> None:
        outcome = choice.unfit
        assert outcome is not None, "the defaults either fit or do not"
        if outcome.elaborated.is_no_kernel and not self._spec.kwargs:
            return
        reasons = [outcome.elaborated.findings[0].message]
        if self._spec.kwargs:
            raise UsageError(reasons[0])
        if choice.rejected:
            cause = choice.rejected.message.partition("\n")[0]
            reasons.append(f"with arguments that tld is not sure of, it fails: {cause}")
        outcome.status, outcome.reached = "unspecialized", self._spec.goal
        outcome.specialization = outcome.specialization._replace(kwargs={}, args_at=None)
        note = _unspecialized(
            choice.kernel, reasons, self._attempts(choice.kernel), outcome.elaborated.missing
        )
        outcome.add_findings(outcome.reached, [note], self._scope, self._tools.files)
        choice.chosen[outcome] = outcome
        self._start(outcome)

    def _attempts(self, kernel: KernelDef) -> list[RelatedSite]:
        """Where the rehearsals stopped that might have called it."""
        own = []
        for stumble in list(self._rehearsal.failures.values())[:1]:
            cause = stumble.message.partition("\n")[0]
            own = [
                RelatedSite(f"rehearsing the file failed here: {cause}", position=stumble.position)
            ]
        return own + self._survey.tried.get(kernel.name, [])


def _limit_count(kernel: str, count: int) -> None:
    if count > MAX_SPECIALIZATIONS:
        raise UsageError(f"`{kernel}` has more than {MAX_SPECIALIZATIONS} specializations")


def _guess(variant: int) -> Specialization:
    return Specialization("guess", marks=Marks(guess=variant))


def _unspecialized(
    kernel: KernelDef, reasons: list[str], remarks: list[RelatedSite], missing: list[str]
) -> Finding:
    example = ", ".join(f"{name}=..." for name in missing or kernel.parameters.names)
    return Finding(
        "unspecialized",
        f"`{kernel.name}` is not checked, because tld has no arguments for it",
        severity="info",
        related=remarks,
        notes=[*reasons, f"help: add a directive above it: # tld: {example}"],
    )
