"""Runs statements. One that may have to wait for other crews returns an iterator of its waits."""

from collections.abc import Callable

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import (
    MODELS,
    address,
    evaluate,
    number,
    without_model,
)
from tld_compiler.checking.dry_run.machine.barriers import WARP
from tld_compiler.checking.dry_run.machine.crews import (
    BROKEN,
    CONTINUED,
    RETURNED,
    Crew,
    Pointer,
    Waits,
)
from tld_compiler.checking.dry_run.machine.memories import Memory, SharedMemory
from tld_compiler.checking.dry_run.machine.registers import Registers
from tld_compiler.checking.dry_run.terms import Term
from tld_compiler.checking.dry_run.values import Doubt, Value

WAITING_MODELS: dict[str, Callable[..., Waits]] = {}  # as `MODELS`; each returns its value
_LEAVING = {
    **dict.fromkeys(("thread_return", "ret"), RETURNED),
    **dict.fromkeys(("break_loop", "loop_break"), BROKEN),
    "continue_loop": CONTINUED,
}
_LONGEST_WHOLE_LOOP = 512
_MOST_DOUBTFUL_TRIPS = 8


class OutOfSteps(Exception):
    pass


def run(crew: Crew, statement: Term) -> Waits:
    steps = statement.seq or (statement,)
    found = crew.block.found
    found.steps += len(steps)
    if found.steps > crew.block.most_steps:
        raise OutOfSteps
    for step in steps:
        crew.site = step.site
        for call in _waiting_calls(step):
            model = WAITING_MODELS[call.callee.partition("<")[0]]
            result = yield from model(crew, call, *call.args[call.is_extern :])  # type: ignore[func-returns-value]
            crew.variables[call] = values.OPAQUE if result is None else result
        if (rule := _RULES.get(step.kind)) and (waits := rule(crew, step)) is not None:
            yield from waits
        if crew.is_idle:
            return


def _waiting_calls(statement: Term) -> list[Term]:
    if statement.waiting_calls is None:
        named = (part for part in statement.expressions if part.kind == "Call")
        statement.waiting_calls = [c for c in named if c.callee.partition("<")[0] in WAITING_MODELS]
    calls: list[Term] = statement.waiting_calls
    return calls


def _evaluate(crew: Crew, statement: Term) -> None:
    call = statement.value
    if call.callee in _LEAVING:
        _leave(crew, _LEAVING[call.callee])
    elif call.kind != "Call" or call.callee.partition("<")[0] in MODELS:
        evaluate(crew, call)
    elif call not in statement.waiting_calls:
        without_model(crew, call, is_statement=True)


