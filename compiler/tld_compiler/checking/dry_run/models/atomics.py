"""Models atomics: updates, counters, and the flags through which threads order each other."""

import re
from collections.abc import Sequence

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, pointer, wrapped
from tld_compiler.checking.dry_run.machine.clocks import WARP
from tld_compiler.checking.dry_run.machine.memories import Memory
from tld_compiler.checking.dry_run.machine.warp_sets import Flag, Pointer, WarpSet
from tld_compiler.checking.dry_run.models.registry import models
from tld_compiler.checking.dry_run.tir import Node, constant, float_type
from tld_compiler.checking.dry_run.values import UNKNOWN, Value

_UPDATES = ("add", "addx2", "addx4", "max", "min", "or")
# The values of `cuda::memory_order`.
_RELAXED, _CONSUME, _ACQUIRE, _RELEASE, _ACQ_REL, _SEQ_CST = range(6)


@models(*(f"atomic_{update}{result}_elem_op" for update in _UPDATES for result in ("", "_ret")))
@models("AtomicAdd", "AtomicAddx2", "AtomicAddx4", "AtomicMax", "AtomicMin", "atomicAdd")
def _update(warp_set: WarpSet, call: Node, target: Node, operand: Node, *order: Node) -> Value:
    at, value = pointer(warp_set, target), evaluate(warp_set, operand)
    count = int(lanes[1]) if (lanes := re.search(r"x(\d)", call.callee)) else 1
    element = float_type(at.bits)
    if isinstance(value, Pointer):
        value = value.memory.read(warp_set, value, element, count) if value.memory else UNKNOWN
    result = UNKNOWN
    if isinstance(at.memory, Memory):
        _order_through(warp_set, at, order, writes=True, reads=call.data_type.is_integer)
        if counted := _advance_counters(warp_set, call, at, value):
            result, value = counted
        else:  # only garbage needs to be carried on, and any sum does that
            value = values.as_data(value)
        at.memory.write(warp_set, at, element, count, value, is_atomic=True)
    elif at.memory is not None:
        at.memory.forget()
    if "ret" in call.callee and not values.is_exact(result):
        warp_set.gap("what depends on the result of an atomic")
    return result


def _advance_counters(
    warp_set: WarpSet, call: Node, at: Pointer, amount: Value
) -> tuple[Value, Value] | None:
    """Follows an atomic add to exact integers, with the threads in the order of their numbers.

    Returns what each thread gets back, and the sum that all threads add to its counter. A GPU may
    take that order, so a fault that follows from it is real. Returns None if a value is not exact,
    or if a thread might wait for blocks that are not run.
    """
    if call.callee != "atomic_add_ret_elem_op" or warp_set.block.kernel.may_spin:
        return None
    if warp_set.dependence or not (values.is_exact(amount) and values.is_exact(at.offset)):
        return None
    before = at.memory.read(warp_set, at, call.data_type, 1, is_request=False, is_atomic=True)
    if not values.is_exact(before):
        return None
    offsets, amounts = warp_set.of_active(at.offset), warp_set.of_active(amount)
    earlier, totals = numpy.zeros_like(offsets), numpy.zeros_like(offsets)
    for offset in numpy.unique(offsets):
        sharing = offsets == offset
        sums = numpy.cumsum(amounts[sharing])
        earlier[sharing], totals[sharing] = sums - amounts[sharing], sums[-1]
    return wrapped(before + warp_set.to_all(earlier), call.data_type), warp_set.to_all(totals)


@models("atomic_load_elem_op", "atomic_store_elem_op")
def _flag(warp_set: WarpSet, call: Node, target: Node, *rest: Node) -> Value:
    """Models an atomic load or store, through which threads may order each other."""
    at, is_store = pointer(warp_set, target), "store" in call.callee
    if at.memory is not None:
        at.memory.forget()
    if at.memory is None or at.memory.is_shared:
        warp_set.give_up_ordering("a flag in shared memory")
    else:
        order = rest[1:] if is_store else rest  # a store's value comes first
        _order_through(warp_set, at, order, writes=is_store, reads=not is_store)
        warp_set.gap(f"the values in `{at.name}`, which holds flags")
    return UNKNOWN


def _order_through(
    warp_set: WarpSet, at: Pointer, order: Sequence[Node], writes: bool, reads: bool
) -> None:
    """Orders warps by an atomic's memory order, or by a fence that may stand beside it.

    The values of flags are not followed. An acquire is taken to see every earlier release through
    the same memory, which can hide a race but never makes one up.
    """
    stated = constant(order[0]) if order else _RELAXED
    if stated is None or warp_set.block.kernel.has_fence:
        stated = _SEQ_CST
    flag = warp_set.block.flags.setdefault(at.memory, Flag())
    if writes and stated in (_RELEASE, _ACQ_REL, _SEQ_CST):
        _release(warp_set, flag, at.name)
    if reads and stated in (_CONSUME, _ACQUIRE, _ACQ_REL, _SEQ_CST):
        _acquire(warp_set, flag, at.name)


def _release(warp_set: WarpSet, flag: Flag, name: str) -> None:
    block, warps = warp_set.block, warp_set.active_warps()
    is_late = any(not block.clocks.have_seen(warps, one).all() for one in flag.acquires.values())
    if is_late and flag.before_acquires and block.clocks.are_reliable:
        # Another warp may have spun until this release, and the dry run has let it go on.
        block.observations.retract_since(flag.before_acquires)
        warp_set.give_up_ordering(f"a wait for another warp's release of `{name}`")
    flag.released = numpy.maximum(flag.released, block.clocks.release(warps))


def _acquire(warp_set: WarpSet, flag: Flag, name: str) -> None:
    block, warps = warp_set.block, warp_set.active_warps()
    stamps = block.clocks.stamps(warp_set.access(name), numpy.array(warps) * WARP)
    flag.acquires |= zip(warps, stamps.tolist(), strict=True)
    flag.before_acquires = flag.before_acquires or block.observations.checkpoint()
    block.clocks.acquire(warps, flag.released)
