"""Evaluates a statement's indices and guards for many iterations at once.

The checks that rest on this warn only when they hold an example: a thread or an iteration that
gets to the statement, and does the wrong thing there. What depends on data is `Unknown`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy
from tvm import tirx

from tld_compiler.tilelang_frontend.ir.tree import Node, Tree, callee, constant, handle

Values = Any  # a number, or an array with an axis for each variable that is sampled
Choice = Callable[[str, int], list[int]]  # a variable's role and extent: the offsets to try

PARALLEL, SERIAL, THREAD, BLOCK = "parallel", "serial", "threadIdx", "blockIdx"

_BINARY: dict[type, Callable[[Any, Any], Any]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Min: numpy.minimum,
    tirx.Max: numpy.maximum,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.And: numpy.logical_and,
    tirx.Or: numpy.logical_or,
}
_DIVISIONS = {tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tirx.bitwise_and": operator.and_,
    "tirx.bitwise_or": operator.or_,
    "tirx.bitwise_xor": operator.xor,
    "tirx.shift_left": operator.lshift,
    "tirx.shift_right": operator.rshift,
    "tirx.if_then_else": numpy.where,
    "tirx.likely": lambda value: value,
}


class Unknown(Exception):
    pass


def evaluate(expr: Any, value_of: Callable[[Any], Values]) -> Values:
    kind = type(expr)
    if kind is tirx.IntImm:
        return int(expr.value)
    if isinstance(expr, tirx.Var):
        return value_of(expr)
    if kind in _BINARY:
        return _BINARY[kind](evaluate(expr.a, value_of), evaluate(expr.b, value_of))
    if kind in _DIVISIONS and (divisor := constant(expr.b)):
        return _DIVISIONS[kind](evaluate(expr.a, value_of), divisor)
    if kind is tirx.Not:
        return numpy.logical_not(evaluate(expr.a, value_of))
    if kind is tirx.Cast and str(expr.dtype) in ("int32", "int64"):
        return evaluate(expr.value, value_of) + 0
    if function := _FUNCTIONS.get(callee(expr)):
        return function(*(evaluate(argument, value_of) for argument in expr.args))
    raise Unknown


class Variables:
    """What each variable of a function is bound to, or ranges over."""

    def __init__(self, outline: Tree) -> None:
        self.bound: dict[int, Any] = {}
        self.ranges: dict[int, tuple[str, Any, Any]] = {}  # role, first value, extent
        self.threads: dict[Node, list[Any]] = {}  # by kernel: the variables of threads and blocks
        self.first_exit = len(outline.nodes)
        launched: list[Any] = []
        for node in outline.nodes:
            stmt = node.stmt
            if isinstance(stmt, tirx.Bind):
                self.bound[handle(stmt.var)] = stmt.value
                if callee(stmt.value) == "tl.launch_thread_idx":
                    launched.append(stmt.var)
            elif isinstance(stmt, tirx.For):
                self.ranges[handle(stmt.loop_var)] = _role(node), stmt.min, stmt.extent
            elif isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent":
                role = str(stmt.node.thread_tag).partition(".")[0]
                self.ranges[handle(stmt.node.var)] = role, tirx.const(0), stmt.value
                launched.append(stmt.node.var)
            elif node in outline.kernels:
                self._launch(launched, stmt.annotations.get("tl.launch_threads"))
                self.threads[node], launched = launched, []
            if node.may_exit:
                self.first_exit = min(self.first_exit, node.index)

    def _launch(self, variables: list[Any], threads: Any) -> None:
        for variable in variables:
            if threads and (call := self.bound.pop(handle(variable), None)) is not None:
                extent = tirx.convert(threads[int(call.args[0])])
                self.ranges[handle(variable)] = THREAD, tirx.const(0), extent


class Samples:
    """Iterations of one statement. `free` stands for each size that is known only at run time."""

    def __init__(self, variables: Variables, node: Node, choose: Choice, free: int | None) -> None:
        self._variables = variables
        self._node = node
        self._choose = choose
        self._free = free
        self._values: dict[int, Values] = {}
        self.axes: list[tuple[str, Values]] = []  # the name and values of each sampled variable

    def of(self, expr: Any) -> Values:
        return evaluate(expr, self._value_of)

    def reached(self, assume: Callable[[Any], bool] = lambda condition: False) -> Values:
        """Which iterations run the statement. `assume` lets an unknown condition pass."""
        if self._node.index > self._variables.first_exit:
            raise Unknown
        mask, inner = True, self._node
        for outer in self._node.ancestors():
            stmt, negated = outer.stmt, inner.in_else
            inner = outer
            if not isinstance(stmt, tirx.IfThenElse | tirx.For):
                continue
            guard = stmt.extent if isinstance(stmt, tirx.For) else stmt.condition
            try:
                value = self.of(guard)
            except Unknown:
                if assume(guard):
                    continue
                raise
            holds = value > 0 if isinstance(stmt, tirx.For) else value != 0
            mask = numpy.logical_and(mask, numpy.logical_xor(holds, negated))
        return mask

    def example(self, shape: tuple[int, ...], flat_index: int) -> dict[str, int]:
        """The sampled variables in one iteration."""
        return {
            name: int(numpy.broadcast_to(values, shape).flat[flat_index])
            for name, values in self.axes
            if numpy.ndim(values) <= len(shape) and _fits(numpy.shape(values), shape)
        }

    def _value_of(self, variable: Any) -> Values:
        key = handle(variable)
        if key not in self._values:
            self._values[key] = None  # stays so if it is unknown
            self._values[key] = self._sample(variable, key)
        if self._values[key] is None:
            raise Unknown
        return self._values[key]

    def _sample(self, variable: Any, key: int) -> Values:
        if key in self._variables.bound:
            return self.of(self._variables.bound[key])
        if key not in self._variables.ranges:
            if self._free is None or not str(variable.dtype).startswith(("int", "uint")):
                raise Unknown
            return self._free
        role, first, extent = self._variables.ranges[key]
        try:
            count = self.of(extent)
        except Unknown:
            count = 1
        offsets = self._choose(role, max(int(numpy.min(count)), 1))
        values = self.of(first)
        if len(offsets) > 1:
            values = values + numpy.array(offsets).reshape(-1, *[1] * len(self.axes))
            self.axes.append((str(variable.name), values))
        return values


def spelt(example: dict[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in example.items())


def _role(loop: Node) -> str:
    if loop.is_loop(tirx.ForKind.THREAD_BINDING):
        return str(loop.stmt.thread_binding.thread_tag).partition(".")[0]
    return PARALLEL if loop.is_loop(tirx.ForKind.PARALLEL) else SERIAL


def _fits(inner: tuple[int, ...], outer: tuple[int, ...]) -> bool:
    return all(a in (1, b) for a, b in zip(reversed(inner), reversed(outer), strict=False))
