"""Renders diagnostics and specializations as text and as JSON."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from tld._protocol.model import Diagnostic, KernelReport
from tld._source.text import read_lines

Paint = Callable[[str, str], str]  # text, role: a severity, `frame` or `message`

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_ITEM = re.compile(r"\w+: \d")  # of a breakdown, as in `acc: 64 KiB`
_DTYPE = re.compile(r"\bdtype\('(\w+)'\)")
_LIST_WIDTH = 90
_LONGEST_EXCERPT = 1000  # characters; a longer line is generated, and would fill the screen
_ARGUMENT_SOURCES = {
    "cli": "the command line",
    "directive": "the directive",
    "settings": "the settings",
    "recorded": "a recorded call",
    "rehearsal": "the call",
    "defaults": "the defaults",
    "guess": "a guess",
}


class JsonObject(dict[str, Any]):
    """A dictionary whose fields can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def as_json(diagnostic: Diagnostic) -> JsonObject:
    """Returns a diagnostic as `--json` prints it."""
    plain = ("file", "line", "column", "end_line", "end_column", "severity", "code", "message")
    return JsonObject(
        {name: getattr(diagnostic, name) for name in (*plain, "kernel", "args")},
        related=[JsonObject(related._asdict()) for related in diagnostic.related],
        notes=diagnostic.notes,
        inferred=diagnostic.inferred,
    )


def as_text(diagnostic: Diagnostic, paint: Paint = lambda text, role: text) -> str:
    """Returns a diagnostic with its source line and footnotes, coloured by `paint`."""
    gutter = " " * len(str(diagnostic.line))
    message = printable(diagnostic.message).replace("\n", f"\n{gutter}   ")
    lines = [
        paint(f"{diagnostic.severity}[{diagnostic.code}]", diagnostic.severity)
        + paint(f": {message}", "message"),
        paint(f"{gutter} --> ", "frame") + place(diagnostic),
        *_excerpt(diagnostic, gutter, paint),
    ]
    for note in footnotes(diagnostic):
        text = printable(note).replace("\n", f"\n{gutter}    ")
        lines.append(paint(f" {gutter} = ", "frame") + text)
    return "\n".join(lines)


def footnotes(diagnostic: Diagnostic, with_related: bool = True) -> list[str]:
    """Returns the lines below a diagnostic: related places, notes, and the kernel's arguments."""
    notes: list[str] = []
    in_list = False
    for related in diagnostic.related if with_related else []:
        note = f"{related.message} ({_line_in(related.file, related.line, diagnostic)})"
        is_item = bool(_ITEM.match(note))
        if is_item and in_list and len(notes[-1] + note) < _LIST_WIDTH:
            note = f"{notes.pop()}; {note}"
        notes.append(note)
        in_list = is_item
    notes += diagnostic.notes
    if diagnostic.inferred:
        notes.append("the compiler names no line; this one is inferred")
    if diagnostic.args:
        source = _ARGUMENT_SOURCES[diagnostic.args_from] if diagnostic.args_from else ""
        if at := diagnostic.args_at:
            source += f" on {_line_in(at.file, at.line, diagnostic)}"
        notes.append(f"with {arguments(diagnostic.args)}" + (f", from {source}" if source else ""))
    return notes


def arguments(args: dict[str, str]) -> str:
    return ", ".join(name + "=" + _DTYPE.sub(r"\1", value) for name, value in args.items())


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def shortened(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[:most], "..."]


def backticks_around(text: str, least: int) -> str:
    """Returns a run of backticks that can enclose `text` in Markdown."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def place(diagnostic: Diagnostic) -> str:
    return f"{short_path(diagnostic.file)}:{diagnostic.line}:{diagnostic.column}"


def labels(reports: Sequence[KernelReport]) -> list[str]:
    """Returns for each of a kernel's specializations a label that tells it from the others."""
    several_targets = len({report.target for report in reports} - {None}) > 1
    found = []
    for report, own in zip(reports, differing_arguments(reports), strict=True):
        parts = [own, report.target if several_targets or not own else None]
        found.append(" for ".join(filter(None, parts)) or "no arguments")
    return found


def differing_arguments(reports: Sequence[KernelReport]) -> list[str]:
    """Returns for each specialization the arguments in which it may differ from the others.

    One that failed early knows only its stated arguments, so what it lacks is no difference.
    """
    names = dict.fromkeys(name for report in reports for name in report.args)
    whole = [report for report in reports if report.target] or reports
    varying = [
        name
        for name in names
        if len({one.args[name] for one in reports if name in one.args}) > 1
        or len({name in one.args for one in whole}) > 1
    ]
    return [
        arguments({name: report.args[name] for name in varying if name in report.args})
        for report in reports
    ]


def short_path(path: str) -> str:
    """Returns a printable path, relative to the working directory if it lies below that."""
    try:
        return printable(path.removeprefix(os.getcwd().rstrip("/") + "/"))
    except OSError:
        return printable(path)


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _line_in(file: str, line: int, diagnostic: Diagnostic) -> str:
    return f"line {line}" if file == diagnostic.file else f"{short_path(file)}:{line}"


def _excerpt(diagnostic: Diagnostic, gutter: str, paint: Paint) -> list[str]:
    source = read_lines(diagnostic.file)
    if not 0 < diagnostic.line <= len(source):
        return []
    text = source[diagnostic.line - 1].rstrip()
    if len(text) > _LONGEST_EXCERPT:
        return []
    end = diagnostic.end_column - 1 if diagnostic.end_line == diagnostic.line else len(text)
    before, through = _width(text[: diagnostic.column - 1]), _width(text[:end])
    marker = " " * before + "^" * max(through - before, 1)
    return [
        paint(f" {diagnostic.line} | ", "frame") + printable(text).expandtabs(4),
        paint(f" {gutter} | ", "frame") + paint(marker, diagnostic.severity),
    ]


def _width(text: str) -> int:
    """Returns how many columns of a terminal a text takes."""
    shown = printable(text).expandtabs(4)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in shown)
