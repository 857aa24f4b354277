"""Prints reports and diagnostics."""

import json
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import click

from tld import _rendering
from tld._cli import tables
from tld._protocol.model import Diagnostic, KernelReport, KernelStatus
from tld._protocol.requests import Report
from tld._rendering import counted

FORMATS = ("full", "concise", "github")
STATUS_COLORS: dict[KernelStatus, str] = {
    "built": "green",
    "checked": "green",
    "cached": "cyan",
    "failed": "red",
    "unspecialized": "yellow",
    "building": "magenta",
}
_ROLE_COLORS = {"error": "red", "warning": "yellow", "info": "cyan", "frame": "blue"}
_GITHUB_LEVELS = {"error": "error", "warning": "warning", "info": "notice"}


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_labelled(rows: Iterable[tuple[str, str]], width: int) -> None:
    """Prints each text after its label, with the labels right-aligned in a column."""
    for label, text in rows:
        click.echo(f"{click.style(label.rjust(width), bold=True)}  {_rendering.printable(text)}")


def identity_json(kernel: KernelReport) -> dict[str, Any]:
    """Returns the fields that identify a specialization in every command's JSON."""
    fields = ("file", "name", "args", "args_from", "target", "key")
    return {name: getattr(kernel, name) for name in fields}


def kernel_json(kernel: KernelReport) -> dict[str, Any]:
    entry = identity_json(kernel) | {"status": kernel.status, "library": kernel.library}
    entry |= {"launches": tables.resources_json(kernel), "instructions": kernel.instructions}
    if kernel.covered is not None:
        entry["dry_run"] = {"covered": kernel.covered, "not_covered": kernel.not_covered}
    if kernel.is_partial:
        entry["partly_checked"] = True
    return entry | ({"reason": kernel.reason} if kernel.reason else {})


def report_json(report: Report) -> dict[str, Any]:
    return {
        "kernels": list(map(kernel_json, report.kernels)),
        "diagnostics": [_rendering.as_json(diagnostic) for diagnostic in report.diagnostics],
        "summary": coverage(report),
    }


def coverage(report: Report) -> dict[str, int]:
    """Counts the kernels that were found and checked, and the specializations of the latter.

    A failed one counts as checked.
    """
    found = {(kernel.file, kernel.name) for kernel in report.kernels}
    checked = [kernel for kernel in report.kernels if not kernel.reason]
    return {
        "found": len(found),
        "checked": len({(kernel.file, kernel.name) for kernel in checked}),
        "partly_checked": len({(one.file, one.name) for one in checked if one.is_partial}),
        "specializations": len(checked),
    }


def print_diagnostics(diagnostics: list[Diagnostic], form: str = "full", err: bool = False) -> None:
    render = {"full": full, "concise": concise, "github": _github}[form]
    for diagnostic in diagnostics:
        click.echo(render(diagnostic), err=err)


def print_warning(message: str) -> None:
    """Prints a warning that is about no kernel."""
    label = click.style("warning", fg="yellow", bold=True)
    click.echo(f"{label}: {_rendering.printable(message)}", file=sys.stderr)


def full(diagnostic: Diagnostic) -> str:
    """Returns a diagnostic in colour, with its source line and footnotes."""

    def paint(text: str, role: str) -> str:
        return click.style(text, fg=_ROLE_COLORS.get(role), bold=True)

    return _rendering.as_text(diagnostic, paint) + "\n"


def kernel_name(kernel: KernelReport) -> str:
    arguments = f"({_rendering.arguments(kernel.args)})" if kernel.args else ""
    return f"{_rendering.short_path(kernel.file)}:{kernel.name}{arguments}"


def kernel_line(kernel: KernelReport) -> str:
    """Returns a specialization's status, name and target on one line."""
    status = click.style(f"{kernel.status:>13}", fg=STATUS_COLORS[kernel.status], bold=True)
    details = [
        kernel.target,
        kernel.args_from,
        kernel.status == "built" and f"{kernel.seconds:.2f} s",
    ]
    shown = ", ".join(str(detail) for detail in details if detail)
    name = _rendering.printable(kernel_name(kernel))
    return f"{status} {name} {click.style(shown, dim=True)}" if shown else f"{status} {name}"


def summary(report: Report) -> str:
    """Returns the counts of statuses, errors and warnings on one line."""
    statuses = Counter(kernel.status for kernel in report.kernels)
    parts = [f"{statuses[status]} {status}" for status in STATUS_COLORS if statuses[status]]
    return "; ".join(filter(None, [", ".join(parts), problem_counts(report)])) or "no kernels found"


def problem_counts(report: Report) -> str:
    """Returns the counts of errors and warnings, or "" if there are none."""
    counts = Counter(diagnostic.severity for diagnostic in report.diagnostics)
    return ", ".join(counted(counts[name], name) for name in ("error", "warning") if counts[name])


def duration(milliseconds: float) -> str:
    return f"{milliseconds:.4g} ms" if milliseconds >= 1 else f"{milliseconds * 1e3:.4g} µs"


def exit_on_errors(diagnostics: list[Diagnostic]) -> None:
    if any(diagnostic.severity == "error" for diagnostic in diagnostics):
        sys.exit(1)


def concise(diagnostic: Diagnostic) -> str:
    """Returns a diagnostic on one line."""
    message = _rendering.printable(" ".join(diagnostic.message.split()))
    return f"{_rendering.place(diagnostic)}: {diagnostic.severity}[{diagnostic.code}]: {message}"


def _github(diagnostic: Diagnostic) -> str:
    """Returns a diagnostic as a workflow command of GitHub Actions."""

    def escaped(text: object, reserved: str) -> str:
        return "".join(f"%{ord(c):02X}" if c in reserved else c for c in str(text))

    properties = {
        "file": _rendering.short_path(diagnostic.file),
        "line": diagnostic.line,
        "col": diagnostic.column,
        "endLine": diagnostic.end_line,
        "endColumn": diagnostic.end_column,
        "title": f"tld {diagnostic.code}",
    }
    listed = ",".join(name + "=" + escaped(value, "%\r\n:,") for name, value in properties.items())
    text = _rendering.printable("\n".join([diagnostic.message, *_rendering.footnotes(diagnostic)]))
    return f"::{_GITHUB_LEVELS[diagnostic.severity]} {listed}::" + escaped(text, "%\r\n")
