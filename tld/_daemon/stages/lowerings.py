"""This module runs the lowering stage, and verifies a fast lowering against stock's.

The prover only gives answers that are true. But stock's Z3 may run out of its budget where the
prover finds a proof, or the other way round, and the code may then differ. Such a lowering is
marked as unverified, and stays on this machine until one with plain Z3 confirms or replaces it.
"""

import re
from collections import Counter
from dataclasses import replace
from typing import Any, TypeVar

from tld._daemon.base.scheduler import Flight, SingleFlight, Ticket, Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.diagnostics import crashes
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied
from tld._daemon.stages.collect import results_of
from tld._protocol import fingerprints, jobs
from tld._protocol.dry_runs import Listing
from tld._protocol.jobs import Facts, Lowered, Unit
from tld._store.build_records import LOWERING

_KINDS = {Lowered: LOWERING, Facts: "facts", Listing: "listing"}
_WORKSPACE = re.compile(r"\bworkspace_\d+\b")

Record = TypeVar("Record")


class NotBuilt(Exception):
    """The result is not in the store, and the scope may not compile."""


def lower_key(toolchain: Toolchain, unit: Unit) -> str:
    """Returns the key under which a unit's lowering is stored."""
    return fingerprints.key_of(
        toolchain.info.compiler_identity, unit.digest, unit.target, unit.out_idx, unit.pass_configs
    )


def agree(fast: Lowered, stock: Lowered) -> bool:
    """Compares two lowerings, but for the numbers of workspaces, which stock gives at random."""
    first, second = (_WORKSPACE.sub("workspace", one.device_source) for one in (fast, stock))
    has_same_host = fast.host_source == stock.host_source and fast.signature == stock.signature
    return first == second and has_same_host


