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

    @property
    def breaks(self) -> bool:
        """Says whether it fails now, and did not before."""
        had_failed = self.before is not None and self.before.status == "failed"
        return self.after is not None and self.after.status == "failed" and not had_failed


class Comparison(NamedTuple):
    """All that differs between two builds."""

    changed: list[Change]
    unchanged: int
    unchecked: int
    new_diagnostics: list[Diagnostic]
    mended_diagnostics: list[Diagnostic]


def compare(before: Report, after: Report) -> Comparison:
    changed, unchanged, unchecked = [], 0, 0
    lost = []  # the earlier specializations that now fail, or are not checked at all
    for old, new in _pairs(before, after):
        first = None if old is None else before.kernels[old]
        second = None if new is None else after.kernels[new]
        if first and not _works(second):
            lost.append(first)
        if all(one is None or one.reason for one in (first, second)):
            unchecked += 1
        elif first and second and _outcome(first) == _outcome(second):
            unchanged += 1
        else:
            changed.append(Change(first, second, _patch(_text(before, old), _text(after, new))))
    mended = [found for found in _only_in(before, after) if not _is_hidden(found, lost, after)]
    return Comparison(changed, unchanged, unchecked, _only_in(after, before), mended)


def _works(kernel: KernelReport | None) -> bool:
    return kernel is not None and kernel.status not in ("failed", "unspecialized")


def _is_hidden(found: Diagnostic, lost: list[KernelReport], after: Report) -> bool:
    """Returns whether a diagnostic is gone only because the build no longer gets as far."""
    if found.kernel:
        return any((one.name, one.args) == (found.kernel, found.args) for one in lost)
    return any(one.file == found.file and one.code == "syntax" for one in after.diagnostics)


def _pairs(before: Report, after: Report) -> Iterator[tuple[int | None, int | None]]:
    """Yields the indices of each specialization in the two reports, with None where it is absent.

    Two that take different tensors are paired only if they come from the same call. Otherwise
    their figures would differ even though the kernel does not.
    """
    all_olds, all_news = _indices_by_kernel(before), _indices_by_kernel(after)
    for kernel in all_news | all_olds:
        olds, news = all_olds.get(kernel, []), all_news.get(kernel, [])
        for is_match in (_has_same_arguments, _is_same_call, _takes_same_tensors, _either_fails):
            for new in list(news):
                later = after.kernels[new]
                alike = {
                    old: len(before.kernels[old].args.items() & later.args.items())
                    for old in olds
                    if _may_share_target(before.kernels[old], later)
                    and is_match(before.kernels[old], later)
                }
                if alike:
                    nearest = max(alike, key=alike.__getitem__)
                    olds.remove(nearest)
                    news.remove(new)
                    yield nearest, new
        yield from ((old, None) for old in olds)
        yield from ((None, new) for new in news)


def _indices_by_kernel(report: Report) -> dict[tuple[str, str], list[int]]:
    indices: dict[tuple[str, str], list[int]] = {}
    for index, one in enumerate(report.kernels):
        indices.setdefault((one.file, one.name), []).append(index)
    return indices


def _may_share_target(old: KernelReport, new: KernelReport) -> bool:
    """Compares targets. A specialization that failed before it had any TIR has none."""
    return old.target == new.target or not (old.target and new.target)


def _has_same_arguments(old: KernelReport, new: KernelReport) -> bool:
    return old.args == new.args


def _is_same_call(old: KernelReport, new: KernelReport) -> bool:
    return old.call == new.call


def _takes_same_tensors(old: KernelReport, new: KernelReport) -> bool:
    return old.tensors == new.tensors != ""


def _either_fails(old: KernelReport, new: KernelReport) -> bool:
    """Returns whether one of the two has not lowered, and so has no figures to mislead."""
    return not (old.tensors and new.tensors)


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
    """Returns the diagnostics that `other` lacks, compared by their words since lines move."""

    def gist(found: Diagnostic) -> object:
        return found.file, found.kernel, found.code, re.sub(r"\d[\d,.]*", "", found.message)

    theirs, own = Counter(map(gist, other.diagnostics)), []
    for found in report.diagnostics:
        theirs[gist(found)] -= 1
        if theirs[gist(found)] < 0:
            own.append(found)
    return own
