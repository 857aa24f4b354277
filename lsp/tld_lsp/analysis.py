"""Keeps the daemon's latest results for one file. Every feature answers from them, so none waits.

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
from tld._protocol.editing import Checking, Code, Extent, KernelUpdate, View
from tld._protocol.model import Diagnostic, KernelReport, Position, Site, Stage
from tld_lsp.text import Text

TextOf = Callable[[str], Text]  # gives the text that a check saw of a file

_serials = itertools.count()


@dataclass(frozen=True)
class TrackedDiagnostic:
    """A diagnostic with the texts in which it was found, so that it can follow later edits."""

    diagnostic: Diagnostic
    texts: dict[str, Text]  # of the files that it mentions
    stage: Stage = Stage.NONE
    provisional: bool = False  # from an earlier check, until its stage has run again

    @classmethod
    def of(
        cls, diagnostic: Diagnostic, text_of: TextOf, stage: Stage = Stage.NONE
    ) -> "TrackedDiagnostic":
        files = editing.files_of(diagnostic)
        return cls(diagnostic, {file: text_of(file) for file in files}, stage)

    @property
    def text(self) -> Text:
        return self.texts[self.diagnostic.file]

    def is_repeated_by(self, newer: "TrackedDiagnostic") -> bool:
        """Returns whether a newer diagnostic has the same code on what was the same line."""
        old, new = self.diagnostic, newer.diagnostic
        same_kind = (old.file, old.code) == (new.file, new.code)
        return same_kind and self.text.line_in(newer.text, old.line) == new.line


@dataclass
class CodeView:
    """The generated code of one specialization, with the texts that its sites refer to."""

    view: View
    code: Code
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
        """Returns the sites on these lines, and those in the macros that these lines call."""
        return {site for line in lines for site in self._sites_by_line.get((path, line), [])}


@dataclass
class KernelState:
    """The latest results for one kernel."""

    extent: Extent
    diagnostics: list[TrackedDiagnostic] = field(default_factory=list)
    reports: list[KernelReport] = field(default_factory=list)
    through: Stage = Stage.NONE  # the last stage that the latest check has finished
    shown: CodeView | None = None
    dry_run: DryRunReport | None = None  # this and the next two are of `shown`
    profile: Profile | None = None
    sass: Sass | None = None
    is_stale: bool = False  # `shown` is the last good view, and a later text failed
    has_new_view: bool = False  # the latest check has given a view
    current: int = 0  # which of the reports is that of the chosen specialization
    choice_is_gone: bool = False
    last_code: Code | None = None  # the daemon sends code only when it changes

    @property
    def report(self) -> KernelReport | None:
        """Returns the newest report of the specialization that is shown."""
        if self.shown is None:
            return next(iter(self.reports[self.current :]), None)
        shown = self.shown.view.report
        return next((r for r in self.reports if r.key and r.key == shown.key), shown)


class Analysis:
    """The results for one file. Each check calls `begin`, `accept` for each update, then `end`."""

    def __init__(self) -> None:
        self.serial = next(_serials)  # a new one makes the daemon send everything again
        self.text: Text | None = None  # of the latest check
        self.parsed_text: Text | None = None  # the latest that parsed; extents refer to it
        self.busy = False
        self.kernels: dict[str, KernelState] = {}
        self.file_diagnostics: list[TrackedDiagnostic] = []  # of no kernel
        self.faults: list[TrackedDiagnostic] = []  # of the toolchain or the settings
        self.inputs: dict[str, str] = {}  # path: its fingerprint when the check ended

    def is_about(self, text: Text) -> bool:
        return self.text is not None and self.text.digest == text.digest

    def diagnostics(self) -> Iterator[TrackedDiagnostic]:
        yield from self.faults
        yield from self.file_diagnostics
        for kernel in self.kernels.values():
            yield from kernel.diagnostics

    def expect_check(self) -> None:
        """Marks every result as provisional, since a new check is coming."""
        self.busy, self.inputs = True, {}
        self.file_diagnostics = _provisional(self.file_diagnostics)
        self.faults = _provisional(self.faults)
        for kernel in self.kernels.values():
            kernel.diagnostics = _provisional(kernel.diagnostics)
            kernel.through, kernel.has_new_view = Stage.NONE, False

    def begin(self, checking: Checking, text: Text, text_of: TextOf) -> None:
        """Starts a check of `text`. If that does not parse, the last good results turn stale."""
        self.text, self.busy = text, True
        self.file_diagnostics = [
            TrackedDiagnostic.of(diagnostic, text_of) for diagnostic in checking.diagnostics
        ]
        if checking.parses:
            known = self.kernels
            self.kernels = {k.name: known.get(k.name) or KernelState(k) for k in checking.kernels}
            self.parsed_text = text
            for extent in checking.kernels:
                self.kernels[extent.name].extent = extent
            return
        for kernel in self.kernels.values():
            first, last = kernel.extent.first_line, kernel.extent.end_line
            if not (self.parsed_text and self.parsed_text.is_intact_in(text, first, last)):
                kernel.diagnostics = _still_standing(kernel.diagnostics, text_of)
            kernel.is_stale = True

    def accept(self, update: KernelUpdate, text_of: TextOf) -> None:
        """Takes in the results of one kernel, and keeps older ones of the stages still to run."""
        kernel = self.kernels[update.kernel]
        kernel.diagnostics = _merged(kernel.diagnostics, update, text_of)
        kernel.reports, kernel.through = update.reports, update.through
        kernel.dry_run, kernel.profile, kernel.sass = update.dry_run, update.profile, update.sass
        kernel.choice_is_gone = update.choice_is_gone
        if update.current is not None and update.current != kernel.current:
            # The last good view of another specialization would pass for this one's.
            kernel.current, kernel.shown = update.current, None
        if update.view:
            _show(kernel, update.view, text_of)
        elif update.blocked and not kernel.has_new_view:
            kernel.is_stale = True

    def end(self, faults: list[Diagnostic], text_of: TextOf) -> None:
        """Ends a check, after which no result is provisional."""
        self.busy = False
        self.faults = [TrackedDiagnostic.of(fault, text_of) for fault in faults]
        for kernel in self.kernels.values():
            if faults and kernel.through < Stage.LOWER:
                kernel.diagnostics = _still_standing(kernel.diagnostics, text_of)
            kernel.is_stale |= not kernel.has_new_view
            kernel.diagnostics = [replace(one, provisional=False) for one in kernel.diagnostics]

    def note_inputs(self, paths: list[str]) -> None:
        self.inputs = {path: fingerprints.of_path(path) for path in paths}

    def inputs_have_changed(self) -> bool:
        return any(fingerprints.of_path(path) != then for path, then in self.inputs.items())

    def kernel_at(self, text: Text, line: int) -> KernelState | None:
        """Returns the kernel that holds a line of `text`."""
        if self.parsed_text is None:
            return None
        then = text.nearest_in(self.parsed_text, line)
        holds = (k for k in self.kernels.values() if k.extent.first_line <= then)
        return next((k for k in holds if then <= k.extent.end_line), None)


def _merged(
    known: list[TrackedDiagnostic], update: KernelUpdate, text_of: TextOf
) -> list[TrackedDiagnostic]:
    """Returns an update's diagnostics, with the known ones that it does not replace."""
    fresh = [
        TrackedDiagnostic.of(diagnostic, text_of, stage)
        for stage, found in zip(editing.STAGES, update.diagnostics, strict=True)
        for diagnostic in found
    ]
    older = [old for old in known if not any(map(old.is_repeated_by, fresh))]
    merged = fresh + [old for old in older if old.stage > update.through]
    if update.blocked and update.through == Stage.DRY_RUN:
        # A half-typed name must not make the later stages' warnings blink.
        merged += _still_standing([old for old in older if old.stage > Stage.ELABORATE], text_of)
    return merged


