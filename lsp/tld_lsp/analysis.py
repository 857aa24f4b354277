"""What the daemon has said of one file. Every feature answers from here, so none waits.

A result stays until the same stage of a newer check replaces it, which is why diagnostics do not
flicker. It keeps the texts that it was found in, so its lines can be followed through later edits.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from tld._protocol import editing, fingerprints
from tld._protocol.benching import Profile, Sass
from tld._protocol.dry_runs import DryRunReport
from tld._protocol.editing import Checking, Code, Extent, Verdict, View
from tld._protocol.model import Diagnostic, KernelReport, Position, Site, Stage
from tld_lsp.text import Text

TextOf = Callable[[str], Text]  # a file as the check saw it

_serials = itertools.count()


@dataclass(frozen=True)
class Published:
    diagnostic: Diagnostic
    texts: dict[str, Text]  # of the files that it mentions
    stage: Stage = Stage.NONE
    provisional: bool = False  # from an earlier check, until its stage has run again

    @classmethod
    def of(cls, diagnostic: Diagnostic, text_of: TextOf, stage: Stage = Stage.NONE) -> "Published":
        files = editing.files_of(diagnostic)
        return cls(diagnostic, {file: text_of(file) for file in files}, stage)

    @property
    def text(self) -> Text:
        return self.texts[self.diagnostic.file]

    def is_repeated_by(self, newer: "Published") -> bool:
        old, new = self.diagnostic, newer.diagnostic
        same_kind = (old.file, old.code) == (new.file, new.code)
        return same_kind and self.text.line_in(newer.text, old.line) == new.line


@dataclass
class Shown:
    """A view with its code, and the texts in which its sites are lines."""

    view: View
    code: Code
    extent: Extent
    texts: dict[str, Text]

    @property
    def text(self) -> Text:
        return self.texts[self.view.report.file]

    @cached_property
    def _sites_by_line(self) -> dict[tuple[str, int], list[int]]:
        found: dict[tuple[str, int], list[int]] = {}
        for number, site in enumerate(self.view.sites, 1):
            for place in _places(site):
                found.setdefault((place.file, place.line), []).append(number)
        return found

    def sites_at(self, path: str, lines: range) -> set[int]:
        """Those written there, and those that a macro called there has made."""
        return {site for line in lines for site in self._sites_by_line.get((path, line), [])}


@dataclass
class KernelState:
    extent: Extent
    found: list[Published] = field(default_factory=list)
    reports: list[KernelReport] = field(default_factory=list)
    through: Stage = Stage.NONE
    shown: Shown | None = None
    dry_run: DryRunReport | None = None  # this and the next two are of `shown`
    profile: Profile | None = None
    sass: Sass | None = None
    broken: bool = False  # `shown` is the last good view, and a later text failed
    viewed: bool = False  # the latest check has given a view
    current: int = 0  # which of the reports is that of the chosen specialization
    choice_is_gone: bool = False
    _last_code: Code | None = None

    @property
    def report(self) -> KernelReport | None:
        """Of the specialization that is shown, as far as it has come."""
        if self.shown is None:
            return next(iter(self.reports[self.current :]), None)
        shown = self.shown.view.report
        return next((r for r in self.reports if r.key and r.key == shown.key), shown)

    def accept(self, verdict: Verdict, text_of: TextOf) -> None:
        fresh = [
            Published.of(diagnostic, text_of, stage)
            for stage, found in zip(editing.STAGES, verdict.diagnostics, strict=True)
            for diagnostic in found
        ]
        older = [old for old in self.found if not any(map(old.is_repeated_by, fresh))]
        self.found = fresh + [old for old in older if old.stage > verdict.through]
        if verdict.blocked and verdict.through == Stage.DRY_RUN:
            # A half-typed name must not make the later stages' warnings blink.
            self.found += _still_standing(
                [old for old in older if old.stage > Stage.ELABORATE], text_of
            )
        self.reports, self.through = verdict.reports, verdict.through
        self.dry_run, self.profile, self.sass = verdict.dry_run, verdict.profile, verdict.sass
        self.choice_is_gone = verdict.choice_is_gone
        if verdict.current is not None and verdict.current != self.current:
            # The last good view of another specialization would pass for this one's.
            self.current, self.shown = verdict.current, None
        if verdict.view:
            self._accept_view(verdict.view, text_of)
        elif verdict.blocked and not self.viewed:
            self.broken = True

    def _accept_view(self, view: View, text_of: TextOf) -> None:
        self.viewed = True
        code = self._last_code = view.code or self._last_code
        self.broken = not (code and code.lowered) and bool(self.shown and self.shown.code.lowered)
        if code and not self.broken:
            places = (place for site in view.sites for place in _places(site))
            files = {view.report.file, *(place.file for place in places if place.file)}
            self.shown = Shown(view, code, self.extent, {file: text_of(file) for file in files})


class Analysis:
    def __init__(self) -> None:
        self.serial = next(_serials)
        self.text: Text | None = None  # of the latest check
        self.outline: Text | None = None  # the latest that parsed, in which the extents are lines
        self.busy = False
        self.kernels: dict[str, KernelState] = {}
        self.own: list[Published] = []  # of no kernel
        self.faults: list[Published] = []
        self.inputs: dict[str, str] = {}  # with their signatures when the check ended

    def is_about(self, text: Text) -> bool:
        return self.text is not None and self.text.digest == text.digest

    def found(self) -> Iterator[Published]:
        yield from self.faults
        yield from self.own
        for kernel in self.kernels.values():
            yield from kernel.found

    def expect_check(self) -> None:
        self.busy, self.inputs = True, {}
        self.own = _provisional(self.own)
        self.faults = _provisional(self.faults)
        for kernel in self.kernels.values():
            kernel.found, kernel.through, kernel.viewed = (
                _provisional(kernel.found),
                Stage.NONE,
                False,
            )

    def begin(self, checking: Checking, text: Text, text_of: TextOf) -> None:
        self.text, self.busy = text, True
        self.own = [Published.of(diagnostic, text_of) for diagnostic in checking.diagnostics]
        if checking.parses:
            known = self.kernels
            self.kernels = {k.name: known.get(k.name) or KernelState(k) for k in checking.kernels}
            self.outline = text
            for extent in checking.kernels:
                self.kernels[extent.name].extent = extent
            return
        for kernel in self.kernels.values():
            first, last = kernel.extent.first_line, kernel.extent.end_line
            if not (self.outline and self.outline.is_intact_in(text, first, last)):
                kernel.found = _still_standing(kernel.found, text_of)
            kernel.broken = True

    def end(self, faults: list[Diagnostic], text_of: TextOf) -> None:
        self.busy = False
        self.faults = [Published.of(fault, text_of) for fault in faults]
        for kernel in self.kernels.values():
            if faults and kernel.through < Stage.LOWER:
                kernel.found = _still_standing(kernel.found, text_of)
            kernel.broken |= not kernel.viewed
            kernel.found = [replace(published, provisional=False) for published in kernel.found]

    def note_inputs(self, paths: list[str]) -> None:
        self.inputs = {path: fingerprints.of_path(path) for path in paths}

    def inputs_have_changed(self) -> bool:
        return any(fingerprints.of_path(path) != then for path, then in self.inputs.items())

    def kernel_at(self, text: Text, line: int) -> KernelState | None:
        """The kernel that holds a line of `text`."""
        if self.outline is None:
            return None
        then = text.nearest_in(self.outline, line)
        holds = (k for k in self.kernels.values() if k.extent.first_line <= then)
        return next((k for k in holds if then <= k.extent.end_line), None)


def _places(site: Site) -> list[Position]:
    return [Position(site.file, site.line), *site.calls]


def _provisional(found: list[Published]) -> list[Published]:
    return [replace(published, provisional=True) for published in found]


def _still_standing(found: list[Published], text_of: TextOf) -> list[Published]:
    """What is kept of results that cannot be checked again: all but errors, on untouched lines."""
    return [
        replace(published, provisional=False)
        for published in found
        if published.diagnostic.severity != "error"
        and published.text.is_intact_in(
            text_of(published.diagnostic.file),
            published.diagnostic.line,
            published.diagnostic.end_line,
        )
    ]
