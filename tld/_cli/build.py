"""Implements `tld build`, and sends the builds of other commands."""

import json
import os
import shutil
from collections import Counter
from typing import Any

import click

from tld._cli import options, output
from tld._cli.progress import Spinner
from tld._client import connection
from tld._errors import ToolchainFault, UsageError
from tld._protocol.jobs import Purpose
from tld._protocol.model import Stage
from tld._protocol.remote import Notice
from tld._protocol.requests import Build, BuildRecords, Progress, Report
from tld._rendering import printable

format_option = click.option(
    "--format",
    "form",
    type=click.Choice(output.FORMATS),
    default="full",
    help="How to print diagnostics.",
)


@click.command()
@options.places_argument
@options.specialization_options
@click.option(
    "--output",
    "folder",
    metavar="DIR",
    type=click.Path(file_okay=False),
    help="Copy the libraries here.",
)
@click.option("--executor", metavar="local|ray[://ADDRESS]", help="Where to lower and compile.")
@format_option
@options.json_option
def build(
    places: tuple[str, ...],
    folder: str | None,
    executor: str | None,
    form: str,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Build kernels to loadable libraries.

    A path that ends in .toml is a records file, and builds exactly what it lists.

    \b
    Example:
      tld build tld-kernels.toml
      tld build kernels/gemm.py:matmul --arg M=4096 --arg N=4096 --target sm_90a
    """
    settings = {"executor": json.dumps(executor)} if executor else {}
    purpose: Purpose = "file" if folder else "run"
    selections = options.selections(places, **chosen)
    builds = [Build(one, Stage.LINK, settings, purpose=purpose) for one in selections]
    report = run(builds, "Building", shows_errors=form == "full" and not as_json)
    if folder:
        _copy_libraries(report, folder)
    if as_json:
        output.print_json(output.report_json(report))
    else:
        output.print_diagnostics(report.diagnostics, form)
        for kernel in report.kernels if form == "full" else []:
            click.echo(output.kernel_line(kernel))
        click.echo(output.summary(report), err=form != "full")
    output.exit_on_errors(report.diagnostics)


def run(builds: list[Build], doing: str, shows_errors: bool = False) -> Report:
    """Sends builds, whose places may include records files, and shows their progress."""
    requests = list[object]()
    for build in builds:
        if sources := [place for place in build.selection.places if not place.endswith(".toml")]:
            requests.append(_with_places(build, sources))
        if records := [place for place in build.selection.places if place.endswith(".toml")]:
            requests.append(BuildRecords(_with_places(build, records)))
    warnings: list[str] = []
    with Spinner(doing) as spinner:

        def show(reply: object) -> None:
            if isinstance(reply, Progress):
                count = f" {reply.done} of {reply.total}" if reply.total else ""
                spinner.update(f"{doing}{count}: {printable(reply.job)}")
                for error in reply.errors if shows_errors else []:
                    spinner.print_unless_done_soon(output.concise(error))
            elif isinstance(reply, Notice):
                warnings.append(reply.message)

        reports = [
            connection.ask(request, Report, show, private_fallback=True) for request in requests
        ]
    for message in dict.fromkeys(warnings):
        output.print_warning(message)
    return Report(
        [kernel for report in reports for kernel in report.kernels],
        list({repr(one): one for report in reports for one in report.diagnostics}.values()),
        [text for report in reports for text in report.texts],
    )


def _with_places(build: Build, places: list[str]) -> Build:
    return build._replace(selection=build.selection._replace(places=places))


def _copy_libraries(report: Report, folder: str) -> None:
    built = [kernel for kernel in report.kernels if kernel.status in ("built", "cached")]
    names = Counter(kernel.name for kernel in built)
    for kernel in built:
        if kernel.library is None:
            raise ToolchainFault(f"the store could not keep `{kernel.name}`; is its disk full?")
        suffix = f"-{str(kernel.key)[:12]}" if names[kernel.name] > 1 else ""
        path = os.path.join(folder, f"{kernel.name}{suffix}.so")
        try:
            os.makedirs(folder, exist_ok=True)
            # Replaced and not overwritten, since a running program may have the old one mapped.
            os.replace(shutil.copyfile(kernel.library, f"{path}.tmp"), path)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
