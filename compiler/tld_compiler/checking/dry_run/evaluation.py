"""Evaluates an expression for all the threads of a crew at once."""

import operator
from collections.abc import Callable
from typing import Any

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine import witnesses
from tld_compiler.checking.dry_run.machine.crews import NOWHERE, Crew, Pointer
from tld_compiler.checking.dry_run.machine.memories import GlobalMemory, Memory, SharedMemory
from tld_compiler.checking.dry_run.terms import Element, Term, constant
from tld_compiler.checking.dry_run.values import OPAQUE, Value, is_known

Model = Callable[..., Value]  # takes the crew, the call, and then the call's arguments
MODELS: dict[str, Model] = {}  # by callee; the modules of `models` fill it
_INT32 = 1 << 31


def evaluate(crew: Crew, term: Term) -> Value:
    kind = term.kind
    if kind == "IntImm":
        return term.value
    if kind == "Var":
        return crew.variables.get(term, OPAQUE)
    if not term.is_invariant:
        return _RULES.get(kind, _unknown)(crew, term)
    if (value := crew.invariants.get(term)) is None:
        value = crew.invariants[term] = _RULES.get(kind, _unknown)(crew, term)
    return value


def number(crew: Crew, term: Term) -> int:
    """The value of the first active thread, for what all threads state alike."""
    value = values.as_integers(evaluate(crew, term))
    return int(value if values.is_uniform(value) else crew.of_active(value).flat[0])


def pointer(crew: Crew, term: Term) -> Pointer:
    """Where a pointer points, or where the element is that a load names."""
    found = address(crew, term)[0] if term.kind == "BufferLoad" else evaluate(crew, term)
    return found if isinstance(found, Pointer) else NOWHERE


def address(crew: Crew, access: Term) -> tuple[Pointer, int]:
    """Of a load or a store, with how many elements follow in a row."""
    buffer, index = access.buffer, access.indices[-1]
    base = crew.variables.get(buffer.data)
    if not isinstance(base, Pointer) or base.memory is None or len(access.indices) > 1:
        return NOWHERE, 1
    bits, count = buffer.element.bits, buffer.element.lanes
    if index.kind == "Ramp" and constant(index.stride) == 1:
        index, count = index.base, count * index.element.lanes
    offset = evaluate(crew, index)
    if isinstance(base.memory, GlobalMemory) and _overflows(crew, base, index):
        return NOWHERE, 1
    if buffer.elem_offset is not None and constant(buffer.elem_offset) != 0:
        offset = offset + evaluate(crew, buffer.elem_offset)
    end = base.end
    if isinstance(base.memory, SharedMemory) and (size := constant(buffer.shape[-1])):
        within = base.start + size * bits * buffer.element.lanes
        end = min(within, base.memory.size * base.memory.cell_bits) if base.end else None
    offset = base.offset + offset * (bits * buffer.element.lanes)
    return Pointer(base.memory, offset, base.name, bits, base.start, end), count


def under(crew: Crew, condition: Value, work: Callable[[], Value], holds: bool = True) -> Value:
    """Do `work` in the threads where the condition is as `holds` says. None if there are none."""
    mask, doubt = crew.mask, crew.doubt
    crew.narrow(mask, (condition != 0) == holds)
    crew.doubt = max(doubt, crew.doubt_about(condition))
    result = None if crew.is_idle else work()
    crew.set_mask(mask)
    crew.doubt = doubt
    return result


def choose(crew: Crew, condition_term: Term, first: Term, second: Term) -> Value:
    condition = evaluate(crew, condition_term)
    if values.is_uniform(condition) and is_known(condition):
        return evaluate(crew, first if condition else second)

    def branch(term: Term, holds: bool) -> Value:
        if not term.reads_memory or numpy.ndim(condition) > 1:
            return evaluate(crew, term)
        value = under(crew, condition, lambda: evaluate(crew, term), holds)
        return 0 if value is None else value

    chosen = branch(first, True), branch(second, False)
    if isinstance(chosen[0], Pointer) or isinstance(chosen[1], Pointer):
        for either in chosen:
            lose(either)
        return NOWHERE
    return values.no_surer_than(numpy.where(condition != 0, *chosen)[()], condition)


def lose(value: Value) -> None:
    """What something without a model can reach may hold anything from then on."""
    if isinstance(value, Pointer) and value.memory is not None:
        value.memory.forget()


def fitted(value: Value, element: Element) -> Value:
    """An integer as a narrow or unsigned type holds it."""
    if not is_known(value) or element.bits >= 64:
        return value
    value = value + 0  # a bool becomes a number
    lowest = 0 if element.is_unsigned else -(1 << element.bits - 1)
    return ((value - lowest) & (1 << element.bits) - 1) + lowest


def _overflows(crew: Crew, base: Pointer, index: Term) -> bool:
    if base.memory.size <= _INT32:
        return False
    for part in (*index.expressions, index):
        if part.dtype == "int32" and not part.reads_memory:
            value = crew.of_active(evaluate(crew, part))
            is_wrapped = part is index and value.min() < 0  # the compiler has folded it
            if is_known(value) and (value.max() >= _INT32 or is_wrapped):
                witnesses.overflow(crew, base.name, base.memory.size)
                return True
    return False


def _unknown(crew: Crew, term: Term) -> Value:
    return OPAQUE


def _arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[[Crew, Term], Value]:
    def rule(crew: Crew, term: Term) -> Value:
        result = operation(evaluate(crew, term.a), evaluate(crew, term.b))
        return fitted(result, term.element) if term.element.is_unsigned else result

    return rule


