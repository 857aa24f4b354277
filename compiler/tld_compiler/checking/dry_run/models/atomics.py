"""Atomic updates. What they return depends on the order of threads, and is not followed."""

import re

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, pointer
from tld_compiler.checking.dry_run.machine.crews import Crew, Pointer
from tld_compiler.checking.dry_run.machine.memories import Memory
from tld_compiler.checking.dry_run.models.registry import models
from tld_compiler.checking.dry_run.terms import Element, Term
from tld_compiler.checking.dry_run.values import OPAQUE, Value

_UPDATES = ("add", "addx2", "addx4", "max", "min", "or")


@models(*(f"atomic_{update}{result}_elem_op" for update in _UPDATES for result in ("", "_ret")))
@models("AtomicAdd", "AtomicAddx2", "AtomicAddx4", "AtomicMax", "AtomicMin", "atomicAdd")
def _update(crew: Crew, call: Term, target: Term, operand: Term, *_: Term) -> Value:
    at, value = pointer(crew, target), evaluate(crew, operand)
    count = int(lanes[1]) if (lanes := re.search(r"x(\d)", call.callee)) else 1
    element = Element(at.bits, 1, is_integer=False, is_unsigned=False)
    if isinstance(value, Pointer):
        value = value.memory.read(crew, value, element, count) if value.memory else OPAQUE
    if isinstance(at.memory, Memory):
        # Only garbage needs to be carried on, and any sum does that.
        at.memory.write(crew, at, element, count, values.as_data(value), is_atomic=True)
    elif at.memory is not None:
        at.memory.forget()
    if "ret" in call.callee and at.memory is not None and at.memory.is_shared:
        crew.block.found.gap("what depends on the result of an atomic")
    return OPAQUE


@models("atomic_load_elem_op", "atomic_store_elem_op")
def _flag(crew: Crew, call: Term, target: Term, *_: Term) -> Value:
    """Threads may order each other through such a flag."""
    at = pointer(crew, target)
    if at.memory is not None:
        at.memory.forget()
    if at.memory is None or at.memory.is_shared:
        crew.block.lose_order("a flag in shared memory")
    return OPAQUE
