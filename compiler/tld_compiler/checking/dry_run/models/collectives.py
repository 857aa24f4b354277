"""What threads compute together: shuffles, votes, reductions and scans."""

import re
from collections.abc import Callable, Generator
from typing import Any

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, number, pointer
from tld_compiler.checking.dry_run.machine.barriers import WARP
from tld_compiler.checking.dry_run.machine.crews import Crew, Wait
from tld_compiler.checking.dry_run.machine.memories import SharedMemory
from tld_compiler.checking.dry_run.models.registry import models, models_waiting
from tld_compiler.checking.dry_run.models.synchronization import gather
from tld_compiler.checking.dry_run.terms import Term
from tld_compiler.checking.dry_run.values import OPAQUE, Value

# The source lane within a segment, from a thread's own and the call's operand.
_SOURCES: dict[str, Callable[[Any, Any, int], Any]] = {
    "xor": lambda lane, operand, width: lane ^ operand,
    "down": lambda lane, operand, width: lane + operand,
    "up": lambda lane, operand, width: lane - operand,
    "": lambda lane, operand, width: operand % width,
}
_SHUFFLES = ("shfl_{}_sync", "__shfl_{}_sync", "tvm_warp_shuffle_{}", "tl::shfl_{}_sync")


def _from_threads(crew: Crew, value: Value, sources: Value) -> Value:
    """Each thread gets the value of another. One that takes no part gives nothing sure."""
    if values.is_uniform(value) or value.shape[-1] == 1:
        return value
    places = numpy.searchsorted(crew.threads, sources).clip(max=len(crew.threads) - 1)
    is_there = crew.threads[places] == sources
    if crew.mask is not None:
        is_there = (is_there & crew.mask[places]) | ~crew.mask
    moved = value[..., places]
    return moved if is_there.all() else numpy.where(is_there, moved, OPAQUE)


@models(
    *(
        form.format(way).replace("_" * 2 + "sync", "_sync").rstrip("_")
        for form in _SHUFFLES
        for way in _SOURCES
    )
)
def _shuffle(crew: Crew, call: Term, mask: Term, value: Term, operand: Term, *rest: Term) -> Value:
    way = next(way for way in _SOURCES if way in call.callee)
    width, stated = number(crew, rest[0]) if rest else WARP, evaluate(crew, operand)
    lanes = crew.threads % width
    wanted = _SOURCES[way](lanes, values.as_integers(stated), width)
    wanted = numpy.where((wanted >= 0) & (wanted < width), wanted, lanes)
    moved = _from_threads(crew, evaluate(crew, value), crew.threads - lanes + wanted)
    return values.no_surer_than(moved, stated)


def _reduced(
    crew: Crew, value: Value, operation: str, threads: int, scale: int, first: int
) -> Value:
    """Over groups of `threads // scale` that are `scale` apart, counted from thread `first`."""
    combine = {"sum": numpy.add, "max": values.larger, "min": values.smaller}.get(operation)
    if combine is None:
        return OPAQUE
    while (threads := threads // 2) >= scale:
        partners = (crew.threads - first ^ threads) + first
        value = combine(value, _from_threads(crew, value, partners))
    return value


@models(*(f"warp_reduce_{name}" for name in ("sum", "max", "min", "bitand", "bitor")))
def _warp_reduce(crew: Crew, call: Term, value: Term) -> Value:
    return _reduced(crew, evaluate(crew, value), call.callee.rpartition("_")[2], WARP, 1, 0)


@models_waiting("tl::AllReduce")
def _all_reduce(
    crew: Crew, call: Term, value: Term, *scratch: Term
) -> Generator[Wait, None, Value]:
    """Across warps it goes through a scratch buffer, which it writes between two barriers."""
    operation, *numbers = re.match(
        r".*?<(?:tl::)?(\w{3})\w*, (\d+), (\d+)(?:, (\d+))?", call.callee
    ).groups("0")  # type: ignore[union-attr]
    threads, scale, first = map(int, numbers)
    if threads > WARP and threads > scale:
        named = re.search(r"NamedBarrier<(\d+)>", call.callee)
        for phase in (1, 2):
            yield from gather(crew, phase if named else 0, int(named[1]) if named else None)
    if not call.callee.endswith("run_batch"):
        return _reduced(crew, evaluate(crew, value), operation.lower(), threads, scale, first)
    at = pointer(crew, value)
    count = int(re.findall(r"\d+", call.callee)[-2])
    if at.memory is not None:
        rows = at.memory.read_rows(crew, at, at.bits, count)
        rows = [_reduced(crew, row, operation.lower(), threads, scale, first) for row in rows]
        at.memory.write_rows(crew, at, at.bits, rows)
    return OPAQUE


@models("tl::CumSum1D", "tl::CumSum2D", "tl::CumMax1D", "tl::CumMax2D")
def _scan(crew: Crew, call: Term, source: Term, destination: Term, *sizes: Term) -> None:
    """Which warp takes which line is not followed, so neither are races on these buffers."""
    at = pointer(crew, destination)
    if isinstance(at.memory, SharedMemory):
        count = number(crew, sizes[0]) * (number(crew, sizes[-1]) if len(sizes) > 1 else 1)
        at.memory.forget_span(at, count * at.bits)
    elif at.memory is not None:
        at.memory.forget()


@models("tl::Any", "tl::All")
def _any_or_all(crew: Crew, call: Term, start: Term, count: Term) -> Value:
    at = pointer(crew, start)
    if at.memory is None:
        return OPAQUE
    element = call.element._replace(bits=at.bits)
    held = at.memory.read(crew, at, element, number(crew, count))
    combine = values.larger if "Any" in call.callee else values.smaller
    result, *others = values.rows_of(held, number(crew, count))
    for row in others:
        result = combine(result, row)
    return result
