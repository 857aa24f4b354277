"""Pairs the kernels of two builds, and finds what differs."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tld._protocol.model import Diagnostic, KernelReport
from tld._protocol.requests import Report

_SASS_OFFSETS_AND_LINES = re.compile(r"/\*[0-9a-f]{4,}\*/ | *// line \d+$", re.MULTILINE)


@dataclass
class Change:
    """One specialization that was added, removed or changed."""

    before: KernelReport | None
    after: KernelReport | None
    patch: str = ""
    before_ms: float | None = None
    after_ms: float | None = None

    @property
    def kernel(self) -> KernelReport:
        return self.after or self.before  # type: ignore[return-value]

    @property
    def kind(self) -> str:
        return "added" if self.before is None else "removed" if self.after is None else "changed"


class Comparison(NamedTuple):
    """All that differs between two builds."""

    changed: list[Change]
    unchanged: int
    unchecked: int
    new_diagnostics: list[Diagnostic]
    mended_diagnostics: list[Diagnostic]


def compare(before: Report, after: Report) -> Comparison:
    changed, unchanged, unchecked = [], 0, 0
    for old, new in _pairs(before, after):
        first = None if old is None else before.kernels[old]
        second = None if new is None else after.kernels[new]
        if all(one is None or one.reason for one in (first, second)):
            unchecked += 1
        elif first and second and _outcome(first) == _outcome(second):
            unchanged += 1
        else:
            changed.append(Change(first, second, _patch(_text(before, old), _text(after, new))))
    new_ones, mended = _only_in(after, before), _only_in(before, after)
    return Comparison(changed, unchanged, unchecked, new_ones, mended)


def _pairs(before: Report, after: Report) -> Iterator[tuple[int | None, int | None]]:
    """Yields the indices of each specialization in the two reports, with None where it is absent.

    Those with equal arguments and targets are paired first, and the rest of a kernel's in order.
    """
    for kernel in dict.fromkeys((one.file, one.name) for one in after.kernels + before.kernels):
        olds, news = _indices_of(kernel, before), _indices_of(kernel, after)
        for new in list(news):
            same = [old for old in olds if _is_same_call(before.kernels[old], after.kernels[new])]
            if same:
                olds.remove(same[0])
                news.remove(new)
                yield same[0], new
        yield from itertools.zip_longest(olds, news)


def _indices_of(kernel: tuple[str, str], report: Report) -> list[int]:
    return [index for index, one in enumerate(report.kernels) if (one.file, one.name) == kernel]


def _is_same_call(old: KernelReport, new: KernelReport) -> bool:
    return old.args == new.args and old.target == new.target


def _outcome(report: KernelReport) -> object:
    """Returns what must be equal for a specialization to count as unchanged."""
    launches = [launch._replace(site=0) for launch in report.launches]
    return report.code, launches, report.error


def _text(report: Report, index: int | None) -> str:
    """Returns a kernel's text without SASS's offsets and lines, which any edit shifts."""
    return (
        _SASS_OFFSETS_AND_LINES.sub("", report.texts[index])
        if report.texts and index is not None
        else ""
    )


def _patch(before: str, after: str) -> str:
    rows = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="")
    without_file_names = itertools.islice(rows, 2, None)
    return "\n".join(without_file_names)


def _only_in(report: Report, other: Report) -> list[Diagnostic]:
    """Returns the diagnostics that `other` lacks, compared by their words since lines move.

    They are compared by their words, as lines move.
    """

    def gist(found: Diagnostic) -> object:
        return found.file, found.kernel, found.code, re.sub(r"\d[\d,.]*", "", found.message)

    theirs, own = Counter(map(gist, other.diagnostics)), []
    for found in report.diagnostics:
        theirs[gist(found)] -= 1
        if theirs[gist(found)] < 0:
            own.append(found)
    return own
