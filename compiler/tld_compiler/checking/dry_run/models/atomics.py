"""Models atomics. What they return depends on the order of threads, and so is unknown."""

import re

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, pointer
from tld_compiler.checking.dry_run.machine.memories import Memory
from tld_compiler.checking.dry_run.machine.warp_sets import Pointer, WarpSet
from tld_compiler.checking.dry_run.models.registry import models
from tld_compiler.checking.dry_run.tir import Node, float_type
from tld_compiler.checking.dry_run.values import UNKNOWN, Value

_UPDATES = ("add", "addx2", "addx4", "max", "min", "or")


@models(*(f"atomic_{update}{result}_elem_op" for update in _UPDATES for result in ("", "_ret")))
@models("AtomicAdd", "AtomicAddx2", "AtomicAddx4", "AtomicMax", "AtomicMin", "atomicAdd")
def _update(warp_set: WarpSet, call: Node, target: Node, operand: Node, *_: Node) -> Value:
    at, value = pointer(warp_set, target), evaluate(warp_set, operand)
    count = int(lanes[1]) if (lanes := re.search(r"x(\d)", call.callee)) else 1
    element = float_type(at.bits)
    if isinstance(value, Pointer):
        value = value.memory.read(warp_set, value, element, count) if value.memory else UNKNOWN
    if isinstance(at.memory, Memory):
        # Only garbage needs to be carried on, and any sum does that.
        at.memory.write(warp_set, at, element, count, values.as_data(value), is_atomic=True)
    elif at.memory is not None:
        at.memory.forget()
    if "ret" in call.callee and at.memory is not None and at.memory.is_shared:
        warp_set.gap("what depends on the result of an atomic")
    return UNKNOWN


@models("atomic_load_elem_op", "atomic_store_elem_op")
def _flag(warp_set: WarpSet, call: Node, target: Node, *_: Node) -> Value:
    """Models an atomic load or store, through which threads may order each other."""
    at = pointer(warp_set, target)
    if at.memory is not None:
        at.memory.forget()
    if at.memory is None or at.memory.is_shared:
        warp_set.give_up_ordering("a flag in shared memory")
    return UNKNOWN
