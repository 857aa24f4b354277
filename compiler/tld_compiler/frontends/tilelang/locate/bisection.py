"""Finds the statement over which lowering fails, by lowering parts of the kernel in forks.

The kernel's allocations and statements are put in the order of the text. The one at fault ends the
shortest prefix that fails in the same way: in the same pass, with the same message or signal. Then
the loops around it are tried without their annotations, and if it does not fail by itself, a second
search finds the earlier statement that it conflicts with.
"""

import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import tirx

from tld_compiler.frontends.interface import ToolchainError
from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.ir.tree import Node, handle
from tld_compiler.frontends.tilelang.locate import trials
from tld_compiler.frontends.tilelang.locate.trials import Failure
from tld_compiler.frontends.tilelang.lower.attempt import Attempt
from tld_compiler.serving import process

_BUDGET_SECONDS = 60
_GRACE_SECONDS = 5  # the daemon waits this much longer, and more


class _Variant(NamedTuple):
    """Describes the kernel with some of its statements and allocations removed."""

    removed: set[int]
    plain_loop: int = 0  # the site of a loop that loses its annotations


class Location(NamedTuple):
    """Holds the site that is at fault, and remarks on other sites that are involved."""

    site: int = 0
    remarks: dict[int, str] = {}


def seconds_left() -> float:
    """Returns how much of the job's own time is left."""
    return signal.getitimer(signal.ITIMER_REAL)[0] or _BUDGET_SECONDS


class Search:
    """Searches one failed lowering for the statement at fault."""

    def __init__(self, attempt: Attempt, failure: Failure, seconds: float | None = None) -> None:
        self._attempt = attempt
        self._failure = failure
        self._seconds = seconds
        self._deadline = time.monotonic() + min(_BUDGET_SECONDS, seconds_left() + _GRACE_SECONDS)
        written = attempt.written
        # The statements around a launch always stay, since the rest needs them.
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

    def run(self, suspect: int = 0) -> Location:
        """Returns the location of the fault, which is empty if time runs out.

        Tries `suspect` first.
        """
        try:
            return self._bisect(suspect)
        except TimeoutError:
            return Location()

    def _bisect(self, suspect: int) -> Location:
        order = [*self._allocations, *(node.site for node in self._statements)]
        likely = [order.index(suspect), order.index(suspect) + 1] if suspect in order else []
        count = _first_true(
            len(order), lambda ns: self._fail_alike([_Variant(set(order[n:])) for n in ns]), likely
        )
        if count <= len(self._allocations):
            return Location(order[count - 1] if count else 0)
        faulty = self._attempt.written.by_site[order[count - 1]]
        try:
            return self._narrow_down(faulty, set(order[count:]))
        except TimeoutError:
            return Location(faulty.site)

    def _narrow_down(self, faulty: Node, later: set[int]) -> Location:
        """Finds the annotated loop or the earlier statement that the failure also needs, if any."""
        loops = [n.site for n in faulty.ancestors() if n.is_loop() and n.stmt.annotations]
        earlier = [n.site for n in self._statements if n.is_action and n.index < faulty.index]
        variants = [_Variant(later | set(earlier)), *(_Variant(later, loop) for loop in loops)]
        fails_alone, *fails_plain = self._fail_alike(variants)
        for loop, fails in zip(loops, fails_plain, strict=True):
            if not fails:
                return Location(loop, {faulty.site: "it fails once this statement is in the loop"})
        if fails_alone or not earlier:
            return Location(faulty.site)

        def are_fixed(counts: Sequence[int]) -> list[bool]:
            variants = [_Variant(later | set(earlier[: count + 1])) for count in counts]
            return [not fails for fails in self._fail_alike(variants)]

        partner = earlier[_first_true(len(earlier) - 1, are_fixed)]
        return Location(faulty.site, {partner: "it fails only together with this statement"})

    def _fail_alike(self, variants: list[_Variant]) -> list[bool]:
        """Lowers each variant, and says whether it fails in the same way as the whole kernel."""
        if time.monotonic() > self._deadline:
            raise TimeoutError
        funcs = (_function_of(self._attempt.func, variant) for variant in variants)
        found = trials.failures_of(self._attempt, funcs, self._seconds, self._failure.step)
        if self._attempt.error and any(
            one and one.cause == trials.MACHINE_FAILURE for one in found
        ):
            # The search would go astray, and its result would be stored.
            raise ToolchainError("a lowering that looks for an error's line ran out of resources")
        return [failure == self._failure for failure in found]


def _first_true(
    count: int, hold: Callable[[Sequence[int]], list[bool]], likely: Sequence[int] = ()
) -> int:
    """Returns the least number for which a monotonic predicate holds, as it does at `count`.

    `hold` tests several numbers at once. Those in `likely` are tested first.
    """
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


def _function_of(whole: Any, variant: _Variant) -> Any:
    def edit(stmt: Any) -> Any:
        site = sites.site_of(stmt)
        if isinstance(stmt, tirx.SBlock):
            return _without_allocations(stmt, variant.removed)
        if site in variant.removed:
            return tirx.Evaluate(0)
        return trials.with_annotations(stmt, {}) if site == variant.plain_loop != 0 else None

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
