"""`tld bench`."""

import contextlib
import math
import sys
from typing import Any

import click

from tld import _rendering
from tld._cli import options, output
from tld._cli.progress import Spinner
from tld._client import connection, driver
from tld._client.bench import inputs, measuring
from tld._client.bench.measuring import Measurement
from tld._client.bench.reference import Reference
from tld._errors import ToolchainFault, UsageError
from tld._protocol import targets
from tld._protocol.benching import Contender, Gather, Gathered
from tld._protocol.model import Device, Diagnostic
from tld._protocol.requests import Selection


@click.command()
@options.address_argument
@options.specialization_options
@click.option("--ref", metavar="ADDRESS", help="A PyTorch function to compare with.")
@click.option(
    "--input",
    "stated",
    multiple=True,
    metavar="NAME=NUMBER",
    help=f"A scalar parameter (else {inputs.DEFAULT_SCALAR}) or a dynamic extent "
    f"(else {inputs.DEFAULT_EXTENT}). Repeatable.",
)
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
    tolerance: float | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Time a kernel on the GPU, on inputs made from its signature.

    \b
    Example:
      tld bench kernels/gemm.py:matmul --arg M=4096 --ref torch:matmul
    """
    given = dict(map(_number, stated))
    contenders, diagnostics = _gather(options.selection([address], **chosen))
    _check_names(given, contenders)
    if not as_json:
        output.print_diagnostics(diagnostics, err=True)
    measurements = []
    # What the reference prints must not spoil the report.
    with contextlib.redirect_stdout(sys.stderr):
        reference = Reference(ref) if ref and contenders else None
    for contender in contenders:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                measurements.append(measuring.measure(contender, given, reference, tolerance))
        except measuring.LaunchFailure as failure:
            diagnostics.append(_launch_diagnostic(contender, str(failure)))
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
    output.exit_on_errors(diagnostics)
    sys.exit(int(any(measurement.mismatches for measurement in measurements)))


def _gather(selection: Selection) -> tuple[list[Contender], list[Diagnostic]]:
    contenders: list[Contender] = []

    def collect(reply: object) -> None:
        if isinstance(reply, Contender):
            _require_fit(reply, gpu)
            contenders[:] = [
                *(
                    contender
                    for contender in contenders
                    if contender.report[:7] != reply.report[:7]
                ),
                reply,
            ]

    with Spinner("Compiling"):
        gpu = driver.current_gpu()
        request = Gather(selection._replace(context=selection.context._replace(device=gpu)))
        gathered = connection.ask(request, Gathered, collect, private_fallback=True)
    return contenders, gathered.diagnostics


def _require_fit(contender: Contender, gpu: Device | None) -> None:
    name, target = contender.report.name, contender.report.target or targets.CPU
    if target == targets.CPU:
        return
    if gpu is None:
        raise ToolchainFault(
            f"`{name}` is built for {target}, but there is no GPU here to time it on "
            "(--target c times it on the CPU)"
        )
    card = targets.usual_card(target)
    if card.major != gpu.major or card.minor > gpu.minor:
        raise UsageError(f"`{name}` is built for {target}, which the {gpu.name} cannot run")


def _number(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            if math.isfinite(number := kind(value)):
                return name.strip(), number
    raise UsageError(f"expected --input NAME=NUMBER, not `{text}`")


def _check_names(given: dict[str, float], contenders: list[Contender]) -> None:
    libraries = filter(None, (contender.fetched.library for contender in contenders))
    known = {
        name for library in libraries for name in inputs.run_time_values(library.signature, {})
    }
    if contenders and (unknown := sorted(given.keys() - known)):
        raise UsageError(
            f"the kernel has no scalar or dynamic extent `{unknown[0]}`; "
            f"it has {', '.join(sorted(known)) or 'none'}"
        )


def _launch_diagnostic(contender: Contender, message: str) -> Diagnostic:
    report, line = contender.report, contender.line
    return Diagnostic(
        report.file, line, 1, line, 1, "error", "launch", message, report.name, report.args
    )


def _print(measured: Measurement, reference: Reference | None) -> None:
    report, (median, low, high) = measured.report, measured.milliseconds
    arguments = _rendering.arguments(report.args | {k: str(v) for k, v in measured.values.items()})
    lines = [
        f"{_rendering.short_path(report.file)}:{report.name}({arguments}) on {measured.device}",
        f"  median {_duration(median)} (10% {_duration(low)}, 90% {_duration(high)}), "
        f"{measured.tensor_bytes / median / 1e6:.4g} GB/s",
    ]
    if earlier := measured.earlier:
        change = median / earlier.median_ms - 1
        lines.append(
            f"  {change:+.1%} since the last build, which took {_duration(earlier.median_ms)}"
        )
    if reference and measured.reference_ms:
        verdict = "the results differ" if measured.mismatches else "the results match"
        lines.append(
            f"  {measured.reference_ms / median:.3g} times as fast as `{reference.name}`, "
            f"which takes {_duration(measured.reference_ms)}; {verdict}"
        )
    lines += [f"  mismatch: {mismatch.message}" for mismatch in measured.mismatches]
    click.echo(_rendering.printable("\n".join(lines)))


def _as_json(measured: Measurement, ref: str | None) -> dict[str, Any]:
    median, low, high = measured.milliseconds
    earlier, fields = measured.earlier, ("file", "name", "args", "args_from", "target", "key")
    return {name: getattr(measured.report, name) for name in fields} | {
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


def _duration(milliseconds: float) -> str:
    return f"{milliseconds:.4g} ms" if milliseconds >= 1 else f"{milliseconds * 1e3:.4g} µs"
