"""Implements `tld profile`."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from tld import _rendering
from tld._cli import options, output
from tld._cli.measuring import candidates
from tld._client import connection
from tld._client.profiling import launching, nsight
from tld._errors import ToolchainFault, UsageError
from tld._protocol.benching import BenchCandidate, Cost, KeepProfile, Profile, costs_by_line
from tld._protocol.requests import Done
from tld._source.text import lines_of

_BUSY = 60  # percent of a peak, from which that unit counts as the limit
_HOT_SHARE = 0.1


@click.command()
@options.address_argument
@options.specialization_options
@candidates.input_option
@click.option("--run", "script", metavar="SCRIPT", help="Profile this script's own launch.")
@click.option(
    "--output", "kept", type=click.Path(dir_okay=False), help="Keep the .ncu-rep at this path."
)
@options.json_option
def profile(
    address: str,
    stated: tuple[str, ...],
    script: str | None,
    kept: str | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Show where a kernel's time goes on the GPU, line by line.

    It runs Nsight Compute on the library that tld serves, and leaves the GPU's clocks alone.

    \b
    Examples:
      tld profile kernels/gemm.py:matmul --arg M=4096
      tld profile kernels/gemm.py:matmul --run "train.py --steps 1"
    """
    given, selections = candidates.numbers(stated), [options.selection([address], **chosen)]
    if script and given:
        raise UsageError("--input has no effect with --run, where the script gives the inputs")
    if kept and not os.path.isdir(os.path.dirname(kept) or "."):
        raise UsageError(f"cannot write {kept}: its folder does not exist")
    running = _script_command(script) if script else None
    found, diagnostics = candidates.gather(selections, with_sass=True)
    candidates.check_names(given, found)
    output.print_diagnostics([] if as_json else diagnostics, err=True)
    profiles = []
    if found:
        with tempfile.TemporaryDirectory(prefix="tld-") as folder:
            report = f"{folder}/profile.ncu-rep"
            names = [launch.name for candidate in found for launch in candidate.report.launches]
            nsight.record(names, running or launching.command(found[0], given, folder), report)
            recorded = nsight.read(*nsight.pages(report))
            if kept:
                shutil.copyfile(report, kept)
        if running:  # its calls are recorded by now
            found, _ = candidates.gather(selections, with_sass=True)
        elif len(found) > 1:
            click.echo(f"note: this is the first of {len(found)} specializations", err=True)
        profiles = _match(found if running else found[:1], recorded)
    if as_json:
        kernels = [as_json_of(*pair) for pair in profiles]
        output.print_json(
            {"kernels": kernels, "diagnostics": list(map(_rendering.as_json, diagnostics))}
        )
    else:
        click.echo("\n\n".join(as_text(*pair) for pair in profiles), nl=bool(profiles))
    output.exit_on_errors(diagnostics)


def _script_command(script: str) -> list[str]:
    words = options.script_words(script, may_be_module=True)
    return [sys.executable, "-P", "-m", "tld", "run", *words]


def _match(
    found: list[BenchCandidate], recorded: list[nsight.Recorded]
) -> list[tuple[BenchCandidate, Profile]]:
    """Returns the profile of each candidate that ran, and has the daemon keep it for editors."""
    profiles, codes = [], [candidate.sass for candidate in found if candidate.sass]
    for candidate in found:
        if (sass := candidate.sass) is None:
            continue
        if measured := nsight.profile_of(sass, nsight.launches_of(sass, codes, recorded)):
            profiles.append((candidate, measured))
            keep = KeepProfile(candidate.fetched.key, candidate.report.file, measured)
            connection.ask(keep, Done, private_fallback=True)
    if not profiles:
        raise ToolchainFault(f"no launch in the report ran the code of `{found[0].report.name}`")
    return profiles


def bound_of(measured: Profile) -> str:
    """Returns the unit of the GPU that limits a kernel, or "latency" if none is busy."""
    shares = {
        "memory bandwidth": measured.bandwidth,
        "the tensor cores": measured.tensor,
        "the caches and shared memory": measured.caches,
        "arithmetic": measured.compute,
    }
    # The last two are the largest of many parts, the first two among them.
    busiest = next(unit for unit, share in shares.items() if share >= 0.9 * max(shares.values()))
    return busiest if shares[busiest] >= _BUSY else "latency"


def as_text(candidate: BenchCandidate, measured: Profile) -> str:
    """Returns a profile's summary, and the kernel's source with each line's share of the time."""
    report, costs = candidate.report, costs_by_line(measured, candidate.sites)
    rows = [
        f"{output.kernel_name(report)} on {measured.device}",
        f"  {output.duration(measured.microseconds / 1e3)}, {measured.occupancy:.0f}% occupancy, "
        f"{measured.bandwidth:.0f}% of peak bandwidth, {measured.tensor:.0f}% of tensor throughput",
        f"  bound by {bound_of(measured)}",
    ]
    rows, samples = list(map(_rendering.printable, rows)), max(measured.samples, 1)
    for file in dict.fromkeys(place.file for place in costs):
        own = {place.line: cost for place, cost in costs.items() if place.file == file}
        text = lines_of(Path(file).read_bytes())
        rows.append("" if file == report.file else f"\n{_rendering.printable(file)}")
        numbers = range(min(own) - 1 or 1, max(own) + 1)
        indent = min(
            len(text[n - 1]) - len(text[n - 1].lstrip()) for n in numbers if text[n - 1].strip()
        )
        for number in numbers:
            rows += _source_rows(number, text[number - 1][indent:], own.get(number), samples)
    if elsewhere := samples - sum(cost.samples for cost in costs.values()) if costs else 0:
        rows.append(f"{elsewhere / samples:6.1%}        on no line")
    return "\n".join(rows)


def _source_rows(number: int, text: str, cost: Cost | None, samples: int) -> list[str]:
    share = cost.samples / samples if cost else 0
    row = f"{f'{share:.1%}' if share else '':>6} {number:4} | {_rendering.printable(text)}"
    rows = [click.style(row, bold=share >= _HOT_SHARE)]
    if cost and (share >= 0.01 or len(cost.bottlenecks()) > 1) and cost.bottlenecks():
        indent = " " * (len(text) - len(text.lstrip()))
        rows.append(click.style(f"{'':11} | {indent}^ {'; '.join(cost.bottlenecks())}", fg="cyan"))
    return rows


def as_json_of(candidate: BenchCandidate, measured: Profile) -> dict[str, Any]:
    lines = [
        {
            "file": place.file,
            "line": place.line,
            "share": cost.samples / max(measured.samples, 1),
            "stall": cost.main_stall or None,
            **{name: getattr(cost, name) for name in Cost._fields if name != "stalls"},
        }
        for place, cost in sorted(costs_by_line(measured, candidate.sites).items())
    ]
    return output.identity_json(candidate.report) | {
        "device": measured.device,
        "microseconds": measured.microseconds,
        "occupancy_percent": measured.occupancy,
        "bandwidth_percent": measured.bandwidth,
        "tensor_percent": measured.tensor,
        "bound": bound_of(measured),
        "samples": measured.samples,
        "lines": lines,
    }
