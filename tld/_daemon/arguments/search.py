"""This module finds the specializations of a file's kernels, and elaborates them.

A kernel gets every specialization that is stated, recorded or seen in a rehearsal. If there is none
that fits, it gets its defaults, and failing that a guess, where guesses are allowed.
"""

import asyncio
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tld._daemon.arguments.callers import CallerSearch, FoundCalls, cut_short_warnings
from tld._daemon.arguments.rehearsals import Rehearsal, Rehearsals
from tld._daemon.arguments.sources import ArgumentSources, CallsByKernel
from tld._daemon.base.files import Files
from tld._daemon.base.scope import Scope
from tld._daemon.base.source_files import SourceFiles
from tld._daemon.diagnostics import locate
from tld._daemon.execution.executor import Toolchain
from tld._daemon.stages.compilation import Compilation
from tld._daemon.stages.elaborations import Elaborations
from tld._daemon.stages.outcome import BuildSpec, Outcome
from tld._errors import UsageError
from tld._protocol import targets
from tld._protocol.jobs import Elaborated, Task
from tld._protocol.model import Finding, Marks, RelatedSite, Specialization
from tld._source.discovery import KernelDef

MAX_SPECIALIZATIONS = 4096  # of one kernel


@dataclass
class _KernelSearch:
    """Holds how far the search has come for one kernel."""

    kernel: KernelDef
    chosen: dict[object, Outcome] = field(default_factory=dict)  # by arguments and TIR
    unfit: Outcome | None = None  # the last outcome whose arguments did not fit
    rejected: Finding | None = None  # why arguments that may be wrong were given up
    other_target: str | None = None  # that it seems to be meant for, if no call of it is certain
    swept: int = 0  # how many specializations its sweeps have multiplied out to
    left_out: list[Finding] = field(default_factory=list)  # says which calls a limit has cost


@dataclass(frozen=True)
class SearchTools:
    """Holds the parts of the daemon that an `ArgumentSearch` uses."""

    files: Files
    sources: ArgumentSources
    texts: SourceFiles
    rehearsals: Rehearsals
    callers: CallerSearch
    elaborations: Elaborations
    compilation: Compilation


