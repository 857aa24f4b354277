"""This module turns findings into diagnostics, each at its place in the current text."""

import re
from collections.abc import Iterable, Sequence

from tld._daemon.base.background import as_client_error
from tld._daemon.base.files import Files
from tld._daemon.base.scope import Scope
from tld._errors import UsageError
from tld._protocol.model import (
    Diagnostic,
    Finding,
    Fix,
    LineFix,
    Position,
    Related,
    Replacement,
    Site,
)
from tld._rendering import counted
from tld._source import directives
from tld._source.discovery import SourceFile
from tld._source.text import lines_of, split_comment

_NUMBER = re.compile(r"\b\d[\d.]*\b")


def of_file(source: SourceFile, scope: Scope, files: Files) -> list[Diagnostic]:
    """Returns what is wrong with a file before any kernel is run: its syntax, or a directive."""
    return placed(source.findings, source, scope, files)


def placed(
    findings: list[Finding],
    source: SourceFile,
    scope: Scope,
    files: Files,
    line: int = 1,
    sites: Sequence[Site] = (),
) -> list[Diagnostic]:
    """Returns diagnostics for the findings that are not ignored. `line` is the default place."""
    return _Placer(source, scope, files, Position(source.path, line), sites).place(findings)


def of_fault(path: str, error: BaseException) -> Diagnostic:
    """Returns a diagnostic for a fault of the settings or the toolchain.

    It is for the watcher and the editor, which have no exit status to report such a fault with.
    """
    cause = as_client_error(error)
    code = "settings" if isinstance(cause, UsageError) else "toolchain"
    return whole_line(path, 1, "", code, str(cause))


def whole_line(path: str, line: int, text: str, code: str, message: str) -> Diagnostic:
    """Returns an error that covers one line, whose contents are `text`."""
    return Diagnostic(
        file=path,
        line=line,
        column=1,
        end_line=line,
        end_column=len(text) + 1,
        severity="error",
        code=code,
        message=message,
    )


def merged(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Sorts diagnostics by place, and keeps one of each that several specializations share."""
    groups: dict[tuple[str, int, int, str, str], list[Diagnostic]] = {}
    for diagnostic in diagnostics:
        # A sweep makes the same mistake with other sizes.
        gist = (
            diagnostic.severity + _NUMBER.sub("", diagnostic.message)
            if diagnostic.kernel
            else diagnostic.message
        )
        groups.setdefault(
            (diagnostic.file, diagnostic.line, diagnostic.column, diagnostic.code, gist), []
        ).append(diagnostic)
    return [_first_of(groups[key]) for key in sorted(groups)]


def _first_of(group: list[Diagnostic]) -> Diagnostic:
    first = group[0]
    others = len({(diagnostic.kernel, tuple(diagnostic.args.items())) for diagnostic in group}) - 1
    if not others:
        return first
    note = f"also in {counted(others, 'other specialization')}"
    return first._replace(notes=[*first.notes, note])


class _Placer:
    def __init__(
        self,
        source: SourceFile,
        scope: Scope,
        files: Files,
        default_position: Position,
        sites: Sequence[Site],
    ) -> None:
        self._source = source
        self._scope = scope
        self._files = files
        self._default_position = default_position
        self._sites = sites
        self._lines: dict[str, list[str]] = {}

    def place(self, findings: list[Finding]) -> list[Diagnostic]:
        return [self._diagnostic(finding) for finding in findings if not self._is_ignored(finding)]

    def _diagnostic(self, finding: Finding) -> Diagnostic:
        at, calls = self._resolve(finding.site, finding.position)
        related = [Related(call.file, call.line, "in the macro called here") for call in calls]
        for related_site in finding.related:
            other, _ = self._resolve(related_site.site, related_site.position)
            related.append(Related(other.file, other.line, related_site.message))
        if quoted := self._quoted(finding.quote, at):
            related.insert(0, Related(at.file, at.line, "in the prelude of this kernel"))
            at = quoted
        if not at.column:
            code, _ = split_comment(self._line(at.file, at.line))
            code = code or self._line(at.file, at.line).rstrip()
            at = Position(
                at.file, at.line, len(code) - len(code.lstrip()) + 1, at.line, len(code) + 1
            )
        notes = finding.notes
        if finding.quote and not quoted:
            notes = [*notes, f"in the prelude: {finding.quote}"]
        return Diagnostic(
            **at._asdict(),
            severity=finding.severity,
            code=finding.code,
            message=finding.message,
            related=list(dict.fromkeys(related)),
            notes=notes,
            inferred=finding.inferred,
            fixes=self._fixes(finding, at),
        )

    def _resolve(self, site: int, position: Position | None) -> tuple[Position, list[Position]]:
        """Returns the position of a finding, and those of the macro calls that led to it."""
        if position:
            return position, []
        if 0 < site <= len(self._sites) and (found := self._sites[site - 1]).line:
            return Position(found.file, found.line), found.calls
        return self._default_position, []

    def _quoted(self, quote: str, near: Position) -> Position | None:
        """Finds a line of C in the Python file of `near`, if it occurs there exactly once."""
        lines = enumerate(self._text(near.file) if quote else [], 1)
        found = [(number, line.index(quote) + 1) for number, line in lines if quote in line]
        if len(found) != 1:
            return None
        ((number, column),) = found
        return Position(near.file, number, column, number, column + len(quote))

    def _fixes(self, finding: Finding, at: Position) -> list[Fix]:
        """Turns a finding's replacement into an edit, if its old text is on the line once."""
        code, _ = split_comment(self._line(at.file, at.line))
        fix = finding.fix
        lacks_colon = finding.code == "syntax" and finding.message.endswith("expected ':'")
        if lacks_colon and at.column > len(code):
            fix = LineFix("Add the colon", code, f"{code}:")
        if fix is None or code.count(fix.old) != 1:
            return []
        column = code.index(fix.old) + 1
        replacement = Replacement(at.line, column, column + len(fix.old), fix.new)
        return [Fix(fix.title, at.file, [replacement])]

    def _is_ignored(self, finding: Finding) -> bool:
        if finding.severity == "error":
            return False
        at, calls = self._resolve(finding.site, finding.position)
        comments = (split_comment(self._line(place.file, place.line))[1] for place in (at, *calls))
        return finding.code in self._scope.settings.ignore or any(
            finding.code in directives.ignored_codes(comment) for comment in comments
        )

    def _line(self, path: str, number: int) -> str:
        lines = self._text(path)
        return lines[number - 1] if 0 < number <= len(lines) else ""

    def _text(self, path: str) -> list[str]:
        if path not in self._lines:
            own = path == self._source.path and self._source.digest
            data = self._source.data if own else self._files.read(path, self._scope.overlays)
            self._lines[path] = lines_of(data or b"")
        return self._lines[path]
