"""Prints a comparison, for a terminal, a pull request or a program."""

from typing import Any

from tld import _rendering
from tld._cli import output, tables
from tld._cli.diff.changes import Change, Comparison
from tld._protocol.model import Diagnostic, KernelReport

_COLUMNS = ("shared memory", "registers", "spills", "instructions")


def as_text(comparison: Comparison, against: str, is_markdown: bool) -> str:
    text = tables.escaped if is_markdown else _rendering.printable
    changed = comparison.changed
    counts = [
        f"{_rendering.counted(len(changed), 'specialization')} changed",
        f"{comparison.unchanged} unchanged",
    ]
    if comparison.unchecked:
        counts.append(f"{comparison.unchecked} not checked")
    parts = [text(f"Against {against}: {', '.join(counts)}")]
    if changed:
        head = ["kernel", *_COLUMNS]
        if any(change.before_ms or change.after_ms for change in changed):
            head.append("time")
        rows = [head, *(_row(change)[: len(head)] for change in changed)]
        parts.append(tables.markdown(rows) if is_markdown else tables.plain(rows))
    for title, found in (
        ("New", comparison.new_diagnostics),
        ("Mended", comparison.mended_diagnostics),
    ):
        if found:
            listed = (f"{'- ' if is_markdown else '  '}{text(_one_line(one))}" for one in found)
            parts.append("\n".join([f"{title}:\n" if is_markdown else f"{title}:", *listed]))
    for change in (one for one in changed if one.patch):
        patch = _rendering.printable(change.patch)
        fence = _rendering.backticks_around(patch, 3)
        body = f"\n{fence}diff\n{patch}\n{fence}" if is_markdown else patch
        parts.append(f"{text(_name(change))}\n{body}")
    return "\n\n".join(parts)


def as_json(comparison: Comparison) -> dict[str, Any]:
    def side(report: KernelReport | None, milliseconds: float | None) -> dict[str, Any] | None:
        return report and output.kernel_json(report) | {"median_ms": milliseconds}

    return {
        "kernels": [
            {
                "file": change.kernel.file,
                "name": change.kernel.name,
                "change": change.kind,
                "before": side(change.before, change.before_ms),
                "after": side(change.after, change.after_ms),
                "diff": change.patch or None,
            }
            for change in comparison.changed
        ],
        "unchanged": comparison.unchanged,
        "unchecked": comparison.unchecked,
        "new_diagnostics": list(map(_rendering.as_json, comparison.new_diagnostics)),
        "mended_diagnostics": list(map(_rendering.as_json, comparison.mended_diagnostics)),
    }


def _name(change: Change) -> str:
    """Returns a change's heading, with both values of each argument that was edited."""
    kernel, before = change.kernel, change.before or change.kernel
    name = f"{_rendering.short_path(kernel.file)}:{kernel.name}"
    if not kernel.target and kernel.call == before.call:  # it failed before they were evaluated
        kernel = kernel._replace(args=before.args)
    arguments = {
        key: value if before.args.get(key, value) == value else f"{before.args[key]} → {value}"
        for key, value in kernel.args.items()
    }
    if shown := _rendering.arguments(arguments):
        name += f"({shown})"
    name += f" for {kernel.target}" if kernel.target else ""
    name += "" if change.kind == "changed" else f", {change.kind}"
    return f"{name}, now fails" if change.breaks else name


def _row(change: Change) -> list[str]:
    sides = [one for one in (change.before, change.after) if one]
    cells = [[tables.figures(one)[column] for one in sides] for column in _COLUMNS]
    before, after = change.before_ms, change.after_ms
    time = "-"
    if before and after:
        time = f"{output.duration(before)} → {output.duration(after)} ({after / before - 1:+.1%})"
    return [_name(change), *(" → ".join(dict.fromkeys(cell)) for cell in cells), time]


def _one_line(found: Diagnostic) -> str:
    message = found.message.partition("\n")[0]
    return f"{_rendering.place(found)}: {found.severity}[{found.code}]: {message}"