class ArgumentSearch:
    """Carries out the search for one `BuildSpec`."""

    def __init__(
        self,
        tools: SearchTools,
        scope: Scope,
        toolchain: Toolchain,
        spec: BuildSpec,
        start: Callable[[Outcome], None],
    ) -> None:
        """Takes a function `start`, which gets each outcome as soon as it is chosen."""
        self._tools = tools
        self._scope = scope
        self._toolchain = toolchain
        self._spec = spec
        self._start = start
        self._searches = {kernel.name: _KernelSearch(kernel) for kernel in spec.kernels}
        self._rehearsal_scope = scope.with_target_option(spec.options)
        self._rehearsal = Rehearsal()
        self._found_calls = FoundCalls()
        self._ranks: dict[Outcome, int] = {}  # the order in which they were proposed
        self._numbers = itertools.count()

    async def run(self) -> list[Outcome]:
        """Returns the chosen outcomes by kernel, each kernel's in the order of their sources."""
        if self._spec.only:
            await self._try({name: [self._spec.only] for name in self._searches})
        elif self._spec.kwargs:
            await self._try({name: [Specialization("cli")] for name in self._searches})
        # Arguments that are not enough by themselves are laid over those from other sources.
        if self._without_arguments():
            await self._search(self._without_arguments())
        for kernel in self._without_arguments():
            self._give_up(self._searches[kernel.name])
        for search in self._searches.values():
            self._note_left_out(search)
        return [
            outcome
            for search in self._searches.values()
            for outcome in sorted(search.chosen.values(), key=self._ranks.__getitem__)
        ]

    def _without_arguments(self) -> list[KernelDef]:
        return [search.kernel for search in self._searches.values() if not search.chosen]

    async def _search(self, kernels: list[KernelDef]) -> None:
        """Tries the known and the rehearsed calls, then the fallbacks of kernels that have none."""
        source, tools = self._spec.source, self._tools
        stated = await tools.sources.stated(self._scope, source)
        others = [tools.sources.recorded(self._scope, source)]
        if not self._scope.takes_all_calls:  # or else they wait, to be counted with the rehearsed
            others.append(dict(self._spec.calls))
        known = {
            kernel.name: [
                call for calls in (stated, *others) for call in calls.get(kernel.name, [])
            ]
            for kernel in kernels
        }
        found = None
        if not self._scope.takes_all_calls:
            found = await tools.rehearsals.known(self._rehearsal_scope, source)
        if found is None or self._uncalled(stated, found):  # known calls go ahead meanwhile
            async with asyncio.TaskGroup() as group:
                rehearsing = group.create_task(self._rehearse(stated))
                await self._try(known)
            found, known = rehearsing.result(), {}
        self._rehearsal = found
        rehearsed = {
            kernel.name: self._calls_in(found, self._found_calls, kernel.name) for kernel in kernels
        }
        unreached = [
            name
            for name, calls in rehearsed.items()
            if not (self._searches[name].chosen or known.get(name) or self._spec.calls.get(name))
            and all(call.marks.may_be_wrong for call in calls)
        ]
        rehearsed |= await self._on_other_targets(unreached)
        queues = {}
        for kernel in kernels:
            calls = rehearsed[kernel.name]
            if self._scope.takes_all_calls:
                calls = self._within_limit(kernel, self._spec.calls.get(kernel.name, []) + calls)
            best = known.get(kernel.name, []) + calls
            queues[kernel.name] = [best] if best else []
            if not self._searches[kernel.name].chosen:
                queues[kernel.name] += self._fallbacks(kernel)
        while proposals := {name: queue.pop(0) for name, queue in queues.items() if queue}:
            await self._try(proposals)
            queues = {name: queues[name] for name in queues if not self._searches[name].chosen}

    async def _rehearse(self, stated: CallsByKernel) -> Rehearsal:
        """Rehearses the file itself, then the project's tests and scripts."""
        scope, source = self._rehearsal_scope, self._spec.source
        found = await self._tools.rehearsals.of(scope, source)
        callers, uncalled = self._tools.callers, self._uncalled(stated, found)
        if scope.takes_all_calls:
            kernels = [name for name in self._searches if name not in self._spec.only_for_calls]
            self._found_calls = await callers.all_of(scope, source, kernels, uncalled)
        else:
            self._found_calls = await callers.of(scope, source, uncalled)
        return found

    def _calls_in(self, own: Rehearsal, others: FoundCalls, kernel: str) -> list[Specialization]:
        """Lists the calls of a kernel that the project has made, then those of its own file."""
        rehearsed = own.calls_of(self._spec.source.path)
        in_file = [call.specialization for call in rehearsed if call.kernel == kernel]
        return [*others.calls.get(kernel, []), *filter(None, in_file)]

    async def _on_other_targets(self, kernels: list[str]) -> CallsByKernel:
        """Returns the calls that are made of these kernels on the GPUs that they are meant for.

        Only `tld check` looks for them, and only if it is not told a target.
        """
        by_target: dict[str, list[str]] = {}
        for kernel in kernels:
            if target := await self._other_target_of(kernel):
                self._searches[kernel].other_target = target
                by_target.setdefault(target, []).append(kernel)
        found: CallsByKernel = {}
        if not self._scope.takes_all_calls or "target" in self._spec.options:
            return found
        for target, names in by_target.items():
            scope, source = replace(self._scope, recorded_target=target), self._spec.source
            own = await self._tools.rehearsals.of(scope, source)
            others = await self._tools.callers.all_of(scope, source, names, names)
            for name in names:
                calls = self._calls_in(own, others, name)
                if certain := [call for call in calls if not call.marks.may_be_wrong]:
                    found[name] = [call._replace(default_target=target) for call in certain]
                    self._searches[name].left_out += others.left_out.get(name, [])
        return found

    async def _other_target_of(self, kernel: str) -> str | None:
        """Returns another GPU that a kernel's name, file, folder or skipped tests speak of."""
        folder, file = os.path.split(self._spec.source.path)
        texts = [kernel, file, os.path.basename(folder)]
        failures = [*self._rehearsal.failures.values(), *self._found_calls.failures.get(kernel, [])]
        texts += [failure.message for failure in failures]
        present = targets.usual_card(await self._rehearsal_scope.default_target())
        named = filter(None, map(targets.named_in, texts))
        return next((target for target in named if targets.usual_card(target) != present), None)

    def _within_limit(self, kernel: KernelDef, calls: list[Specialization]) -> list[Specialization]:
        """Returns the distinct calls, as far as `max-specializations` allows."""
        limit = self._scope.settings.max_specializations
        by_arguments: dict[str, dict[str, Specialization]] = {}
        for call in calls:
            # Calls that differ only in what they were launched with make one specialization.
            arguments = repr((call.args, call.kwargs, call.options, call.marks.replay))
            by_arguments.setdefault(arguments, {}).setdefault(repr(call.marks), call)
        if len(by_arguments) > limit:
            self._searches[kernel.name].left_out.append(_too_many_calls(kernel, limit))
        kept = itertools.islice(by_arguments.values(), limit)
        return [call for alike in kept for call in alike.values()]

    def _note_left_out(self, search: _KernelSearch) -> None:
        """Gives a kernel's outcomes the warnings about calls that a limit has left unchecked."""
        if not self._scope.takes_all_calls:
            return
        source, kernel = self._spec.source, search.kernel
        findings = search.left_out + self._found_calls.left_out.get(kernel.name, [])
        findings += cut_short_warnings(source.path, self._rehearsal)
        placed = locate.placed(findings, source, self._scope, self._tools.files, kernel.line)
        for outcome in search.chosen.values():
            outcome.left_out = placed

    def _uncalled(self, stated: CallsByKernel, own: Rehearsal) -> list[str]:
        """Lists the file's kernels that have no stated or rehearsed call, if any is to be built.

        Even those that are not to be built are listed, so that all requests share the same
        rehearsals.
        """
        called = {call.kernel for call in own.calls_of(self._spec.source.path)}
        uncalled = [name for name, calls in stated.items() if not calls and name not in called]
        is_wanted = (self._searches.keys() - self._spec.calls.keys()) & set(uncalled)
        return uncalled if is_wanted else []

    def _fallbacks(self, kernel: KernelDef) -> list[list[Specialization]]:
        """Returns the rounds of specializations to try for a kernel that no source has called."""
        defaults = Specialization("defaults")
        if self._scope.guesses and kernel.takes_arguments and kernel.parameters.any_required:
            # The first guess shares the import that the defaults, which will not fit, need anyway.
            return [[defaults, _guess(0)], [_guess(1)]]
        return [[defaults]]

    async def _try(self, proposals: CallsByKernel) -> None:
        """Elaborates the proposed specializations, and chooses those that fit."""
        tasks = [
            Task(name, self._with_command_line(specialization))
            for name, proposed in proposals.items()
            for specialization in proposed
            if not (self._spec.kwargs and specialization.marks.replay)
        ]
        await self._choose_if_lowered(await self._elaborate_all(tasks))

    def _with_command_line(self, specialization: Specialization) -> Specialization:
        """Lays the command line's arguments and options over a specialization."""
        kwargs, options = self._spec.kwargs, self._spec.options
        if kwargs:
            marks = specialization.marks._replace(
                guess=None, is_alternative=False, is_uncertain=False, integers={}, faults=[]
            )
            specialization = specialization._replace(
                args_from="cli", kwargs=specialization.kwargs | kwargs, marks=marks, args_at=None
            )
        if options:
            specialization = specialization._replace(options=[*specialization.options, options])
        return specialization

    async def _elaborate_all(self, tasks: list[Task]) -> list[Outcome]:
        """Elaborates tasks, and returns the tentative outcomes: those that must first lower."""
        async with asyncio.TaskGroup() as group:
            running = [
                group.create_task(self._elaborate(task, next(self._numbers))) for task in tasks
            ]
        return [outcome for tentative in running for outcome in tentative.result()]

    async def _elaborate(self, task: Task, rank: int) -> list[Outcome]:
        """Elaborates one task or its sweep, chooses what is certain, and returns the tentative."""
        source, specialization = self._spec.source, task.specialization
        search = self._searches[task.kernel]
        result = await self._elaborated(task)
        if result.expansion:
            search.swept += len(result.expansion)
            _limit_count(task.kernel, search.swept)
            return await self._elaborate_all([Task(task.kernel, call) for call in result.expansion])
        outcome = Outcome(source, search.kernel, specialization, self._toolchain, result)
        self._ranks[outcome] = rank
        self._check_usage(outcome)
        if result.unfit and not self._spec.only and specialization.args_from != "directive":
            if specialization.args_from == "rehearsal":
                search.rejected = search.rejected or result.findings[0]
            if specialization.args_from != "guess":
                search.unfit = outcome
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

    async def _choose_if_lowered(self, tentative: list[Outcome]) -> None:
        """Chooses the tentative outcomes that lower, or the first if all alternatives fail."""
        tentative = [
            outcome
            for outcome in tentative
            if outcome.specialization.args_from != "guess"
            or not self._searches[outcome.kernel.name].chosen
        ]
        async with asyncio.TaskGroup() as group:
            errors = {
                outcome: group.create_task(self._first_error(outcome)) for outcome in tentative
            }
        for outcome in sorted(tentative, key=lambda outcome: errors[outcome].result() is not None):
            search, error = self._searches[outcome.kernel.name], errors[outcome].result()
            if error is None or not (outcome.is_uncertain or search.chosen):
                self._choose(outcome)
            else:
                search.rejected = search.rejected or error

    async def _first_error(self, outcome: Outcome) -> Finding | None:
        """Lowers an outcome, and returns the first error of its elaboration or its lowering."""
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
        """Starts to build an outcome, unless an equal one has been chosen already."""
        chosen, result = self._searches[outcome.kernel.name].chosen, outcome.elaborated
        # Several sources often give the same kernel, which is then credited to the best of them.
        same: object = outcome
        if result.unit:
            gpu = outcome.specialization.device if "device" in result.inputs.surroundings else None
            same = repr((result.args, gpu, result.unit._replace(tir=b"", script="")))
        first, marks = chosen.setdefault(same, outcome), outcome.specialization.marks
        if (marks.sizes or marks.integers) and not outcome.is_uncertain:
            first.launch_marks.append(marks)
        _limit_count(outcome.kernel.name, len(chosen))
        if self._spec.dry_runs and (faults := outcome.specialization.marks.faults):
            first.call_faults += outcome.placed(faults, self._scope, self._tools.files)
        if first is outcome:
            self._start(outcome)
        elif self._ranks[outcome] < self._ranks[first] and not outcome.is_uncertain:
            first.specialization, self._ranks[first] = outcome.specialization, self._ranks[outcome]

    def _check_usage(self, outcome: Outcome) -> None:
        """Raises UsageError for a bad argument or option from the command line or the settings."""
        from_settings = outcome.specialization.args_from == "settings"
        for finding in outcome.elaborated.findings:
            if from_settings and finding.code in ("bad-argument", "bad-option"):
                raise UsageError(f"{self._scope.settings.file}: {finding.message}")
            is_stated = self._spec.options.keys() - {"target"} or "target" in finding.message
            if self._spec.options and is_stated and finding.code == "bad-option":
                raise UsageError(finding.message)

    def _give_up(self, search: _KernelSearch) -> None:
        """Reports a kernel as unspecialized, with the reasons why no arguments would do."""
        outcome = search.unfit
        assert outcome is not None, "the defaults either fit or do not"
        if outcome.elaborated.is_no_kernel and not self._spec.kwargs:
            return
        reasons = [outcome.elaborated.findings[0].message]
        if self._spec.kwargs:
            raise UsageError(reasons[0])
        if search.rejected:
            cause = search.rejected.message.partition("\n")[0]
            reasons.append(f"with arguments that tld is not sure of, it fails: {cause}")
        if other := search.other_target:
            reasons.append(f"it seems to be meant for {other}, which `--target {other}` checks")
        outcome.status, outcome.reached = "unspecialized", self._spec.goal
        outcome.specialization = outcome.specialization._replace(kwargs={}, args_at=None)
        note = _unspecialized(
            search.kernel,
            reasons,
            self._failed_rehearsals(search.kernel),
            outcome.elaborated.missing,
        )
        outcome.add_findings(outcome.reached, [note], self._scope, self._tools.files)
        search.chosen[outcome] = outcome
        self._start(outcome)

    def _failed_rehearsals(self, kernel: KernelDef) -> list[RelatedSite]:
        """Returns the places where the rehearsals stopped that might have called a kernel."""
        in_other_files = self._found_calls.tried.get(kernel.name, [])
        if (failure := next(iter(self._rehearsal.failures.values()), None)) is None:
            return in_other_files
        cause = failure.message.partition("\n")[0]
        own = RelatedSite(f"rehearsing the file failed here: {cause}", position=failure.position)
        return [own, *in_other_files]


def _limit_count(kernel: str, count: int) -> None:
    if count > MAX_SPECIALIZATIONS:
        raise UsageError(f"`{kernel}` has more than {MAX_SPECIALIZATIONS} specializations")


def _too_many_calls(kernel: KernelDef, limit: int) -> Finding:
    return Finding(
        "calls-left-out",
        f"`{kernel.name}` is called in more than {limit} ways, and only those are checked",
        "warning",
        notes=["help: raise `max-specializations` in the settings"],
    )


def _guess(variant: int) -> Specialization:
    return Specialization("guess", marks=Marks(guess=variant))


def _unspecialized(
    kernel: KernelDef, reasons: list[str], related: list[RelatedSite], missing: list[str]
) -> Finding:
    example = ", ".join(f"{name}=..." for name in missing or kernel.parameters.names)
    return Finding(
        "unspecialized",
        f"`{kernel.name}` is not checked, because tld has no arguments for it",
        severity="info",
        related=related,
        notes=[*reasons, f"help: add a directive above it: # tld: {example}"],
    )
