"""Runs the `DryRun` job, and assembles its report.

A quick run leaves out the middle trips of long loops. That is a guess, so a fault that it finds
after doing so counts only once a run of every trip has found it too.
"""

import math
import traceback
from collections.abc import Iterator

import numpy

from tld._protocol.dry_runs import DryRun, DryRunReport, Gap, Traffic
from tld._protocol.jobs import Log
from tld._protocol.model import Finding
from tld._rendering import counted
from tld_compiler.checking.dry_run import inputs, loaded_indices, models, outputs, performance  # noqa: F401
from tld_compiler.checking.dry_run.calls import HostCall
from tld_compiler.checking.dry_run.footprints import CannotFollow
from tld_compiler.checking.dry_run.launches import LaunchRun
from tld_compiler.checking.dry_run.machine.observations import Observations
from tld_compiler.checking.dry_run.program import Function
from tld_compiler.checking.limits import MAX_THREADS
from tld_compiler.frontends.interface import Send

QUICK_STEPS, THOROUGH_STEPS = 100_000, 300_000  # statements, for each launch
_PADDED_STEPS = 20_000  # for the further run of one block, with indices of -1
_FAULTS_OF_TAILS = ("unwritten-output", "data-race", "deadlock", "out-of-bounds", "uninitialized")


def run(job: DryRun, send: Send) -> None:
    """Sends a report, or only a log if the dry run fails, so that the failure is not stored."""
    try:
        send(report_on(job))
    except Exception:  # IR that it does not expect is no fault of the kernel
        send(Log(f"a dry run failed:\n{traceback.format_exc()}"))


@numpy.errstate(all="ignore")
def report_on(job: DryRun) -> DryRunReport:
    """Runs every launch of a function, and returns the findings and the coverage."""
    call = HostCall(Function(job.listing), job.sizes, job.integers)
    report = _report_on_call(call)
    odd = call.with_odd_size(job.sizes) if job.tries_odd_size and report.covered else None
    if odd is None:
        return report
    changed = _sizes(odd, [name for name in job.sizes if odd.sizes[name] != job.sizes[name]])
    known = {(finding.code, finding.site) for finding in report.findings}
    notes = [
        f"this takes {changed}, where the call has one more",
        "help: if no call has such a size, say so, as in `T.assume(n % 128 == 0)`",
    ]
    more = [
        finding._replace(notes=[*finding.notes, *notes])
        for finding in _report_on_call(odd).findings
        if finding.code in _FAULTS_OF_TAILS and (finding.code, finding.site) not in known
    ]
    covered = f"{report.covered}; again with {changed}"
    return report._replace(findings=report.findings + more, covered=covered)


def _report_on_call(call: HostCall) -> DryRunReport:
    function = call.function
    runs = [LaunchRun(call, kernel) for kernel in function.kernels]
    if not runs or any(not 0 < run.threads <= MAX_THREADS for run in runs):
        return DryRunReport(gaps=[Gap("all of it, since no block can be launched", gave_up=True)])
    findings, gaps, traffic = list(call.refused_maps()), dict[str, Gap](), list[Traffic]()
    observed = [_observe(run) for run in runs]
    for observations in observed:
        findings += observations.faults.values()
        traffic += observations.traffic.values()
        gaps |= observations.gaps
    has_skipped = any(observations.has_skipped for observations in observed)
    for output in function.outputs:
        try:
            findings += outputs.findings(output, runs, has_skipped)
        except CannotFollow:
            what = f"whether all of `{output.name}` is written"
            gaps[what] = Gap(what, output.site)
    findings = [_with_call(finding, call) for finding in findings]
    for finding in _findings_on_inputs(runs):
        if not any((finding.code, finding.site) == (one.code, one.site) for one in findings):
            findings.append(finding)
    traffic = performance.worst_of(traffic)
    sizes = {
        one.name: call.size_of(one) * one.data_type.bits // 8 for one in function.tensors.values()
    }
    covered = _covered(call, runs, has_skipped)
    return DryRunReport(
        [*findings, *performance.findings(traffic, sizes)], traffic, covered, list(gaps.values())
    )


def _findings_on_inputs(runs: list[LaunchRun]) -> Iterator[Finding]:
    yield from inputs.forgotten_offsets(runs)
    for run in runs:
        yield from inputs.unset_by_padding(run, _PADDED_STEPS)
        yield from loaded_indices.findings(run.call, run.kernel)


def _observe(run: LaunchRun) -> Observations:
    """Makes a quick run, then a run of every trip if a fault needs to be confirmed."""
    observations = run.run(QUICK_STEPS, may_skip=True)
    if not observations.unconfirmed:
        return observations
    tensors = run.tensors
    thorough = run.run(THOROUGH_STEPS, may_skip=False, suspects=observations.unconfirmed)
    sure = {
        key: fault
        for key, fault in observations.faults.items()
        if key not in observations.unconfirmed
    }
    observations.faults = sure | thorough.faults
    observations.gaps |= thorough.gaps
    run.tensors = tensors  # the thorough run may have stopped early
    return observations


def _with_call(finding: Finding, call: HostCall) -> Finding:
    """Adds the sampled sizes or the given tensors to a finding's notes, ahead of its help."""
    if finding.code == "unwritten-output" or not (call.sampled or call.contents):
        return finding
    used = _sizes(call, call.sampled) or f"the call's values of {_given_tensors(call)}"
    advice = [note for note in finding.notes if note.startswith("help:")]
    evidence = [note for note in finding.notes if note not in advice]
    return finding._replace(notes=[*evidence, f"with {used}", *advice])


def _sizes(call: HostCall, names: list[str]) -> str:
    return ", ".join(f"{name}={call.sizes[name]}" for name in names)


def _covered(call: HostCall, runs: list[LaunchRun], has_skipped: bool) -> str:
    """Describes the blocks, trips and sizes that were run."""
    sampled = sum(len(run.sample()) for run in runs)
    total = sum(math.prod(run.grid) for run in runs)
    parts = [f"{sampled} of {counted(total, 'block')}"]
    parts.append("the first and last trips of long loops" if has_skipped else "every trip")
    if names := call.function.symbols:
        parts.append(f"{'sampled' if call.sampled else 'the'} sizes {_sizes(call, names)}")
    if call.contents:
        parts.append(f"the call's {_given_tensors(call)}")
    return ", ".join([*parts, "made-up data"])


def _given_tensors(call: HostCall) -> str:
    return " and ".join(f"`{call.function.tensors[name].name}`" for name in call.contents)
