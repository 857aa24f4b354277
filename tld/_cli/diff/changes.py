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

_OF_SASS_ROWS = re.compile(r"/\*[0-9a-f]{4,}\*/ | *// line \d+$", re.MULTILINE)


@dataclass
class Change:
    before: KernelReport | None
    after: KernelReport | None
    patch: str = ""
    times: tuple[float | None, float | None] = (None, None)  # in milliseconds

    @property
    def kernel(self) -> KernelReport:
        return self.after or self.before  # type: ignore[return-value]

    @property
    def kind(self) -> str:
        return "added" if self.before is None else "removed" if self.after is None else "changed"


class Comparison(NamedTuple):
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
    """Indices. Equal arguments go together; the rest of a kernel's go in their order."""
    groups: dict[object, tuple[list[int], list[int]]] = {}
    for side, report in ((1, after), (0, before)):
        for index, kernel in enumerate(report.kernels):
            groups.setdefault((kernel.file, kernel.name), ([], []))[side].append(index)
    for olds, news in groups.values():
        for new in list(news):
            wanted = after.kernels[new].args, after.kernels[new].target
            same = (
                old
                for old in olds
                if (before.kernels[old].args, before.kernels[old].target) == wanted
            )
            if (old := next(same, None)) is not None:
                olds.remove(old)
                news.remove(new)
                yield old, new
        yield from itertools.zip_longest(olds, news)


def _outcome(report: KernelReport) -> object:
    launches = [launch._replace(site=0) for launch in report.launches]
    return report.code, launches, report.error


def _text(report: Report, index: int | None) -> str:
    """Without SASS's offsets and lines, which one more instruction would all change."""
    return _OF_SASS_ROWS.sub("", report.texts[index]) if report.texts and index is not None else ""


def _patch(before: str, after: str) -> str:
    rows = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="")
    return "\n".join(list(rows)[2:])


def _only_in(report: Report, other: Report) -> list[Diagnostic]:
    """Lines move, so a diagnostic is known by what it says."""

    def gist(found: Diagnostic) -> object:
        return found.file, found.kernel, found.code, re.sub(r"\d[\d,.]*", "", found.message)

    theirs, own = Counter(map(gist, other.diagnostics)), []
    for found in report.diagnostics:
        theirs[gist(found)] -= 1
        if theirs[gist(found)] < 0:
            own.append(found)
    return own
