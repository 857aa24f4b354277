"""Evaluates an expression for all the threads of a warp set at once."""

import operator
from collections.abc import Callable
from typing import Any

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine import faults
from tld_compiler.checking.dry_run.machine.memories import GlobalMemory, Memory, SharedMemory
from tld_compiler.checking.dry_run.machine.warp_sets import NOWHERE, Pointer, WarpSet
from tld_compiler.checking.dry_run.tir import DataType, Node, constant
from tld_compiler.checking.dry_run.values import UNKNOWN, Value, is_exact

Model = Callable[..., Value]  # takes the warp set, the call, and then the call's arguments
MODELS: dict[str, Model] = {}  # by callee; the modules of `models` fill it
_INT32 = 1 << 31


def evaluate(warp_set: WarpSet, node: Node) -> Value:
    """Returns an expression's value in each thread. Values that never change are cached."""
    kind = node.kind
    if kind == "IntImm":
        return node.value
    if kind == "Var":
        return warp_set.variables.get(node, UNKNOWN)
    if not node.is_invariant:
        return _RULES.get(kind, _unknown)(warp_set, node)
    if (value := warp_set.invariants.get(node)) is None:
        value = warp_set.invariants[node] = _RULES.get(kind, _unknown)(warp_set, node)
    return value


def uniform_int(warp_set: WarpSet, node: Node) -> int:
    """Returns an expression's value in the first active thread, for operands that all share."""
    value = values.as_integers(evaluate(warp_set, node))
    return int(value if values.is_uniform(value) else warp_set.of_active(value).flat[0])


def pointer(warp_set: WarpSet, node: Node) -> Pointer:
    """Evaluates a pointer, or returns the address of the element that a load names."""
    found = address(warp_set, node)[0] if node.kind == "BufferLoad" else evaluate(warp_set, node)
    return found if isinstance(found, Pointer) else NOWHERE


def address(warp_set: WarpSet, access: Node) -> tuple[Pointer, int]:
    """Returns the address of a load or a store, and how many consecutive elements it moves."""
    buffer, index = access.buffer, access.indices[-1]
    base = warp_set.variables.get(buffer.data)
    if not isinstance(base, Pointer) or base.memory is None or len(access.indices) > 1:
        return NOWHERE, 1
    bits, count = buffer.data_type.bits, buffer.data_type.lanes
    if index.kind == "Ramp" and constant(index.stride) == 1:
        index, count = index.base, count * index.data_type.lanes
    offset = evaluate(warp_set, index)
    if isinstance(base.memory, GlobalMemory) and _overflows(warp_set, base, index):
        return NOWHERE, 1
    if buffer.elem_offset is not None and constant(buffer.elem_offset) != 0:
        offset = offset + evaluate(warp_set, buffer.elem_offset)
    end = base.end
    if isinstance(base.memory, SharedMemory) and (size := constant(buffer.shape[-1])):
        within = base.start + size * bits * buffer.data_type.lanes
        end = min(within, base.memory.size * base.memory.cell_bits) if base.end else None
    offset = base.offset + offset * (bits * buffer.data_type.lanes)
    return Pointer(base.memory, offset, base.name, bits, base.start, end), count


def run_where(
    warp_set: WarpSet, condition: Value, work: Callable[[], Value], holds: bool = True
) -> Value:
    """Runs `work` in the threads where the condition's truth equals `holds`.

    Returns the result, or None if there is no such thread.
    """
    mask, dependence = warp_set.mask, warp_set.dependence
    warp_set.narrow(mask, (condition != 0) == holds)
    warp_set.dependence = max(dependence, warp_set.dependence_of(condition))
    result = None if warp_set.is_idle else work()
    warp_set.set_mask(mask)
    warp_set.dependence = dependence
    return result