def _show(kernel: KernelState, view: View, text_of: TextOf) -> None:
    """Shows a new view, unless it failed to lower and the one that is shown did not."""
    kernel.has_new_view = True
    code = kernel.last_code = view.code or kernel.last_code
    had_lowered = bool(kernel.shown and kernel.shown.code.lowered)
    kernel.is_stale = had_lowered and not (code and code.lowered)
    if code and not kernel.is_stale:
        places = (place for site in view.sites for place in _places(site))
        files = {view.report.file, *(place.file for place in places if place.file)}
        kernel.shown = CodeView(view, code, {file: text_of(file) for file in files})


def _places(site: Site) -> list[Position]:
    return [Position(site.file, site.line), *site.calls]


def _provisional(found: list[TrackedDiagnostic]) -> list[TrackedDiagnostic]:
    return [replace(tracked, provisional=True) for tracked in found]


def _still_standing(found: list[TrackedDiagnostic], text_of: TextOf) -> list[TrackedDiagnostic]:
    """Returns the diagnostics that stay though they cannot be checked again.

    Those are the warnings and notes on lines that have not been edited.
    """
    return [
        replace(tracked, provisional=False)
        for tracked in found
        if tracked.diagnostic.severity != "error"
        and tracked.text.is_intact_in(
            text_of(tracked.diagnostic.file),
            tracked.diagnostic.line,
            tracked.diagnostic.end_line,
        )
    ]
