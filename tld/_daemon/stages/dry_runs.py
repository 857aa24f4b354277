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
from tld._protocol.model import Finding, Marks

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
        """Returns the report, or None for a kernel that has not lowered or is for the CPU.

        If all calls are wanted, it has the findings of the smallest and the largest launch too.
        """
        marks = outcome.specialization.marks
        report = await self._report(scope, outcome, marks)
        if report is None or not scope.takes_all_calls:
            return report
        launches = sorted(outcome.launch_marks, key=lambda one: (one.volume, repr(one)))
        done = [(marks.sizes, marks.integers)]
        for other in launches[:1] + launches[-1:]:
            if (other.sizes, other.integers) not in done:
                done.append((other.sizes, other.integers))
                report = _combined(report, await self._report(scope, outcome, other) or report)
        return report

    async def _report(self, scope: Scope, outcome: Outcome, marks: Marks) -> DryRunReport | None:
        unit, toolchain = outcome.elaborated.unit, outcome.toolchain
        if not (unit and outcome.lowered and outcome.lowered.signature):
            return None
        if unit.target == targets.CPU or not scope.may_compile:
            return None
        if outcome.elaborated.lowered:
            what = "all of it, since its file changes how kernels are lowered"
            return DryRunReport(gaps=[Gap(what, gave_up=True)])
        launches = outcome.lowered.launches
        call = (marks.sizes, marks.integers, bool(marks.sizes) and scope.takes_all_calls)
        key = fingerprints.key_of(lower_key(toolchain, unit), outcome.lowered.device_source, call)

        async def work(flight: Flight[DryRunReport]) -> DryRunReport:
            reports: list[Any] = []
            listing = await self._compilation.lowerings.listing(scope, toolchain, unit)
            job = DryRun(listing, *call)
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


def _combined(report: DryRunReport, other: DryRunReport) -> DryRunReport:
    """Adds to a report what a dry run of another launch has found, or has not covered."""
    known = {(finding.code, finding.site) for finding in report.findings}
    more = [finding for finding in other.findings if (finding.code, finding.site) not in known]
    return report._replace(
        findings=report.findings + more,
        covered="; ".join(filter(None, [report.covered, other.covered])),
        gaps=list(dict.fromkeys(report.gaps + other.gaps)),
    )


def _unfinished(how: str) -> DryRunReport:
    """Returns a report with a warning, so that the kernel does not pass for one with no faults."""
    message = f"the kernel is not checked for races and deadlocks, since its dry run {how}"
    finding = Finding("dry-run-failed", message, "warning")
    return DryRunReport([finding], gaps=[Gap(f"all of it, since the dry run {how}", gave_up=True)])
