"""The libraries that `tld bench` and `tld profile` run, and the numbers that they are run with."""

import contextlib
import math
from collections.abc import Sequence

import click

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
    found: dict[str, BenchCandidate] = {}  # a request that is repeated sends each again
    diagnostics: list[Diagnostic] = []

    def collect(reply: object) -> None:
        if isinstance(reply, BenchCandidate):
            _require_fit(reply, gpu)
            found[repr(reply.report._replace(status="built", seconds=0)[:7])] = reply

    with Spinner("Compiling"):
        gpu = driver.current_gpu()
        for selection in selections:
            selection = selection._replace(context=selection.context._replace(device=gpu))
            request = BuildCandidates(selection, with_sass)
            reply = connection.ask(request, CandidatesBuilt, collect, private_fallback=True)
            diagnostics += [one for one in reply.diagnostics if one not in diagnostics]
    return list(found.values()), diagnostics


def numbers(stated: Sequence[str]) -> dict[str, float]:
    return dict(map(_number, stated))


def _require_fit(contender: BenchCandidate, gpu: Device | None) -> None:
    name, target = contender.report.name, contender.report.target or targets.CPU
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


def check_names(given: dict[str, float], contenders: list[BenchCandidate]) -> None:
    libraries = filter(None, (contender.fetched.library for contender in contenders))
    known = {
        name for library in libraries for name in inputs.run_time_values(library.signature, {})
    }
    if contenders and (unknown := sorted(given.keys() - known)):
        raise UsageError(
            f"the kernel has no scalar or dynamic extent `{unknown[0]}`; "
            f"it has {', '.join(sorted(known)) or 'none'}"
        )
