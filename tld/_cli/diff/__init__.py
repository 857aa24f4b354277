"""Implements `tld diff`, which builds two versions of a project and compares their kernels."""

import os
import shutil
import sys
from typing import Any

import click

from tld._cli import options, output
from tld._cli.diff import changes, reporting, sides
from tld._errors import UsageError

_STAGES = ("tir", "lowered", "cuda", "host", "ptx", "sass")


@click.command()
@options.places_argument
@options.specialization_options
@click.option(
    "--rev", metavar="REVISION", help="The git revision to compare with.  [default: HEAD]"
)
@click.option("--python", metavar="PATH", help="Compare with this interpreter's TileLang instead.")
@click.option("--stage", type=click.Choice(_STAGES), help="Print the diff of this stage.")
@click.option("--bench", is_flag=True, help="Time each changed kernel, before and after.")
@click.option("--format", "form", type=click.Choice(["text", "markdown"]), default="text")
@options.json_option
def diff(
    places: tuple[str, ...],
    rev: str | None,
    python: str | None,
    stage: str | None,
    bench: bool,
    form: str,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Show what an edit, or another TileLang, does to each kernel.

    It exits with 1 if there are new errors.

    \b
    Examples:
      tld diff kernels/ --rev main --format markdown
      tld diff --python ../old-venv/bin/python --stage cuda
    """
    if python and not shutil.which(python):
        raise UsageError(f"no such interpreter: {python}")
    after = sides.Side("the work tree", options.selections(places, **chosen))
    before = sides.at_revision(after, rev or "HEAD") if rev or not python else after
    if python:
        before = before._replace(title=python, python=os.path.abspath(str(shutil.which(python))))
    comparison = changes.compare(before.build(stage), after.build(stage))
    for change in comparison.changed:
        if bench and change.before and change.after:
            change.before_ms = before.time(change.before, chosen)
            change.after_ms = after.time(change.after, chosen)
    if as_json:
        output.print_json(reporting.as_json(comparison))
    else:
        click.echo(reporting.as_text(comparison, before.title, form == "markdown"))
    output.exit_on_errors(comparison.new_diagnostics)
    if any(change.breaks for change in comparison.changed):  # with an error that others had before
        sys.exit(1)
