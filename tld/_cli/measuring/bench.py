"""Implements `tld bench`."""

import contextlib
import sys
from typing import Any

import click

from tld import _rendering
from tld._cli import options, output, tables
from tld._cli.measuring import candidates
from tld._cli.progress import Spinner
from tld._client.bench import measuring
from tld._client.bench.measuring import Measurement
from tld._client.bench.reference import Reference
from tld._client.profiling import sanitizer
from tld._protocol.benching import BenchCandidate
from tld._protocol.model import Diagnostic


@click.command()
@options.address_argument
@options.specialization_options
@click.option("--ref", metavar="ADDRESS", help="A PyTorch function to compare with.")
@candidates.input_option
@click.option("--sanitize", is_flag=True, help="Run compute-sanitizer on it first.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    metavar="T",
    help="The relative error that --ref allows. By default it follows the dtype.",
)
@options.json_option
def bench(
    address: str,
    ref: str | None,
    stated: tuple[str, ...],
    sanitize: bool,
    tolerance: float | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Time a kernel on the GPU, on inputs made from its signature.

    \b
    Example:
      tld bench kernels/gemm.py:matmul --arg M=4096 --ref torch:matmul
    """
    given = candidates.numbers(stated)
    found, diagnostics = candidates.gather(options.selections([address], **chosen), sanitize)
    candidates.check_names(given, found)
    if sanitize:
        with Spinner("Sanitizing"):
            faults = [sanitizer.check(candidate, given) for candidate in found]
        diagnostics += [fault for listed in faults for fault in listed]
        found = [candidate for candidate, own in zip(found, faults, strict=True) if not own]
    if not as_json:
        output.print_diagnostics(diagnostics, err=True)
    measurements = []
    # What the reference prints must not spoil the report.
    with contextlib.redirect_stdout(sys.stderr):
        reference = Reference(ref) if ref and found else None
    for candidate in found:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                measurements.append(measuring.measure(candidate, given, reference, tolerance))
        except measuring.LaunchFailure as failure:
            diagnostics.append(_launch_diagnostic(candidate, str(failure)))
            if not as_json:
                output.print_diagnostics(diagnostics[-1:], err=True)
            break  # CUDA's errors stick to a process
        if not as_json:
            _print(measurements[-1], reference)
    if as_json:
        listed = [_rendering.as_json(diagnostic) for diagnostic in diagnostics]
        output.print_json(
            {
                "kernels": [_as_json(measurement, ref) for measurement in measurements],
                "diagnostics": listed,
            }
        )
    elif len(measurements) > 1:
        click.echo(f"\n{_ranking(measurements)}")
    output.exit_on_errors(diagnostics)
    sys.exit(int(any(measurement.mismatches for measurement in measurements)))


def _launch_diagnostic(candidate: BenchCandidate, message: str) -> Diagnostic:
    report, line = candidate.report, candidate.line
    return Diagnostic(
        report.file, line, 1, line, 1, "error", "launch", message, report.name, report.args
    )


def _print(measured: Measurement, reference: Reference | None) -> None:
    report, (median, low, high) = measured.report, measured.milliseconds
    shown = report._replace(args=report.args | {k: str(v) for k, v in measured.values.items()})
    lines = [
        f"{output.kernel_name(shown)} on {measured.device}",
        f"  median {output.duration(median)} "
        f"(10% {output.duration(low)}, 90% {output.duration(high)}), "
        f"{measured.tensor_bytes / median / 1e6:.4g} GB/s",
    ]
    if earlier := measured.earlier:
        change = median / earlier.median_ms - 1
        lines.append(
            f"  {change:+.1%} since the last build, which took {output.duration(earlier.median_ms)}"
        )
    if reference and measured.reference_ms:
        verdict = "the results differ" if measured.mismatches else "the results match"
        lines.append(
            f"  {measured.reference_ms / median:.3g} times as fast as `{reference.name}`, "
            f"which takes {output.duration(measured.reference_ms)}; {verdict}"
        )
    lines += [f"  mismatch: {mismatch.message}" for mismatch in measured.mismatches]
    click.echo(_rendering.printable("\n".join(lines)))


def _ranking(measurements: list[Measurement]) -> str:
    """Returns a table of the specializations, the fastest first."""
    labels = _rendering.labels([measured.report for measured in measurements])
    ranked = sorted(zip(measurements, labels, strict=True), key=lambda pair: _median(pair[0]))
    best = min(map(_median, measurements))
    rows = [["rank", "specialization", "median", "beside the best"]]
    for rank, (measured, label) in enumerate(ranked, 1):
        verdict = f"{_median(measured) / best:.2f}×"
        if measured.mismatches:
            verdict += ", wrong"
        rows.append([str(rank), label, output.duration(_median(measured)), verdict])
    return tables.plain(rows)


def _median(measured: Measurement) -> float:
    median, _low, _high = measured.milliseconds
    return median


def _as_json(measured: Measurement, ref: str | None) -> dict[str, Any]:
    median, low, high = measured.milliseconds
    earlier = measured.earlier
    return output.identity_json(measured.report) | {
        "device": measured.device,
        "inputs": measured.values,
        "median_ms": median,
        "quantiles_ms": {"0.1": low, "0.5": median, "0.9": high},
        "gb_per_s": measured.tensor_bytes / median / 1e6,
        "previous": earlier and earlier._asdict() | {"change": median / earlier.median_ms - 1},
        "reference": ref
        and {
            "address": ref,
            "median_ms": measured.reference_ms,
            "mismatches": [mismatch._asdict() for mismatch in measured.mismatches],
        },
    }