def _leave(crew: Crew, how: int) -> None:
    if crew.gone is None:
        crew.gone = numpy.zeros(len(crew.threads), numpy.int8)
    crew.gone[crew.active] = how
    crew.set_mask(crew.mask)
    if how == RETURNED:
        staying = set((crew.threads[crew.gone != RETURNED] // WARP).tolist())
        crew.block.barriers.leave([warp for warp in crew.warps if warp not in staying])


def _store(crew: Crew, store: Term) -> None:
    value = evaluate(crew, store.value)
    at, count = address(crew, store)
    element = store.buffer.element
    if isinstance(value, Pointer) or store.predicate is not None:
        value = values.OPAQUE
    if at.memory is None:
        doubt_writes(crew, store)
    elif store.predicate is not None:
        at.memory.forget()
    elif isinstance(at.memory, Memory):
        at.memory.write(crew, at, element, count, value, adds=_adds(store))
    elif numpy.ndim(at.offset) < 2:
        at.memory.write(crew, at, element, count, value)
    else:
        lanes = store.value.element.lanes
        pairs = zip(values.rows_of(at.offset, lanes), values.rows_of(value, lanes), strict=True)
        for offset, row in pairs:
            at.memory.write(crew, at._replace(offset=offset), element, 1, row)


def _adds(store: Term) -> bool:
    """Two threads that both add lose one of the sums, even if they store the same."""
    if store.adds is None:
        summands = store.value.operands if store.value.kind in ("Add", "Sub") else []
        store.adds = any(
            term.buffer is store.buffer and _is_same(term.indices[-1], store.indices[-1])
            for term in summands
        )
    return bool(store.adds)


def _is_same(a: Term, b: Term) -> bool:
    if a.kind != b.kind or a.kind in ("Var", "IntImm"):
        return a is b or (a.kind == b.kind == "IntImm" and a.value == b.value)
    return len(a.operands) == len(b.operands) and all(map(_is_same, a.operands, b.operands))


def _bind(crew: Crew, bind: Term) -> None:
    value = evaluate(crew, bind.value)
    if isinstance(value, Pointer) and bind.var.pointee and bind.var.pointee.element_type:
        value = value._replace(bits=bind.var.pointee.element_type.element.bits)
        if bind.var in crew.block.kernel.scopes and value.memory is not None:
            end = value.memory.size * value.memory.cell_bits
            value = value._replace(name=bind.var.name, start=value.offset, end=end)
    crew.variables[bind.var] = value


def _declare(crew: Crew, declaration: Term) -> None:
    if declaration.data is not None:
        crew.variables[declaration.buffer] = evaluate(crew, declaration.data)


def _allocate(crew: Crew, allocation: Term) -> None:
    buffer = allocation.buffer
    if buffer.data in crew.variables:
        return
    size, scope = 1, crew.block.kernel.scopes[buffer.data]
    for extent in buffer.shape:
        size *= max(number(crew, extent), 0)
    memory: Memory | Registers
    if scope.startswith("shared"):
        if buffer not in crew.block.shared:
            bits = size * buffer.element.bits * buffer.element.lanes
            crew.block.shared[buffer] = SharedMemory(crew, buffer.name, bits)
        memory = crew.block.shared[buffer]
    else:
        memory = Registers(buffer, size)
    crew.variables[buffer.data] = Pointer(memory, 0, buffer.name, buffer.element.bits)
    initial = (allocation.annotations or {}).get("tl.local_var_init")
    if scope == "local.var" and isinstance(memory, Registers):
        memory.cells[0] = 0 if initial is None else evaluate(crew, initial)


def _branch(crew: Crew, branch: Term) -> Waits:
    condition = evaluate(crew, branch.condition)
    if type(condition) in (bool, int):
        if taken := branch.then_case if condition else branch.else_case:
            yield from run(crew, taken)
        return
    mask, before, doubt = crew.mask, crew.doubt, crew.doubt_about(condition)
    crew.doubt = max(before, doubt)
    for body, truth in ((branch.then_case, condition != 0), (branch.else_case, condition == 0)):
        if body is not None:
            crew.narrow(mask, truth)
            if not crew.is_idle:
                yield from run(crew, body)
    crew.set_mask(mask)
    if doubt:
        _after_deciding_on_data(crew, branch, doubt)
    if not _may_leave(branch):
        crew.doubt = before


def _loop(crew: Crew, loop: Term) -> Waits:
    first, extent = evaluate(crew, loop.min), evaluate(crew, loop.extent)
    step = 1 if loop.step is None else evaluate(crew, loop.step)
    doubt = max(crew.doubt_about(value) for value in (first, extent, step))
    trips = -values.as_integers(-extent // values.larger(step, 1))
    if doubt == Doubt.OPAQUE:
        trips = values.larger(trips, 1)
    is_ragged = not values.is_uniform(trips)
    count = int(crew.of_active(trips).max() if is_ragged else trips)
    mask, before, outer, name = crew.mask, crew.doubt, crew.trips, loop.loop_var.name
    crew.doubt = max(before, doubt)
    is_unrolled = loop.loop_kind != 0
    for trip in _trips_to_run(crew, loop, count):
        crew.variables[loop.loop_var] = value = first + trip * step
        if not is_unrolled:
            crew.trips = (outer, name, value if type(value) is int else f"its value in trip {trip}")
        if is_ragged:
            crew.narrow(mask, trip < trips)
        if not crew.is_idle:
            yield from run(crew, loop.body)
        if crew.gone is not None:
            _come_back(crew, mask, CONTINUED)
            if crew.is_idle:
                break
    if is_ragged or crew.gone is not None:
        _come_back(crew, mask, BROKEN)
    crew.trips = outer
    _after_loop(crew, loop, before, doubt)
    if doubt and count <= 0:
        crew.block.waits_on_data = True
        if loop.synchronizes:  # real lengths may never be so short
            crew.block.lose_order("a loop with waits that made-up data skips")


def _while(crew: Crew, loop: Term) -> Waits:
    mask, before, doubt, doubtful_trips = crew.mask, crew.doubt, Doubt.NONE, 0
    while not crew.is_idle:
        crew.site, running = loop.site, crew.mask
        condition = evaluate(crew, loop.condition)
        doubt = max(doubt, crew.doubt_about(condition))
        crew.doubt = max(crew.doubt, doubt)
        doubtful_trips += crew.doubt > before
        if doubtful_trips > _MOST_DOUBTFUL_TRIPS:
            doubt = Doubt.OPAQUE
            break
        crew.narrow(running, condition != 0)
        if not crew.is_idle:
            running = crew.mask
            yield from run(crew, loop.body)
            _come_back(crew, running, CONTINUED)
    _come_back(crew, mask, BROKEN)
    _after_loop(crew, loop, before, doubt)


def _trips_to_run(crew: Crew, loop: Term, count: int) -> range | list[int]:
    """The first trips and the last, leaving out whole turns of every pipeline."""
    kernel = crew.block.kernel
    if count <= 4 or not crew.block.may_skip:
        return range(count)
    if count <= _LONGEST_WHOLE_LOOP and not kernel.is_repetitive(loop):
        return range(count)
    least = kernel.period // 2 + 2
    kept = least + (count - least) % kernel.period
    if kept >= count:
        return range(count)
    crew.block.found.has_skipped = True
    return [*range(kept - 1), count - 1]


def _come_back(crew: Crew, mask: Value, how: int) -> None:
    if crew.gone is not None:
        crew.gone[(crew.gone == how) & (True if mask is None else mask)] = 0
    crew.set_mask(mask)


def _after_loop(crew: Crew, loop: Term, before: Doubt, doubt: Doubt) -> None:
    if doubt := max(doubt, crew.doubt if crew.doubt > before else Doubt.NONE):
        _after_deciding_on_data(crew, loop, doubt)
    if not _may_leave(loop, RETURNED):
        crew.doubt = before


def _may_leave(statement: Term, least: int = CONTINUED) -> bool:
    if statement.leaving is None:
        callees = (one.value.callee for one in statement.statements() if one.kind == "Evaluate")
        statement.leaving = max((_LEAVING.get(callee, 0) for callee in callees), default=0)
    return bool(statement.leaving >= least)


def _after_deciding_on_data(crew: Crew, statement: Term, doubt: Doubt) -> None:
    doubt_writes(crew, statement)
    if statement.synchronizes is None:
        calls = (part.callee for one in statement.statements() for part in one.expressions)
        statement.synchronizes = any(word in name for name in calls for word in _SYNCHRONIZING)
    if statement.synchronizes or _may_leave(statement):
        crew.block.waits_on_data |= doubt > Doubt.SHARED_DATA
    if doubt == Doubt.OPAQUE and statement.synchronizes:
        crew.block.lose_order("a barrier under a condition that cannot be followed")


_SYNCHRONIZING = ("storage_sync", "barrier", "syncthreads", "AllReduce", "_wait", "commit")


def doubt_writes(crew: Crew, statement: Term) -> None:
    for root in crew.block.kernel.written_in(statement):
        at = crew.variables.get(root)
        at = getattr(at, "tensor", at)  # of a tensor map
        if isinstance(at, Pointer) and at.memory is not None:
            at.memory.doubt(at.name)


def _nothing_but_its_body(crew: Crew, statement: Term) -> Waits:
    return run(crew, statement.body)


_RULES: dict[str, Callable[[Crew, Term], Waits | None]] = {
    "Evaluate": _evaluate,
    "BufferStore": _store,
    "Bind": _bind,
    "DeclBuffer": _declare,
    "AllocBuffer": _allocate,
    "IfThenElse": _branch,
    "For": _loop,
    "While": _while,
    "AttrStmt": _nothing_but_its_body,
    "SeqStmt": run,
}
