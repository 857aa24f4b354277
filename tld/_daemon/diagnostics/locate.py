"""Puts findings in their places in the current text."""

import re
from collections.abc import Iterable

from tld._daemon.base.files import Files
from tld._daemon.base.scope import Scope
from tld._daemon.stages.outcome import Outcome
from tld._protocol.model import Diagnostic, Finding, Fix, Position, Related, Site
from tld._source import directives
from tld._source.discovery import SourceFile
from tld._source.text import lines_of, split_comment

_NUMBER = re.compile(r"\b\d[\d.]*\b")


def of_file(source: SourceFile, scope: Scope, files: Files) -> list[Diagnostic]:
    """What is wrong before any kernel is run: the syntax, or a directive."""
    return _Placer(source, scope, files, Position(source.path, 1), []).place(source.findings)


def of_kernel(
    findings: list[Finding], outcome: Outcome, scope: Scope, files: Files
) -> list[Diagnostic]:
    source, specialization = outcome.source, outcome.specialization
    home = Position(source.path, outcome.kernel.line)
    return [
        each._replace(
            kernel=outcome.kernel.name,
            args=outcome.elaborated.args or specialization.kwargs,
            args_from=specialization.args_from,
            args_at=specialization.origin,
        )
        for each in _Placer(source, scope, files, home, outcome.elaborated.sites).place(findings)
    ]


def of_sites(
    findings: list[Finding], home: Position, sites: list[Site], scope: Scope, files: Files
) -> list[Diagnostic]:
    """For TIR that a running program has elaborated."""
    return _Placer(SourceFile("", b"", ""), scope, files, home, sites).place(findings)


def merged(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """One message for a fault that several kernels or specializations share, in order of place."""
    groups: dict[tuple[str, int, int, str, str], list[Diagnostic]] = {}
    for each in diagnostics:
        # A sweep makes the same mistake with other sizes.
        gist = each.severity + _NUMBER.sub("", each.message) if each.kernel else each.message
        groups.setdefault((each.file, each.line, each.column, each.code, gist), []).append(each)
    return [_first_of(groups[key]) for key in sorted(groups)]


def _first_of(group: list[Diagnostic]) -> Diagnostic:
    first = group[0]
    others = len({(each.kernel, tuple(each.args.items())) for each in group}) - 1
    if not others:
        return first
    note = f"also in {others} other specialization{'s' * (others > 1)}"
    return first._replace(notes=[*first.notes, note])


class _Placer:
    def __init__(
        self, source: SourceFile, scope: Scope, files: Files, home: Position, sites: list[Site]
    ) -> None:
        self._source = source
        self._scope = scope
        self._files = files
        self._home = home
        self._sites = sites
        self._lines: dict[str, list[str]] = {}

    def place(self, findings: list[Finding]) -> list[Diagnostic]:
        return [self._diagnostic(each) for each in findings if not self._is_ignored(each)]

    def _diagnostic(self, finding: Finding) -> Diagnostic:
        at, calls = self._resolve(finding.site, finding.position)
        related = [Related(call.file, call.line, "in the macro called here") for call in calls]
        for remark in finding.remarks:
            other, _ = self._resolve(remark.site, remark.position)
            related.append(Related(other.file, other.line, remark.message))
        if quoted := self._quoted(finding.quote, at):
            related.insert(0, Related(at.file, at.line, "in the prelude of this kernel"))
            at = quoted
        if not at.column:
            code, _ = split_comment(self._line(at.file, at.line))
            code = code or self._line(at.file, at.line).rstrip()
            at = Position(
                at.file, at.line, len(code) - len(code.lstrip()) + 1, at.line, len(code) + 1
            )
        return Diagnostic(
            *at,
            finding.severity,
            finding.code,
            finding.message,
            related=list(dict.fromkeys(related)),
            notes=finding.notes
            + [f"in the prelude: {finding.quote}"] * bool(finding.quote and not quoted),
            inferred=finding.inferred,
            fix=self._fix(finding, at),
        )

    def _resolve(self, site: int, position: Position | None) -> tuple[Position, list[Position]]:
        if position:
            return position, []
        if 0 < site <= len(self._sites) and (found := self._sites[site - 1]).line:
            return Position(found.file, found.line), found.calls
        return self._home, []

    def _quoted(self, quote: str, near: Position) -> Position | None:
        """The one line of the file that holds a line of C."""
        lines = enumerate(self._text(near.file) if quote else [], 1)
        found = [(number, line.index(quote) + 1) for number, line in lines if quote in line]
        if len(found) != 1:
            return None
        ((number, column),) = found
        return Position(near.file, number, column, number, column + len(quote))

    def _fix(self, finding: Finding, at: Position) -> Fix | None:
        """A worker knows the statement, but not how it is spelt."""
        code, _ = split_comment(self._line(at.file, at.line))
        if finding.code == "syntax" and finding.message.endswith("expected ':'"):
            ends_line = at.column > len(code.rstrip())
            return Fix("Add the colon", code.strip(), code.strip() + ":") if ends_line else None
        return finding.fix if finding.fix and code.count(finding.fix.old) == 1 else None

    def _is_ignored(self, finding: Finding) -> bool:
        if finding.severity == "error":
            return False
        at, calls = self._resolve(finding.site, finding.position)
        comments = (split_comment(self._line(each.file, each.line))[1] for each in (at, *calls))
        return finding.code in self._scope.settings.ignore or any(
            finding.code in directives.ignored_codes(comment) for comment in comments
        )

    def _line(self, path: str, number: int) -> str:
        lines = self._text(path)
        return lines[number - 1] if 0 < number <= len(lines) else ""

    def _text(self, path: str) -> list[str]:
        if path not in self._lines:
            own = path == self._source.path
            data = self._source.data if own else self._files.read(path, self._scope.overlays)
            self._lines[path] = lines_of(data or b"")
        return self._lines[path]
