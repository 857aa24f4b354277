"""Fetches the libraries that `tld bench` and `tld profile` run, and reads their `--input`."""

import contextlib
import math
from collections.abc import Sequence

import click

from tld._cli import output
from tld._cli.progress import Spinner
from tld._client import connection, driver
from tld._client.bench import inputs
from tld._errors import ToolchainFault, UsageError
from tld._protocol import targets
from tld._protocol.benching import BenchCandidate, BuildCandidates, CandidatesBuilt
from tld._protocol.model import Device, Diagnostic
from tld._protocol.requests import Selection

input_option = click.option(
    "--input",
    "stated",
    multiple=True,
    metavar="NAME=NUMBER",
    help=f"A scalar parameter (else {inputs.DEFAULT_SCALAR}) or a dynamic extent "
    f"(else {inputs.DEFAULT_EXTENT}). Repeatable.",
)


def gather(
    selections: list[Selection], with_sass: bool = False
) -> tuple[list[BenchCandidate], list[Diagnostic]]:
    """Builds every specialization. Returns those that can run, and the diagnostics."""
    found: dict[str, BenchCandidate] = {}  # by identity, since a retry sends each again
    diagnostics: list[Diagnostic] = []

    def collect(reply: object) -> None:
        if isinstance(reply, BenchCandidate):
            _check_runnable(reply, gpu)
            found[repr(output.identity_json(reply.report))] = reply

    with Spinner("Compiling"):
        gpu = driver.current_gpu()
        for selection in selections:
            selection = selection._replace(context=selection.context._replace(device=gpu))
            request = BuildCandidates(selection, with_sass)
            reply = connection.ask(request, CandidatesBuilt, collect, private_fallback=True)
            diagnostics += [one for one in reply.diagnostics if one not in diagnostics]
    return list(found.values()), diagnostics


def numbers(stated: Sequence[str]) -> dict[str, float]:
    """Returns the values of the `--input` options, by name."""
    return dict(map(_number, stated))


def _check_runnable(candidate: BenchCandidate, gpu: Device | None) -> None:
    """Raises an error unless this machine's GPU can run the candidate."""
    name, target = candidate.report.name, candidate.report.target or targets.CPU
    if target == targets.CPU:
        return
    if gpu is None:
        raise ToolchainFault(
            f"`{name}` is built for {target}, but there is no GPU here to run it on "
            "(`tld bench --target c` times it on the CPU)"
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


def check_names(given: dict[str, float], candidates: list[BenchCandidate]) -> None:
    """Raises UsageError for an `--input` that names no scalar or dynamic extent."""
    libraries = filter(None, (candidate.fetched.library for candidate in candidates))
    known = {
        name for library in libraries for name in inputs.run_time_values(library.signature, {})
    }
    if candidates and (unknown := sorted(given.keys() - known)):
        raise UsageError(
            f"the kernel has no scalar or dynamic extent `{unknown[0]}`; "
            f"it has {', '.join(sorted(known)) or 'none'}"
        )
