"""Executes statements.

A statement that may have to wait for other warp sets runs as a generator, which yields each wait to
the scheduler in blocks.py.
"""

from collections.abc import Callable

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import (
    MODELS,
    address,
    evaluate,
    uniform_int,
    without_model,
)
from tld_compiler.checking.dry_run.machine.clocks import WARP
from tld_compiler.checking.dry_run.machine.memories import Memory, SharedMemory
from tld_compiler.checking.dry_run.machine.registers import Registers
from tld_compiler.checking.dry_run.machine.warp_sets import (
    BROKEN,
    CONTINUED,
    RETURNED,
    Pointer,
    Waits,
    WarpSet,
)
from tld_compiler.checking.dry_run.tir import Node
from tld_compiler.checking.dry_run.values import Dependence, Value

BLOCKING_MODELS: dict[str, Callable[..., Waits]] = {}  # like `MODELS`, for calls that may block
_LEAVING = {
    **dict.fromkeys(("thread_return", "ret"), RETURNED),
    **dict.fromkeys(("break_loop", "loop_break"), BROKEN),
    "continue_loop": CONTINUED,
}
# Parts of the names of intrinsics that synchronize.
_SYNCHRONIZING = ("storage_sync", "barrier", "syncthreads", "AllReduce", "_wait", "commit")
_LONGEST_WHOLE_LOOP = 512
_MOST_DATA_DEPENDENT_TRIPS = 8


class OutOfSteps(Exception):
    """Raised when a launch has used up its budget of statements."""


def run(warp_set: WarpSet, statement: Node) -> Waits:
    """Executes a statement or a sequence in the active threads of a warp set."""
    steps = statement.seq or (statement,)
    observations = warp_set.block.observations
    observations.steps += len(steps)
    if observations.steps > warp_set.block.most_steps:
        raise OutOfSteps
    for step in steps:
        warp_set.site = step.site
        for call in _blocking_calls(step):
            model = BLOCKING_MODELS[call.intrinsic]
            result = yield from model(warp_set, call, *call.arguments)  # type: ignore[func-returns-value]
            warp_set.variables[call] = values.UNKNOWN if result is None else result
        if (rule := _RULES.get(step.kind)) and (waits := rule(warp_set, step)) is not None:
            yield from waits
        if warp_set.is_idle:
            return


def _blocking_calls(statement: Node) -> list[Node]:
    """Returns the calls in a statement that may block, which are run before the rest of it."""
    if statement.blocking_calls is None:
        parts = statement.expressions
        statement.blocking_calls = [part for part in parts if part.intrinsic in BLOCKING_MODELS]
    calls: list[Node] = statement.blocking_calls
    return calls


def _evaluate(warp_set: WarpSet, statement: Node) -> None:
    call = statement.value
    if call.callee in _LEAVING:
        _leave(warp_set, _LEAVING[call.callee])
    elif call.kind != "Call" or call.intrinsic in MODELS:
        evaluate(warp_set, call)
    elif call not in statement.blocking_calls:
        without_model(warp_set, call, is_statement=True)


