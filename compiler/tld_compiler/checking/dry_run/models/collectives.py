"""Models what threads compute together: shuffles, votes, reductions and scans."""

import re
from collections.abc import Callable, Generator
from typing import Any

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, pointer, uniform_int
from tld_compiler.checking.dry_run.machine import faults
from tld_compiler.checking.dry_run.machine.clocks import WARP
from tld_compiler.checking.dry_run.machine.memories import SharedMemory
from tld_compiler.checking.dry_run.machine.warp_sets import Wait, WarpSet
from tld_compiler.checking.dry_run.models.registry import models, models_blocking
from tld_compiler.checking.dry_run.models.synchronization import arrive_at_barrier
from tld_compiler.checking.dry_run.tir import Node, constant
from tld_compiler.checking.dry_run.values import UNKNOWN, Value

# For each kind of shuffle, the lane that a thread reads from.
_SOURCES: dict[str, Callable[[Any, Any, Any, int], Any]] = {
    "_xor": lambda lane, operand, first, width: lane ^ operand,
    "_down": lambda lane, operand, first, width: lane + operand,
    "_up": lambda lane, operand, first, width: lane - operand,
    "": lambda lane, operand, first, width: first + operand % width,
}
_WIDTHS = (1, 2, 4, 8, 16, 32)
_FULL_MASKS = (0xFFFFFFFF, -1)
_SHUFFLES = ("shfl{}_sync", "__shfl{}_sync", "tvm_warp_shuffle{}", "tl::shfl{}_sync")


def _from_threads(warp_set: WarpSet, value: Value, sources: Value) -> Value:
    """Gives each thread the value of its source thread, or an unknown one if that is inactive."""
    if values.is_uniform(value) or value.shape[-1] == 1:
        return value
    places = numpy.searchsorted(warp_set.threads, sources).clip(max=len(warp_set.threads) - 1)
    is_there = warp_set.threads[places] == sources
    if warp_set.mask is not None:
        is_there = (is_there & warp_set.mask[places]) | ~warp_set.mask
    moved = value[..., places]
    return moved if is_there.all() else numpy.where(is_there, moved, UNKNOWN)


@models(*(form.format(way) for form in _SHUFFLES for way in _SOURCES))
def _shuffle(
    warp_set: WarpSet, call: Node, mask: Node, value: Node, operand: Node, *rest: Node
) -> Value:
    way = next(way for way in _SOURCES if way in call.callee)
    width = uniform_int(warp_set, rest[0]) if rest else WARP
    if not _is_valid_shuffle(warp_set, value, operand, width):
        return UNKNOWN
    stated, lanes = evaluate(warp_set, operand), warp_set.threads % WARP
    first = lanes - lanes % width  # of each lane's segment
    sources = _SOURCES[way](lanes, values.as_integers(stated) % WARP, first, width)
    # A lane keeps its own value if its source is outside its segment. XOR may reach earlier ones.
    is_inside = (sources < first + width) & (sources >= (0 if way == "_xor" else first))
    sources = warp_set.threads - lanes + numpy.where(is_inside, sources, lanes)
    moved = _from_threads(warp_set, evaluate(warp_set, value), sources)
    return values.with_uncertainty_of(moved, stated)


def _is_valid_shuffle(warp_set: WarpSet, value: Node, lane: Node, width: int) -> bool:
    """Reports a shuffle whose arguments are in CUDA's order, or whose width is not allowed."""
    literal = constant(value.value if value.kind == "Cast" else value)
    if literal is not None and (literal in _FULL_MASKS or not lane.data_type.is_integer):
        message = f"this shuffles the constant {literal & 0xFFFFFFFF:#x}, with a width of {width}"
        fix = "the mask is no longer first; write `T.shfl_sync(value, lane, mask=...)` and the like"
    elif width not in _WIDTHS:
        message = f"a shuffle's width must be a power of 2 up to {WARP}, and this one is {width}"
        fix = "leave `width` out to shuffle among all the lanes of a warp"
    else:
        return True
    faults.invalid_operand(warp_set, message, fix)
    return False


def _reduced(
    warp_set: WarpSet, value: Value, operation: str, threads: int, scale: int, first: int
) -> Value:
    """Reduces by butterfly over groups of `threads // scale` threads that are `scale` apart.

    Groups are counted from the thread `first`.
    """
    combine = {"sum": numpy.add, "max": values.larger, "min": values.smaller}.get(operation)
    if combine is None:
        return UNKNOWN
    while (threads := threads // 2) >= scale:
        partners = (warp_set.threads - first ^ threads) + first
        value = combine(value, _from_threads(warp_set, value, partners))
    return value


@models(*(f"warp_reduce_{name}" for name in ("sum", "max", "min", "bitand", "bitor")))
def _warp_reduce(warp_set: WarpSet, call: Node, value: Node) -> Value:
    return _reduced(warp_set, evaluate(warp_set, value), call.callee.rpartition("_")[2], WARP, 1, 0)


@models_blocking("tl::AllReduce")
def _all_reduce(
    warp_set: WarpSet, call: Node, value: Node, *scratch: Node
) -> Generator[Wait, None, Value]:
    """Models `tl::AllReduce`, which passes two barriers if it spans several warps."""
    operation, *numbers = re.match(
        r".*?<(?:tl::)?(\w{3})\w*, (\d+), (\d+)(?:, (\d+))?", call.callee
    ).groups("0")  # type: ignore[union-attr]
    threads, scale, first = map(int, numbers)
    if threads > WARP and threads > scale:
        named = re.search(r"NamedBarrier<(\d+)>", call.callee)
        for phase in (1, 2):
            yield from arrive_at_barrier(
                warp_set, phase if named else 0, int(named[1]) if named else None
            )
    if not call.callee.endswith("run_batch"):
        return _reduced(
            warp_set, evaluate(warp_set, value), operation.lower(), threads, scale, first
        )
    at = pointer(warp_set, value)
    count = int(re.findall(r"\d+", call.callee)[-2])
    if at.memory is not None:
        rows = at.memory.read_rows(warp_set, at, at.bits, count)
        rows = [_reduced(warp_set, row, operation.lower(), threads, scale, first) for row in rows]
        at.memory.write_rows(warp_set, at, at.bits, rows)
    return UNKNOWN


@models("tl::CumSum1D", "tl::CumSum2D", "tl::CumMax1D", "tl::CumMax2D")
def _scan(warp_set: WarpSet, call: Node, source: Node, destination: Node, *sizes: Node) -> None:
    """Marks a scan's result as written.

    Which warp takes which row is not followed, so races on its buffers are not either.
    """
    at = pointer(warp_set, destination)
    warp_set.gap(f"races on `{at.name}` around a scan")
    if isinstance(at.memory, SharedMemory):
        count = uniform_int(warp_set, sizes[0]) * (
            uniform_int(warp_set, sizes[-1]) if len(sizes) > 1 else 1
        )
        at.memory.forget_span(at, count * at.bits)
    elif at.memory is not None:
        at.memory.forget()


@models("tl::Any", "tl::All")
def _any_or_all(warp_set: WarpSet, call: Node, start: Node, count: Node) -> Value:
    at = pointer(warp_set, start)
    if at.memory is None:
        return UNKNOWN
    element = call.data_type._replace(bits=at.bits)
    held = at.memory.read(warp_set, at, element, uniform_int(warp_set, count))
    combine = values.larger if "Any" in call.callee else values.smaller
    result, *others = values.rows_of(held, uniform_int(warp_set, count))
    for row in others:
        result = combine(result, row)
    return result
