"""Finds the statement over which lowering fails, by lowering parts of the kernel in forks.

The kernel's allocations and statements are put in the order of the text. The culprit is the last of
the shortest beginning that fails in the same way: in the same pass, with the same message or
signal. Then the loops around it are tried without their annotations, and if it does not fail by
itself, a second search finds the earlier statement that it conflicts with.
"""

import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import tirx

from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.ir.tree import Node, handle
from tld_compiler.frontends.tilelang.locate import trials
from tld_compiler.frontends.tilelang.locate.trials import Failure
from tld_compiler.frontends.tilelang.lower.attempt import Attempt
from tld_compiler.serving import process

_BUDGET_SECONDS = 60
_GRACE_SECONDS = 5  # the daemon waits this much longer, and more


class _Part(NamedTuple):
    """Of a kernel."""

    removed: set[int]
    plain_loop: int = 0  # the site of one that loses its annotations


class Culprit(NamedTuple):
    site: int = 0
    remarks: dict[int, str] = {}


def seconds_left() -> float:
    """Of the job's own time."""
    return signal.getitimer(signal.ITIMER_REAL)[0] or _BUDGET_SECONDS


class Search:
    def __init__(self, attempt: Attempt, failure: Failure, seconds: float | None = None) -> None:
        self._attempt = attempt
        self._failure = failure
        self._seconds = seconds
        self._deadline = time.monotonic() + min(_BUDGET_SECONDS, seconds_left() + _GRACE_SECONDS)
        written = attempt.written
        # The launch is the frame for all the rest.
        around = {ancestor for kernel in written.kernels for ancestor in kernel.ancestors()}
        self._statements = [
            node
            for node in written.nodes
            if node.site
            and node not in around
            and not isinstance(node.stmt, tirx.SBlock)
            and not (isinstance(node.stmt, tirx.Bind) and node.parent in around)
        ]
        self._allocations = [sites.site_of(buffer) for buffer in written.allocations]

    def run(self, suspect: int = 0) -> Culprit:
        """The site of a suspect is tried first."""
        try:
            return self._verdict(suspect)
        except TimeoutError:
            return Culprit()

    def _verdict(self, suspect: int) -> Culprit:
        order = [*self._allocations, *(node.site for node in self._statements)]
        likely = [order.index(suspect), order.index(suspect) + 1] if suspect in order else []
        count = _first(
            len(order), lambda ns: self._fail([_Part(set(order[n:])) for n in ns]), likely
        )
        if count <= len(self._allocations):
            return Culprit(order[count - 1] if count else 0)
        culprit = self._attempt.written.by_site[order[count - 1]]
        try:
            return self._explained(culprit, set(order[count:]))
        except TimeoutError:
            return Culprit(culprit.site)

    def _explained(self, culprit: Node, later: set[int]) -> Culprit:
        loops = [n.site for n in culprit.ancestors() if n.is_loop() and n.stmt.annotations]
        earlier = [n.site for n in self._statements if n.is_action and n.index < culprit.index]
        parts = [_Part(later | set(earlier)), *(_Part(later, loop) for loop in loops)]
        fails_alone, *fails_plain = self._fail(parts)
        for loop, fails in zip(loops, fails_plain, strict=True):
            if not fails:
                return Culprit(loop, {culprit.site: "it fails once this statement is in the loop"})
        if fails_alone or not earlier:
            return Culprit(culprit.site)

        def are_cured(counts: Sequence[int]) -> list[bool]:
            parts = [_Part(later | set(earlier[: count + 1])) for count in counts]
            return [not fails for fails in self._fail(parts)]

        partner = earlier[_first(len(earlier) - 1, are_cured)]
        return Culprit(culprit.site, {partner: "it fails only together with this statement"})

    def _fail(self, parts: list[_Part]) -> list[bool]:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        funcs = (_function_of(self._attempt.func, part) for part in parts)
        found = trials.failures_of(self._attempt, funcs, self._seconds, self._failure.step)
        return [failure == self._failure for failure in found]


def _first(
    count: int, hold: Callable[[Sequence[int]], list[bool]], likely: Sequence[int] = ()
) -> int:
    """The least number from which on something holds, as it does at `count`."""
    low, high = 0, count
    while low < high:
        ways = process.forks_at_once() + 1
        spread = {low + (high - low) * step // ways for step in range(1, ways)}
        numbers, likely = sorted({n for n in likely if n < high} or spread), ()
        for number, holds in zip(numbers, hold(numbers), strict=True):
            if holds:
                high = number
                break
            low = number + 1
    return low


def _function_of(whole: Any, part: _Part) -> Any:
    def edit(stmt: Any) -> Any:
        site = sites.site_of(stmt)
        if isinstance(stmt, tirx.SBlock):
            return _without_allocations(stmt, part.removed)
        if site in part.removed:
            return tirx.Evaluate(0)
        return trials.with_annotations(stmt, {}) if site == part.plain_loop != 0 else None

    return trials.edited(whole, edit)


def _without_allocations(block: Any, removed: set[int]) -> Any:
    kept = [buffer for buffer in block.alloc_buffers if sites.site_of(buffer) not in removed]
    gone = {handle(buffer.data) for buffer in block.alloc_buffers} - {
        handle(buffer.data) for buffer in kept
    }
    if not gone:
        return None

    def without_gone(value: Any) -> Any:
        """Layouts and initial values are annotations, in maps keyed by a buffer's pointer."""
        if not hasattr(value, "items"):
            return value
        return {k: v for k, v in value.items() if isinstance(k, str) or handle(k) not in gone}

    annotations = {name: without_gone(value) for name, value in block.annotations.items()}
    regions = (block.iter_vars, block.reads, block.writes)
    return tirx.SBlock(
        *regions, block.name_hint, block.body, block.init, kept, block.match_buffers, annotations
    )
