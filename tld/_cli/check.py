"""Implements `tld check`, and decides what fails under `--strict`."""

import sys
from typing import Any

import click

from tld._cli import build, options, output
from tld._codes import PARTLY_CHECKED
from tld._errors import UsageError
from tld._protocol.model import Diagnostic, KernelReport, Stage
from tld._protocol.requests import Build, Report
from tld._rendering import counted

_MOST_NOTES = 5  # about unspecialized kernels; more would bury the errors


@click.command()
@options.places_argument
@options.specialization_options
@click.option(
    "--full/--no-full",
    default=None,
    help="Run the device compiler too. --strict does so wherever there is one.",
)
@click.option("--quick", is_flag=True, help="Take only a few of the tests' calls of each kernel.")
@click.option("--guess", is_flag=True, help="Make up arguments for kernels that nothing calls.")
@click.option("-v", "--verbose", is_flag=True, help="List each kernel, and why any is not checked.")
@click.option("--strict", is_flag=True, help="Fail on warnings, and on what is not checked.")
@build.format_option
@options.json_option
def check(
    places: tuple[str, ...],
    full: bool | None,
    quick: bool,
    guess: bool,
    verbose: bool,
    strict: bool,
    form: str,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Lower kernels, and report what is wrong with them.

    \b
    Example:
      tld check kernels/ --strict
    """
    if quick and strict:
        raise UsageError("--quick leaves calls unchecked, so it cannot go with --strict")
    is_full_implied = strict and full is None
    builds = [
        Build(
            selection,
            Stage.LINK if full or is_full_implied else Stage.LOWER,
            guesses=guess,
            dry_runs=True,
            purpose="check",
            takes_all_calls=not quick,
            may_skip_link=is_full_implied,
        )
        for selection in options.selections(places, **chosen)
    ]
    report = build.run(builds, "Checking", shows_errors=form == "full" and not as_json)
    report = report._replace(kernels=list(map(_as_checked, report.kernels)))
    objections = _strict_objections(report) if strict else []
    if as_json:
        output.print_json(output.report_json(report))
    else:
        shown = _failures_as_errors(report) if strict and form == "github" else report.diagnostics
        _print(report, shown, form, verbose, quick)
    output.exit_on_errors(report.diagnostics)
    if objections:
        verdict = f"--strict fails on {', '.join(objections)}"
        if form == "github" and not as_json:
            click.echo(f"::error title=tld check::{verdict}")
        else:
            click.echo(verdict, err=as_json or form != "full")
        sys.exit(1)


def _as_checked(kernel: KernelReport) -> KernelReport:
    status = "checked" if kernel.status == "built" else kernel.status
    return kernel._replace(status=status, library=None)


def _strict_objections(report: Report) -> list[str]:
    """Returns in words what `--strict` fails on, beside errors."""
    counts = {
        "warning": sum(found.severity == "warning" for found in report.diagnostics),
        "unchecked kernel": len({(one.file, one.name) for one in _unchecked(report)}),
        "partly checked kernel": output.coverage(report)["partly_checked"],
    }
    objections = [counted(count, noun) for noun, count in counts.items() if count]
    return objections if report.kernels else [*objections, "finding no kernel"]


def _unchecked(report: Report) -> list[KernelReport]:
    """Returns the unspecialized results of kernels that have no other for their target."""
    checked = {(one.file, one.name, one.target) for one in report.kernels if not one.reason}
    unspecialized = (one for one in report.kernels if one.status == "unspecialized")
    return [one for one in unspecialized if (one.file, one.name, one.target) not in checked]


def _failures_as_errors(report: Report) -> list[Diagnostic]:
    """Returns the diagnostics, with each one that `--strict` fails on made an error."""

    def fails(found: Diagnostic) -> bool:
        return found.severity == "warning" or found.code in ("unspecialized", *PARTLY_CHECKED)

    return [one._replace(severity="error") if fails(one) else one for one in report.diagnostics]


def _print(
    report: Report, diagnostics: list[Diagnostic], form: str, verbose: bool, quick: bool
) -> None:
    notes = [note for note in diagnostics if note.code == "unspecialized"]
    hidden = notes if len(notes) > _MOST_NOTES and form == "full" and not verbose else []
    output.print_diagnostics([found for found in diagnostics if found not in hidden], form)
    for kernel in report.kernels if verbose and form == "full" else []:
        click.echo(output.kernel_line(kernel))
    parts = [_summary(report)]
    if quick:
        parts.append("with only a few of the tests' calls")
    if hidden:
        parts.append("`-v` says why the others are not checked")
    click.echo("; ".join(parts), err=form != "full")


def _summary(report: Report) -> str:
    """Returns the counts of kernels, and of errors and warnings, on one line."""
    if len(report.kernels) <= 1 and not any(k.reason or k.is_partial for k in report.kernels):
        return output.summary(report)
    counts = output.coverage(report)
    line = f"{counts['checked']} of {counted(counts['found'], 'kernel')} checked"
    if counts["specializations"] > counts["checked"]:
        line += f" ({counted(counts['specializations'], 'specialization')})"
    if counts["partly_checked"]:
        line += f", {counts['partly_checked']} only in part"
    if failed := {(one.file, one.name) for one in report.kernels if one.status == "failed"}:
        line += f", {len(failed)} failed"
    return "; ".join(filter(None, [line, output.problem_counts(report)]))
