"""This module turns what a check has found of one kernel into a message for the editor."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from tld._daemon.diagnostics import locate
from tld._daemon.stages.outcome import Outcome
from tld._protocol import editing
from tld._protocol.benching import Profile, Sass
from tld._protocol.editing import Code, KernelUpdate, View
from tld._protocol.model import Diagnostic, Stage


class _ChoicePosition(NamedTuple):
    """Says where the specialization that the user chose stood among the kernel's others."""

    label: str
    position: int
    total: int


@dataclass
class KernelMemory:
    """Holds what is kept of a kernel from one check to the next."""

    text_digest: str = ""
    specialization_count: int = 1
    code: Code | None = None  # as the editor has it
    last_choice: _ChoicePosition | None = None


@dataclass(eq=False)
class KernelResults:
    """Holds what one check has found of one kernel so far."""

    memory: KernelMemory
    chosen_label: str | None  # of the specialization that the user wants to see
    outcomes: dict[Outcome, None] = field(default_factory=dict)  # an ordered set
    is_complete: bool = False  # whether `outcomes` has all the specializations, in their order
    shown: Outcome | None = None
    unsent_code: Code | None = None  # of `shown`
    sass: Sass | None = None  # of `shown`
    sass_of: Outcome | None = None  # the last outcome whose SASS was asked for
    fetching: set[asyncio.Task[None]] = field(default_factory=set)  # for the code and the SASS

    def complete(self, outcomes: list[Outcome]) -> None:
        """Takes the final list of the kernel's specializations."""
        self.outcomes, self.is_complete = dict.fromkeys(outcomes), True
        self.memory.specialization_count = len(outcomes)

    @property
    def through(self) -> Stage:
        """Returns the last stage that every specialization is done with."""
        if not self.is_complete and len(self.outcomes) < self.memory.specialization_count:
            return Stage.NONE
        return min(
            one.reached if one.status == "building" or one.awaits_dry_run else Stage.DRY_RUN
            for one in self.outcomes
        )

    @property
    def is_finished(self) -> bool:
        """Tells whether the check will find nothing more."""
        may_get_fixes = any(one.has_errors and one.lowered for one in self.outcomes)
        is_fetched = all(task.done() for task in self.fetching)
        is_built = self.is_complete and self.through == Stage.DRY_RUN
        return is_built and is_fetched and not may_get_fixes


def to_show(results: KernelResults) -> Outcome | None:
    """Returns the specialization that the user chose, or the first if there will be no such one."""
    if results.chosen_label and ((chosen := _chosen(results)) or not results.is_complete):
        return chosen
    return next(iter(results.outcomes), None)


def message(
    results: KernelResults, digests: dict[str, str], profile: Profile | None
) -> KernelUpdate:
    """Returns all that is known of a kernel that has at least one outcome."""
    outcomes, shown = list(results.outcomes), results.shown
    is_choice_settled = bool(results.chosen_label) and results.is_complete
    return KernelUpdate(
        path=outcomes[0].source.path,
        kernel=outcomes[0].kernel.name,
        digests=digests,
        diagnostics=[
            locate.merged(found for one in outcomes for found in _diagnostics_of(one, stage))
            for stage in editing.STAGES
        ],
        through=results.through,
        blocked=any(one.has_errors and not one.lowered for one in outcomes),
        reports=[one.report() for one in outcomes],
        view=_view(results),
        dry_run=shown.dry_run if shown else None,
        profile=profile,
        sass=results.sass,
        current=outcomes.index(shown) if shown in outcomes else None,
        choice_is_gone=is_choice_settled and not _chosen(results),
    )


def _diagnostics_of(outcome: Outcome, stage: Stage) -> list[Diagnostic]:
    of_calls = outcome.call_faults if stage == Stage.ELABORATE else []
    return outcome.by_stage.get(stage, []) + of_calls


def _view(results: KernelResults) -> View | None:
    shown, code = results.shown, results.unsent_code
    if not (shown and code):
        return None
    return View(
        report=shown.report(),
        sites=shown.elaborated.sites,
        names=shown.elaborated.names,
        arguments=shown.specialization.kwargs or shown.elaborated.canonical or {},
        code=None if code == results.memory.code else code,
    )


def _chosen(results: KernelResults) -> Outcome | None:
    """Finds the chosen specialization by its label, or else by where it stood last time.

    An edit of its directive gives a specialization another label, but leaves it in its position.
    """
    outcomes, wanted, memory = list(results.outcomes), results.chosen_label or "", results.memory
    labels = [editing.label(outcome.report()) for outcome in outcomes]
    if alike := [label for label in labels if editing.is_same_label(label, wanted)]:
        position = labels.index(wanted if wanted in alike else alike[0])
        if results.is_complete:
            memory.last_choice = _ChoicePosition(wanted, position, len(outcomes))
        return outcomes[position]
    last = memory.last_choice
    if results.is_complete and last and (last.label, last.total) == (wanted, len(outcomes)):
        return outcomes[last.position]
    return None
