"""This module runs the dry run, a stage beside linking that no library waits for."""

from collections import Counter
from typing import Any

from tld._daemon.base.scheduler import Flight, SingleFlight
from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.execution.executor import Executor
from tld._daemon.execution.toolchain_server import JobDied
from tld._daemon.stages.compilation import Compilation
from tld._daemon.stages.lowerings import lower_key
from tld._daemon.stages.outcome import Outcome
from tld._protocol import fingerprints, targets
from tld._protocol.dry_runs import DryRun, DryRunReport, Gap
from tld._protocol.model import Finding

_KIND = "dryrun"


class DryRuns:
    """Gives a kernel's dry run, from the cache or from a new job."""

    def __init__(
        self, cache: Cache, executor: Executor, compilation: Compilation, counters: Counter[str]
    ) -> None:
        self._cache = cache
        self._executor = executor
        self._compilation = compilation
        self._counters = counters
        self._flights = SingleFlight()

    async def report(self, scope: Scope, outcome: Outcome) -> DryRunReport | None:
        """Returns the report, or None for a kernel that has not lowered or is for the CPU."""
        unit, toolchain = outcome.elaborated.unit, outcome.toolchain
        if not (unit and outcome.lowered and outcome.lowered.signature):
            return None
        if unit.target == targets.CPU or not scope.may_compile:
            return None
        if outcome.elaborated.lowered:
            what = "all of it, since its file changes how kernels are lowered"
            return DryRunReport(gaps=[Gap(what, gave_up=True)])
        marks, launches = outcome.specialization.marks, outcome.lowered.launches
        key = fingerprints.key_of(
            lower_key(toolchain, unit), outcome.lowered.device_source, marks.sizes, marks.integers
        )

        async def work(flight: Flight[DryRunReport]) -> DryRunReport:
            reports: list[Any] = []
            listing = await self._compilation.lowerings.listing(scope, toolchain, unit)
            job = DryRun(listing, marks.sizes, marks.integers)
            if not (job.listing.graph or launches):  # all of the function runs on the host
                return DryRunReport()
            try:
                await self._executor.run(scope, toolchain, job, flight.ticket, reports.append)
            except JobDied:
                return _unfinished("was killed, or ran out of time or memory")
            self._counters["dry_runs"] += 1
            if not (reports and job.listing.graph):  # the worker that makes the graph may have died
                return _unfinished("failed; `tld logs` has the cause")
            self._cache.publish(scope, _KIND, key, reports[-1])
            report: DryRunReport = reports[-1]
            return report

        stored = await self._cache.find(scope, _KIND, key, DryRunReport)
        return stored or await self._flights.join(key, scope.urgency, work)


def _unfinished(how: str) -> DryRunReport:
    """Returns a report with a warning, so that the kernel does not pass for one with no faults."""
    message = f"the kernel is not checked for races and deadlocks, since its dry run {how}"
    finding = Finding("dry-run-failed", message, "warning")
    return DryRunReport([finding], gaps=[Gap(f"all of it, since the dry run {how}", gave_up=True)])