def choose(warp_set: WarpSet, condition_node: Node, first: Node, second: Node) -> Value:
    """Evaluates a conditional expression. Each thread reads memory only in the branch it takes."""
    condition = evaluate(warp_set, condition_node)
    if values.is_uniform(condition) and is_exact(condition):
        return evaluate(warp_set, first if condition else second)

    def branch(node: Node, holds: bool) -> Value:
        if not node.reads_memory or numpy.ndim(condition) > 1:
            return evaluate(warp_set, node)
        value = run_where(warp_set, condition, lambda: evaluate(warp_set, node), holds)
        return 0 if value is None else value

    chosen = branch(first, True), branch(second, False)
    if isinstance(chosen[0], Pointer) or isinstance(chosen[1], Pointer):
        for either in chosen:
            forget_pointee(either)
        return NOWHERE
    return values.with_uncertainty_of(numpy.where(condition != 0, *chosen)[()], condition)


def forget_pointee(value: Value) -> None:
    """Makes the contents of the memory that a pointer points into unknown."""
    if isinstance(value, Pointer) and value.memory is not None:
        value.memory.forget()


def wrapped(value: Value, data_type: DataType) -> Value:
    """Wraps an exact integer to the range of a data type. A uint64 gets the range of an int64."""
    if not is_exact(value) or (data_type.bits >= 64 and type(value) is not int):
        return value  # NumPy's own arithmetic wraps at 64 bits
    value = value + 0  # a bool becomes a number
    bits = min(data_type.bits, 64)
    lowest = 0 if data_type.is_unsigned and bits < 64 else -(1 << bits - 1)
    return ((value - lowest) & (1 << bits) - 1) + lowest


def _overflows(warp_set: WarpSet, base: Pointer, index: Node) -> bool:
    """Reports an int32 index that overflows in a large tensor, and returns whether one does."""
    if base.memory.size <= _INT32:
        return False
    for part in (*index.expressions, index):
        if part.dtype == "int32" and not part.reads_memory:
            value = warp_set.of_active(evaluate(warp_set, part))
            is_wrapped = part is index and value.min() < 0  # the compiler has wrapped a constant
            if is_exact(value) and (value.max() >= _INT32 or is_wrapped):
                faults.overflow(warp_set, base.name, base.memory.size)
                return True
    return False


def _unknown(warp_set: WarpSet, node: Node) -> Value:
    return UNKNOWN


def _arithmetic(operation: Callable[[Any, Any], Any]) -> Callable[[WarpSet, Node], Value]:
    unsigned = values.as_unsigned(operation)

    def rule(warp_set: WarpSet, node: Node) -> Value:
        a, b, data_type = evaluate(warp_set, node.a), evaluate(warp_set, node.b), node.data_type
        if data_type.is_unsigned:
            return unsigned(a, b) if data_type.is_uint64 else wrapped(operation(a, b), data_type)
        return wrapped(operation(a, b), data_type) if data_type.bits == 64 else operation(a, b)

    return rule


def _comparison(operation: Callable[[Any, Any], Any]) -> Callable[[WarpSet, Node], Value]:
    unsigned = values.as_unsigned(operation)

    def rule(warp_set: WarpSet, node: Node) -> Value:
        a, b = evaluate(warp_set, node.a), evaluate(warp_set, node.b)
        if isinstance(a, Pointer) or isinstance(b, Pointer):
            return UNKNOWN
        result = unsigned(a, b) if node.a.data_type.is_uint64 else operation(a, b)
        return values.with_uncertainty_of(result, a, b)

    return rule


def _logic(is_and: bool) -> Callable[[WarpSet, Node], Value]:
    """Makes the rule for `and` or `or`, which reads memory on the right only where C would."""

    def rule(warp_set: WarpSet, node: Node) -> Value:
        a = evaluate(warp_set, node.a)
        if values.is_uniform(a) and is_exact(a):
            return evaluate(warp_set, node.b) if bool(a) == is_and else a
        if node.b.reads_memory and numpy.ndim(a) < 2:
            b = run_where(warp_set, a, lambda: evaluate(warp_set, node.b), is_and)
        else:
            b = evaluate(warp_set, node.b)
        if b is None:
            return a
        return values.with_uncertainty_of(
            (a != 0) & (b != 0) if is_and else (a != 0) | (b != 0), a, b
        )

    return rule


def _not(warp_set: WarpSet, node: Node) -> Value:
    value = evaluate(warp_set, node.a)
    return values.with_uncertainty_of(value == 0, value)