def _comparison(operation: Callable[[Any, Any], Any]) -> Callable[[Crew, Term], Value]:
    def rule(crew: Crew, term: Term) -> Value:
        a, b = evaluate(crew, term.a), evaluate(crew, term.b)
        if isinstance(a, Pointer) or isinstance(b, Pointer):
            return OPAQUE
        return values.no_surer_than(operation(a, b), a, b)

    return rule


def _logic(is_and: bool) -> Callable[[Crew, Term], Value]:
    def rule(crew: Crew, term: Term) -> Value:
        a = evaluate(crew, term.a)
        if values.is_uniform(a) and is_known(a):
            return evaluate(crew, term.b) if bool(a) == is_and else a
        if term.b.reads_memory and numpy.ndim(a) < 2:
            b = under(crew, a, lambda: evaluate(crew, term.b), is_and)
        else:
            b = evaluate(crew, term.b)
        if b is None:
            return a
        return values.no_surer_than((a != 0) & (b != 0) if is_and else (a != 0) | (b != 0), a, b)

    return rule


def _not(crew: Crew, term: Term) -> Value:
    value = evaluate(crew, term.a)
    return values.no_surer_than(value == 0, value)


def _floor_divide(a: Value, b: Value) -> Value:
    return a // b if type(b) is int and b else numpy.floor_divide(a, b)


def _floor_modulo(a: Value, b: Value) -> Value:
    return a % b if type(b) is int and b else numpy.mod(a, b)


def _divide(crew: Crew, term: Term) -> Value:
    a, b = evaluate(crew, term.a), evaluate(crew, term.b)
    if term.element.is_integer:
        return _floor_divide(a - numpy.fmod(a, b), b)
    return numpy.divide(a, b)


def _cast(crew: Crew, term: Term) -> Value:
    value, source, wanted = evaluate(crew, term.value), term.value.element, term.element
    if isinstance(value, Pointer):
        return value
    if not wanted.is_integer:
        return values.as_data(value)
    if term.dtype.startswith("bool"):
        return values.no_surer_than(value != 0, value)
    if not source.is_integer:
        return values.as_data(value) // 1
    is_wider = wanted.bits > source.bits and wanted.is_unsigned <= source.is_unsigned
    return value + 0 if is_wider else fitted(value, wanted)


def _load(crew: Crew, term: Term) -> Value:
    at, count = address(crew, term)
    if at.memory is None or term.predicate is not None:
        return OPAQUE
    if isinstance(at.memory, Memory) or numpy.ndim(at.offset) < 2:
        return at.memory.read(crew, at, term.buffer.element, count)
    offsets = values.rows_of(at.offset, term.element.lanes)
    places = (at._replace(offset=offset) for offset in offsets)
    return values.vector_of([at.memory.read(crew, one, term.buffer.element, 1) for one in places])


def _ramp(crew: Crew, term: Term) -> Value:
    steps = numpy.arange(term.element.lanes)[:, None]
    return evaluate(crew, term.base) + steps * evaluate(crew, term.stride)


def _shuffle(crew: Crew, term: Term) -> Value:
    rows = [
        row
        for vector in term.vectors
        for row in values.rows_of(evaluate(crew, vector), vector.element.lanes)
    ]
    return values.vector_of([rows[number(crew, index)] for index in term.indices])


def _let(crew: Crew, term: Term) -> Value:
    crew.variables[term.var] = evaluate(crew, term.value)
    return evaluate(crew, term.body)


def _call(crew: Crew, term: Term) -> Value:
    if term in crew.variables:  # it may wait for other threads, so it has run before its statement
        return crew.variables[term]
    name = term.callee.partition("<")[0]
    if model := MODELS.get(name):
        return model(crew, term, *term.args[term.is_extern :])
    return without_model(crew, term, is_statement=False)


def without_model(crew: Crew, call: Term, is_statement: bool) -> Value:
    arguments = [evaluate(crew, argument) for argument in call.args]
    pointers = [one for one in arguments if isinstance(one, Pointer)]
    name = f"`{call.callee.partition('<')[0]}`"
    for one in pointers:
        lose(one)
    is_private = pointers and not any(isinstance(one.memory, Memory) for one in pointers)
    if not is_private and (is_statement or pointers):
        crew.block.lose_order(f"{name}, which has no model")
    elif pointers:
        crew.block.found.gap(f"the registers that {name} is given, since it has no model")
    return OPAQUE


_RULES: dict[str, Callable[[Crew, Term], Value]] = {
    "FloatImm": lambda crew, term: numpy.float64(term.value),
    "Add": _arithmetic(operator.add),
    "Sub": _arithmetic(operator.sub),
    "Mul": _arithmetic(operator.mul),
    "FloorDiv": _arithmetic(_floor_divide),
    "FloorMod": _arithmetic(_floor_modulo),
    "Div": _divide,
    "Mod": _arithmetic(numpy.fmod),
    "Min": _arithmetic(values.smaller),
    "Max": _arithmetic(values.larger),
    "LT": _comparison(operator.lt),
    "LE": _comparison(operator.le),
    "GT": _comparison(operator.gt),
    "GE": _comparison(operator.ge),
    "EQ": _comparison(operator.eq),
    "NE": _comparison(operator.ne),
    "And": _logic(is_and=True),
    "Or": _logic(is_and=False),
    "Not": _not,
    "Select": lambda crew, term: choose(crew, term.condition, term.true_value, term.false_value),
    "Cast": _cast,
    "BufferLoad": _load,
    "Ramp": _ramp,
    "Broadcast": lambda crew, term: evaluate(crew, term.value),
    "Shuffle": _shuffle,
    "Let": _let,
    "Call": _call,
}
