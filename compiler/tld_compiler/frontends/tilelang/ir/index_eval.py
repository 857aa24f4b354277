"""Evaluates a layout's index formula for many elements at once."""

import operator
from collections.abc import Callable
from typing import Any

import numpy
from tvm import tirx

from tld_compiler.frontends.tilelang.ir.tree import callee, constant

Values = Any  # a number, or an array with an axis for each variable that is sampled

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


class CannotEvaluate(Exception):
    """Says that an expression has an operation that is not supported here."""


def evaluate(expr: Any, value_of: Callable[[Any], Values]) -> Values:
    """Evaluates an integer expression, with each variable's values from `value_of`."""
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
    raise CannotEvaluate