class Lowerings:
    """Gives a unit's lowering, from the cache or from a new job."""

    def __init__(self, cache: Cache, executor: Executor, counters: Counter[str]) -> None:
        self._cache = cache
        self._executor = executor
        self._counters = counters
        self._flights = SingleFlight()
        self._verifications = SingleFlight()

    async def lower(
        self,
        scope: Scope,
        toolchain: Toolchain,
        unit: Unit,
        earlier: jobs.DeviceInput | None = None,
    ) -> tuple[Lowered, bool]:
        """Returns a unit's lowering, and whether it was in the cache.

        `earlier` is what the kernel last compiled, on whose headers the device compiler can start.
        """
        key = lower_key(toolchain, unit)
        # A check makes no library, whose verification would get the lowering to the team.
        is_exported = scope.purpose == "file" or (
            scope.purpose == "check" and self._cache.shares(scope)
        )
        needs_stock = scope.may_compile and (is_exported or not scope.settings.z3_memo)
        if needs_stock:
            scope = _with_plain_z3(scope)

        async def work(flight: Flight[Lowered]) -> Lowered:
            def receive(result: object) -> None:
                if isinstance(result, Lowered):
                    if flight.result.done():
                        return
                    self._counters["lowerings"] += 1
                    flight.resolve(result)
                    flight.ticket.release()
                if flight.result.result().is_unverified:
                    self._cache.put(_KINDS[type(result)], key, result)
                else:
                    self._cache.publish(scope, _KINDS[type(result)], key, result)

            if stored := self._cache.get(LOWERING, key, Lowered):
                return stored
            if earlier:
                self._executor.anticipate(scope, toolchain, earlier)
            try:
                await self._executor.run(scope, toolchain, jobs.Lower(unit), flight.ticket, receive)
            except JobDied as death:
                if not flight.result.done():
                    return await self._locate_crash(scope, toolchain, unit, flight.ticket, death)
            return flight.result.result()

        lowered = await self._cache.find(scope, LOWERING, key, Lowered)
        was_ready = lowered is not None
        if lowered is None:
            if not scope.may_compile:
                raise NotBuilt
            lowered = await self._flights.join(key, scope.urgency, work)
        if lowered.is_unverified and needs_stock:
            return await self.verified(scope, toolchain, unit, scope.urgency), False
        return lowered, was_ready

    async def verified(
        self, scope: Scope, toolchain: Toolchain, unit: Unit, urgency: Urgency
    ) -> Lowered:
        """Returns a lowering that is stock's, and stores it. Raises ToolchainFault."""
        key = lower_key(toolchain, unit)

        async def work(flight: Flight[Lowered]) -> Lowered:
            await self._flights.finished(key)
            stored = self._cache.get(LOWERING, key, Lowered)
            if stored and not stored.is_unverified:
                return stored
            results = await self._run(_with_plain_z3(scope), toolchain, unit, flight.ticket)
            self._counters["verifications"] += 1
            if stored and agree(stored, results[Lowered]):
                # What was made of the fast lowering is keyed by its sources, so those stay.
                kept = {kind: self._cache.get(_KINDS[kind], key, kind) for kind in (Facts, Listing)}
                results |= {kind: record for kind, record in kept.items() if record}
                results[Lowered] = stored._replace(is_unverified=False)
            for kind, record in results.items():
                self._cache.publish(scope, _KINDS[kind], key, record)
            lowered: Lowered = results[Lowered]
            return lowered

        return await self._verifications.join(key, urgency, work)

    def raise_urgency(self, toolchain: Toolchain, unit: Unit, urgency: Urgency) -> None:
        """Makes a verification that is under way more urgent."""
        self._verifications.raise_urgency(lower_key(toolchain, unit), urgency)

    async def facts(self, scope: Scope, toolchain: Toolchain, unit: Unit) -> Facts | None:
        """Returns a lowered unit's facts for hover, which come a little after its lowering."""
        return await self._side_result(scope, lower_key(toolchain, unit), Facts)

    async def listing(self, scope: Scope, toolchain: Toolchain, unit: Unit) -> Listing:
        """Returns a unit's listing for the dry run, and lowers again if it was evicted."""
        if stored := await self._side_result(scope, lower_key(toolchain, unit), Listing):
            return stored
        results = await self._run(scope, toolchain, unit, Ticket(scope.urgency))
        listing: Listing = results.get(Listing, Listing())
        return listing

    async def _side_result(self, scope: Scope, key: str, kind: type[Record]) -> Record | None:
        """Waits for a lowering's job to end, and returns another record that it has stored."""
        await self._flights.finished(key)
        lowered = self._cache.get(LOWERING, key, Lowered)
        if lowered and lowered.is_unverified:
            return self._cache.get(_KINDS[kind], key, kind)
        return await self._cache.find(scope, _KINDS[kind], key, kind)

    async def _run(
        self, scope: Scope, toolchain: Toolchain, unit: Unit, ticket: Ticket
    ) -> dict[type, Any]:
        """Lowers a unit, and returns the results by their types without storing them."""
        job = jobs.Lower(unit)
        results = await results_of(
            self._executor, scope, toolchain, job, ticket, "lowering", may_be_partial=True
        )
        return {type(result): result for result in results}

    async def _locate_crash(
        self, scope: Scope, toolchain: Toolchain, unit: Unit, ticket: Ticket, death: JobDied
    ) -> Lowered:
        """Looks for the statement that crashed a lowering, and returns the failed lowering.

        The result is not stored, since the crash may have been the machine's doing.
        """
        finding = crashes.finding_for(death, "lowering", scope, toolchain)
        results: list[Any] = [Lowered([finding])]
        try:
            job = jobs.LocateCrash(unit, finding)
            await self._executor.run(scope, toolchain, job, ticket, results.append)
        except JobDied:
            results.append(Lowered([finding]))
        self._counters["lowerings"] += 1
        located: Lowered = results[-1]
        return located


def _with_plain_z3(scope: Scope) -> Scope:
    return replace(scope, settings=replace(scope.settings, z3_memo=False))