def _floor_divide(a: Value, b: Value) -> Value:
    return a // b if type(b) is int and b else numpy.floor_divide(a, b)


def _floor_modulo(a: Value, b: Value) -> Value:
    return a % b if type(b) is int and b else numpy.mod(a, b)


_divide_integers = _arithmetic(lambda a, b: _floor_divide(a - numpy.fmod(a, b), b))
_divide_floats = _arithmetic(numpy.divide)


def _divide(warp_set: WarpSet, node: Node) -> Value:
    rule = _divide_integers if node.data_type.is_integer else _divide_floats
    return rule(warp_set, node)


def _cast(warp_set: WarpSet, node: Node) -> Value:
    value, source, wanted = evaluate(warp_set, node.value), node.value.data_type, node.data_type
    if isinstance(value, Pointer):
        return value
    if not wanted.is_integer:
        return values.as_data(value)
    if node.dtype.startswith("bool"):
        return values.with_uncertainty_of(value != 0, value)
    if not source.is_integer:
        return values.as_data(value) // 1
    is_wider = wanted.bits > source.bits and wanted.is_unsigned <= source.is_unsigned
    return value + 0 if is_wider else wrapped(value, wanted)


def _load(warp_set: WarpSet, node: Node) -> Value:
    at, count = address(warp_set, node)
    if at.memory is None or node.predicate is not None:
        return UNKNOWN
    if isinstance(at.memory, Memory) or numpy.ndim(at.offset) < 2:
        return at.memory.read(warp_set, at, node.buffer.data_type, count)
    offsets = values.rows_of(at.offset, node.data_type.lanes)
    places = (at._replace(offset=offset) for offset in offsets)
    return values.vector_of(
        [at.memory.read(warp_set, one, node.buffer.data_type, 1) for one in places]
    )


def _ramp(warp_set: WarpSet, node: Node) -> Value:
    steps = numpy.arange(node.data_type.lanes)[:, None]
    return evaluate(warp_set, node.base) + steps * evaluate(warp_set, node.stride)


def _shuffle(warp_set: WarpSet, node: Node) -> Value:
    rows = [
        row
        for vector in node.vectors
        for row in values.rows_of(evaluate(warp_set, vector), vector.data_type.lanes)
    ]
    return values.vector_of([rows[uniform_int(warp_set, index)] for index in node.indices])


def _let(warp_set: WarpSet, node: Node) -> Value:
    warp_set.variables[node.var] = evaluate(warp_set, node.value)
    return evaluate(warp_set, node.body)


def _call(warp_set: WarpSet, node: Node) -> Value:
    if node in warp_set.variables:  # a call that may block has already run, ahead of its statement
        return warp_set.variables[node]
    if model := MODELS.get(node.intrinsic):
        return model(warp_set, node, *node.arguments)
    return without_model(warp_set, node, is_statement=False)


def without_model(warp_set: WarpSet, call: Node, is_statement: bool) -> Value:
    """Handles a call that has no model, by forgetting all that the call might change."""
    arguments = [evaluate(warp_set, argument) for argument in call.args]
    pointers = [one for one in arguments if isinstance(one, Pointer)]
    name = f"`{call.intrinsic}`"
    for one in pointers:
        forget_pointee(one)
    is_private = pointers and not any(isinstance(one.memory, Memory) for one in pointers)
    if not is_private and (is_statement or pointers):
        warp_set.give_up_ordering(f"{name}, which has no model")
    elif pointers:
        warp_set.gap(f"the registers that {name} is given, since it has no model")
    return UNKNOWN


_RULES: dict[str, Callable[[WarpSet, Node], Value]] = {
    "FloatImm": lambda warp_set, node: numpy.float64(node.value),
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
    "Select": lambda warp_set, node: choose(
        warp_set, node.condition, node.true_value, node.false_value
    ),
    "Cast": _cast,
    "BufferLoad": _load,
    "Ramp": _ramp,
    "Broadcast": lambda warp_set, node: evaluate(warp_set, node.value),
    "Shuffle": _shuffle,
    "Let": _let,
    "Call": _call,
}