def _leave(warp_set: WarpSet, how: int) -> None:
    """Takes the active threads out of the loop's trip, the loop or the kernel."""
    if warp_set.exits is None:
        warp_set.exits = numpy.zeros(len(warp_set.threads), numpy.int8)
    warp_set.exits[warp_set.active] = how
    warp_set.set_mask(warp_set.mask)
    if how == RETURNED:
        staying = set((warp_set.threads[warp_set.exits != RETURNED] // WARP).tolist())
        warp_set.block.barriers.leave([warp for warp in warp_set.warps if warp not in staying])


def _store(warp_set: WarpSet, store: Node) -> None:
    value = evaluate(warp_set, store.value)
    at, count = address(warp_set, store)
    element = store.buffer.data_type
    if isinstance(value, Pointer) or store.predicate is not None:
        value = values.UNKNOWN
    if at.memory is None:
        mark_writes_uncertain(warp_set, store)
    elif store.predicate is not None:
        at.memory.forget()
    elif isinstance(at.memory, Memory):
        at.memory.write(warp_set, at, element, count, value, adds=_adds(store))
    elif numpy.ndim(at.offset) < 2:
        at.memory.write(warp_set, at, element, count, value)
    else:
        lanes = store.value.data_type.lanes
        pairs = zip(values.rows_of(at.offset, lanes), values.rows_of(value, lanes), strict=True)
        for offset, row in pairs:
            at.memory.write(warp_set, at._replace(offset=offset), element, 1, row)


def _adds(store: Node) -> bool:
    """Returns whether a store adds to the element that it writes, as `x[i] += y` does.

    Two threads that both do so lose one of the sums, even if they store the same value.
    """
    if store.adds is None:
        summands = store.value.operands if store.value.kind in ("Add", "Sub") else []
        store.adds = any(
            node.buffer is store.buffer and _is_same(node.indices[-1], store.indices[-1])
            for node in summands
        )
    return bool(store.adds)


def _is_same(a: Node, b: Node) -> bool:
    if a.kind != b.kind or a.kind in ("Var", "IntImm"):
        return a is b or (a.kind == b.kind == "IntImm" and a.value == b.value)
    return len(a.operands) == len(b.operands) and all(map(_is_same, a.operands, b.operands))


def _bind(warp_set: WarpSet, bind: Node) -> None:
    value = evaluate(warp_set, bind.value)
    if isinstance(value, Pointer) and bind.var.pointee and bind.var.pointee.element_type:
        value = value._replace(bits=bind.var.pointee.element_type.data_type.bits)
        if bind.var in warp_set.block.kernel.scopes and value.memory is not None:
            end = value.memory.size * value.memory.cell_bits
            value = value._replace(name=bind.var.name, start=value.offset, end=end)
    warp_set.variables[bind.var] = value


def _declare(warp_set: WarpSet, declaration: Node) -> None:
    if declaration.data is not None:
        warp_set.variables[declaration.buffer] = evaluate(warp_set, declaration.data)


def _allocate(warp_set: WarpSet, allocation: Node) -> None:
    buffer = allocation.buffer
    if buffer.data in warp_set.variables:
        return
    size, scope = 1, warp_set.block.kernel.scopes[buffer.data]
    for extent in buffer.shape:
        size *= max(uniform_int(warp_set, extent), 0)
    memory: Memory | Registers
    if scope.startswith("shared"):
        if buffer not in warp_set.block.shared:
            bits = size * buffer.data_type.bits * buffer.data_type.lanes
            warp_set.block.shared[buffer] = SharedMemory(warp_set, buffer.name, bits)
        memory = warp_set.block.shared[buffer]
    else:
        memory = Registers(buffer, size)
    warp_set.variables[buffer.data] = Pointer(memory, 0, buffer.name, buffer.data_type.bits)
    initial = (allocation.annotations or {}).get("tl.local_var_init")
    if scope == "local.var" and isinstance(memory, Registers):
        memory.cells[0] = 0 if initial is None else evaluate(warp_set, initial)


def _branch(warp_set: WarpSet, branch: Node) -> Waits:
    """Runs each side of an `if` in the threads that take it."""
    condition = evaluate(warp_set, branch.condition)
    if type(condition) in (bool, int):
        if taken := branch.then_case if condition else branch.else_case:
            yield from run(warp_set, taken)
        return
    mask, before, dependence = warp_set.mask, warp_set.dependence, warp_set.dependence_of(condition)
    warp_set.dependence = max(before, dependence)
    for body, truth in ((branch.then_case, condition != 0), (branch.else_case, condition == 0)):
        if body is not None:
            warp_set.narrow(mask, truth)
            if not warp_set.is_idle:
                yield from run(warp_set, body)
    warp_set.set_mask(mask)
    if dependence:
        _after_deciding_on_data(warp_set, branch, dependence)
    if not _may_leave(branch):
        warp_set.dependence = before


def _loop(warp_set: WarpSet, loop: Node) -> Waits:
    """Runs a `for` loop, whose trip count may differ from thread to thread."""
    first, extent = evaluate(warp_set, loop.min), evaluate(warp_set, loop.extent)
    step = 1 if loop.step is None else evaluate(warp_set, loop.step)
    dependence = max(warp_set.dependence_of(value) for value in (first, extent, step))
    trips = -values.as_integers(-extent // values.larger(step, 1))
    if dependence == Dependence.UNKNOWN:
        trips = values.larger(trips, 1)
    is_ragged = not values.is_uniform(trips)
    count = int(warp_set.of_active(trips).max() if is_ragged else trips)
    mask, before, outer, name = (
        warp_set.mask,
        warp_set.dependence,
        warp_set.trips,
        loop.loop_var.name,
    )
    warp_set.dependence = max(before, dependence)
    is_unrolled = loop.loop_kind != 0
    for trip in _trips_to_run(warp_set, loop, count):
        warp_set.variables[loop.loop_var] = value = first + trip * step
        if not is_unrolled:
            warp_set.trips = (
                outer,
                name,
                value if type(value) is int else f"its value in trip {trip}",
            )
        if is_ragged:
            warp_set.narrow(mask, trip < trips)
        if not warp_set.is_idle:
            yield from run(warp_set, loop.body)
        if warp_set.exits is not None:
            _resume(warp_set, mask, CONTINUED)
            if warp_set.is_idle:
                break
    if is_ragged or warp_set.exits is not None:
        _resume(warp_set, mask, BROKEN)
    warp_set.trips = outer
    _after_loop(warp_set, loop, before, dependence)
    if dependence and count <= 0:
        warp_set.block.waits_on_data = True
        if loop.synchronizes:  # real lengths may never be so short
            warp_set.give_up_ordering("a loop with waits that made-up data skips")


def _while(warp_set: WarpSet, loop: Node) -> Waits:
    """Runs a `while` loop. One whose condition depends on data is left after a few trips."""
    mask, before, dependence, data_dependent_trips = (
        warp_set.mask,
        warp_set.dependence,
        Dependence.NONE,
        0,
    )
    while not warp_set.is_idle:
        warp_set.site, running = loop.site, warp_set.mask
        condition = evaluate(warp_set, loop.condition)
        dependence = max(dependence, warp_set.dependence_of(condition))
        warp_set.dependence = max(warp_set.dependence, dependence)
        data_dependent_trips += warp_set.dependence > before
        if data_dependent_trips > _MOST_DATA_DEPENDENT_TRIPS:
            dependence = Dependence.UNKNOWN
            break
        warp_set.narrow(running, condition != 0)
        if not warp_set.is_idle:
            running = warp_set.mask
            yield from run(warp_set, loop.body)
            _resume(warp_set, running, CONTINUED)
    _resume(warp_set, mask, BROKEN)
    _after_loop(warp_set, loop, before, dependence)


def _trips_to_run(warp_set: WarpSet, loop: Node, count: int) -> range | list[int]:
    """Returns the trips to run: all of them, or in a quick run the first few and the last.

    Only whole periods of the pipelines are left out, so that stages and parities still match.
    """
    kernel = warp_set.block.kernel
    if count <= 4 or not warp_set.block.may_skip:
        return range(count)
    if count <= _LONGEST_WHOLE_LOOP and not kernel.is_repetitive(loop):
        return range(count)
    least = kernel.period // 2 + 2
    kept = least + (count - least) % kernel.period
    if kept >= count:
        return range(count)
    warp_set.block.observations.has_skipped = True
    return [*range(kept - 1), count - 1]


def _resume(warp_set: WarpSet, mask: Value, how: int) -> None:
    """Makes the threads active again that left by `continue` or by `break`, as `how` says."""
    if warp_set.exits is not None:
        warp_set.exits[(warp_set.exits == how) & (True if mask is None else mask)] = 0
    warp_set.set_mask(mask)


def _after_loop(warp_set: WarpSet, loop: Node, before: Dependence, dependence: Dependence) -> None:
    if dependence := max(
        dependence, warp_set.dependence if warp_set.dependence > before else Dependence.NONE
    ):
        _after_deciding_on_data(warp_set, loop, dependence)
    if not _may_leave(loop, RETURNED):
        warp_set.dependence = before


def _may_leave(statement: Node, least: int = CONTINUED) -> bool:
    """Returns whether a statement holds an exit that goes at least as far as `least`."""
    if statement.leaving is None:
        callees = (one.value.callee for one in statement.statements() if one.kind == "Evaluate")
        statement.leaving = max((_LEAVING.get(callee, 0) for callee in callees), default=0)
    return bool(statement.leaving >= least)


def _after_deciding_on_data(warp_set: WarpSet, statement: Node, dependence: Dependence) -> None:
    """Records that other data might have taken another path through a branch or a loop."""
    mark_writes_uncertain(warp_set, statement)
    if statement.synchronizes is None:
        calls = (part.callee for one in statement.statements() for part in one.expressions)
        statement.synchronizes = any(word in name for name in calls for word in _SYNCHRONIZING)
    if statement.synchronizes or _may_leave(statement):
        warp_set.block.waits_on_data |= dependence > Dependence.UNIFORM
    if dependence == Dependence.UNKNOWN and statement.synchronizes:
        warp_set.give_up_ordering("a barrier under a condition that cannot be followed")


def mark_writes_uncertain(warp_set: WarpSet, statement: Node) -> None:
    """Marks every buffer that a statement may write as uncertain."""
    for root in warp_set.block.kernel.written_in(statement):
        at = warp_set.variables.get(root)
        at = getattr(at, "tensor", at)  # a tensor map stands for its tensor
        if isinstance(at, Pointer) and at.memory is not None:
            at.memory.mark_uncertain(at.name)


def _attribute(warp_set: WarpSet, statement: Node) -> Waits:
    return run(warp_set, statement.body)


_RULES: dict[str, Callable[[WarpSet, Node], Waits | None]] = {
    "Evaluate": _evaluate,
    "BufferStore": _store,
    "Bind": _bind,
    "DeclBuffer": _declare,
    "AllocBuffer": _allocate,
    "IfThenElse": _branch,
    "For": _loop,
    "While": _while,
    "AttrStmt": _attribute,
    "SeqStmt": run,
}
