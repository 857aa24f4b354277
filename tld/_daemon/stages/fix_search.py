"""This module looks for fixes for a kernel that has failed, by trying edits of its text.

Every fix that is offered has been tried: with it, the kernel takes the same tensors, gets past the
stage that failed, and earns no new warning.
"""

import asyncio
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from tld._daemon.base import source_files
from tld._daemon.base.scope import Client, Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.stages.compilation import Compilation
from tld._daemon.stages.elaborations import Elaborations
from tld._daemon.stages.lowerings import lower_key
from tld._daemon.stages.outcome import Outcome
from tld._errors import ToolchainFault
from tld._protocol import fingerprints, jobs, targets
from tld._protocol.jobs import Unit
from tld._protocol.model import Diagnostic, Fix, Related, Stage
from tld._source.fixes import CandidateFix, Failure, candidate_fixes
from tld._source.kernel_text import KernelText
from tld._source.text import replaced

_KIND = "trial"
_KINDS_AT_ONCE = 2  # once a kind of candidate has worked, the costlier kinds are not tried
_TARGETS_WITH_A_VARIANT = ("sm_90", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121")
_MISSING_INSTRUCTION_CODES = ("layout", "lowering", "device-compile")


class _Tried(NamedTuple):
    works: bool


class FixSearch:
    """Tries candidate fixes for an error, and remembers in the store which of them work."""

    def __init__(
        self,
        cache: Cache,
        elaborations: Elaborations,
        compilation: Compilation,
        counters: Counter[str],
    ) -> None:
        self._cache = cache
        self._elaborations = elaborations
        self._compilation = compilation
        self._counters = counters

    async def add_to(self, scope: Scope, outcome: Outcome) -> bool:
        """Adds the fixes that work to an outcome's first error, and returns whether any do."""
        error, unit = outcome.first_error, outcome.elaborated.unit
        if not (error and unit and outcome.lowered and scope.may_compile):
            return False
        scope.note_job(f"trying fixes for `{outcome.kernel.name}`: {error.message}")
        fixed = await self._by_target(scope, outcome, unit, error)
        if fixed is None and outcome.source.digest and outcome.source.frontend == "tilelang":
            fixed = await self._by_edits(scope, outcome, unit, error)
        if fixed:
            outcome.replace_diagnostic(error, fixed)
        return fixed is not None

    async def _by_target(
        self, scope: Scope, outcome: Outcome, unit: Unit, error: Diagnostic
    ) -> Diagnostic | None:
        """Returns the error with a hint if the target's `a` variant, such as sm_90a, would work."""
        if (
            unit.target not in _TARGETS_WITH_A_VARIANT
            or error.code not in _MISSING_INSTRUCTION_CODES
        ):
            return None
        target = f"{unit.target}a"
        if not await self._works(scope, outcome, unit._replace(target=target)):
            return None
        why = f"{unit.target} lacks some of the GPU's instructions"
        note = f"help: the target {target} {_verb(outcome, error)}; {why}"
        return error._replace(notes=[note, *error.notes])

    async def _by_edits(
        self, scope: Scope, outcome: Outcome, unit: Unit, error: Diagnostic
    ) -> Diagnostic | None:
        """Returns the error with the edits that make the kernel work, or None if none does."""
        source = outcome.source
        try:
            text = KernelText(
                source, outcome.kernel, outcome.specialization, outcome.elaborated.args
            )
        except SyntaxError:  # it is for a newer Python than the daemon's
            return None

        async def first_that_works(kind: list[CandidateFix]) -> CandidateFix | None:
            for candidate in kind:
                edited = await self._edited(scope, outcome, candidate)
                is_alike = edited is not None and _tensors(edited) == _tensors(unit)
                if (
                    edited
                    and is_alike
                    and edited.digest != unit.digest
                    and await self._works(scope, outcome, edited)
                ):
                    return candidate
            return None

        kinds, found = candidate_fixes(text, _failure(outcome, unit, error)), list[CandidateFix]()
        while kinds and not found:
            found += filter(
                None, await asyncio.gather(*map(first_that_works, kinds[:_KINDS_AT_ONCE]))
            )
            kinds = kinds[_KINDS_AT_ONCE:]
        if not found:
            return None
        verb = _verb(outcome, error)
        helps = [
            Related(source.path, one.change.tried[0].line, f"help: {one.words} {verb}")
            for one in found
        ]
        fixes = [
            Fix(f"Use {one.words}", source.path, one.change.offered)
            for one in found
            if one.change.offered
        ]
        return error._replace(related=[*error.related, *helps], fixes=fixes)

    async def _edited(self, scope: Scope, outcome: Outcome, candidate: CandidateFix) -> Unit | None:
        """Elaborates the kernel with a candidate's edit, and returns its TIR."""
        path, data = outcome.source.path, replaced(outcome.source.data, candidate.change.tried)
        overlays = {**scope.overlays, path: data}
        # A trial is an unsaved edit, so it takes an editor's short cuts.
        trial = replace(
            scope,
            client=Client.EDITOR,
            overlays=overlays,
            note_inputs=lambda _: None,
            verified=None,
        )
        source = await source_files.parse(trial, path, data)
        task = jobs.Task(outcome.kernel.name, outcome.specialization)
        elaborated = await self._elaborations.elaborate(trial, outcome.toolchain, source, task)
        # Only the file's own process can lower a kernel whose lowering it has customized.
        return None if elaborated.lowered else elaborated.unit

    async def _works(self, scope: Scope, outcome: Outcome, unit: Unit) -> bool:
        """Tells whether a unit passes the stage that the outcome failed, with no new warning."""
        toolchain, compiles = outcome.toolchain, outcome.reached == Stage.LINK
        assert outcome.lowered is not None
        known = {one.code for one in outcome.lowered.findings if one.severity == "warning"}
        device = outcome.plan.device_key if compiles and outcome.plan else ""
        key = fingerprints.key_of(lower_key(toolchain, unit), device, sorted(known))
        if stored := self._cache.get(_KIND, key, _Tried):
            return stored.works
        self._counters["trials"] += 1
        try:
            *_, lowered = await self._compilation.collect(scope, toolchain, jobs.TryLowering(unit))
            faults = {one.code for one in lowered.findings if one.severity != "info"}
            works = lowered.signature is not None and faults <= known
            if works and compiles:
                plan = await self._compilation.plan(scope, toolchain, unit, lowered)
                job = jobs.CompileDevice(plan.device)
                works = bool((await self._compilation.collect(scope, toolchain, job))[-1].code)
        except ToolchainFault:  # the trial has crashed
            return False
        self._cache.put(_KIND, key, _Tried(works))
        return works


def _failure(outcome: Outcome, unit: Unit, error: Diagnostic) -> Failure:
    assert outcome.lowered is not None
    path = outcome.source.path
    needed = max((launch.shared_bytes for launch in outcome.lowered.launches), default=0)
    return Failure(
        code=error.code,
        lines={place.line for place in error.places if place.file == path},
        kernel_lines={site.line for site in outcome.elaborated.sites if site.file == path},
        room=targets.usual_card(unit.target).shared_per_block / max(needed, 1),
    )


def _tensors(unit: Unit) -> list[str]:
    """Returns the lines of the TIR that say what the kernel is called with."""
    lines = unit.script.split("\n")
    return [line for line in lines if line.startswith("def ") or "T.match_buffer(" in line]


def _verb(outcome: Outcome, error: Diagnostic) -> str:
    if error.code.endswith("-limit"):
        return "fits"
    return "compiles" if outcome.reached == Stage.LINK else "lowers"
