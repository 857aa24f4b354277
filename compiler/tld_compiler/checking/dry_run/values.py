"""Defines the dry run's values: numbers, or NumPy arrays whose last axis is the threads.

A value's type says how much is known of it, so NumPy's own rules carry that through arithmetic.

- An integer is the true value.
- A float comes from made-up inputs. Two such values differ only if real ones can.
- NaN is a value that the dry run cannot follow.
- A NaN with a payload is garbage: it comes from memory that nothing wrote, and the payload says
  which read that was.
"""

import enum
from collections.abc import Callable
from typing import Any

import numpy

Value = Any
UNKNOWN = numpy.float64("nan")
_QUIET_NAN, _PAYLOAD = 0x7FF8 << 48, (1 << 32) - 1
_TOLERANCE = 1e-9  # allows for sums that are taken in another order
_LARGEST_INDEX = 2.0**52


class Dependence(enum.IntEnum):
    """Says how the path to a statement depends on data."""

    NONE = 0
    UNIFORM = 1  # on made-up data that is the same in all threads
    PER_THREAD = 2  # on each thread's own data, with which real inputs may avoid a collision
    UNKNOWN = 3  # on an unknown value, so that perhaps no input leads here


def garbage(read_number: int) -> Value:
    """Returns the NaN that stands for the result of the numbered read of unwritten memory."""
    return numpy.int64(_QUIET_NAN | (read_number + 1)).view(numpy.float64)


def garbage_sources(values: Value) -> Value:
    """Returns, for each element, the number of the unwritten read that it comes from, or -1."""
    values = numpy.asarray(values, numpy.float64)
    return numpy.where(values != values, values.view(numpy.int64) & _PAYLOAD, 0) - 1


def is_exact(value: Value) -> bool:
    """Returns whether a value is the true one, and neither made up nor unknown."""
    return type(value) in (int, bool) or value.dtype.kind != "f"


def is_uniform(value: Value) -> bool:
    """Returns whether a value is one number for all threads."""
    return not isinstance(value, numpy.ndarray) or value.ndim == 0


def has_any(flags: Value) -> bool:
    return bool(numpy.count_nonzero(flags))


def as_data(value: Value) -> Value:
    """Returns a value as a float, which marks it as made up."""
    return value * numpy.float64(1) if is_exact(value) else value


def as_integers(value: Value) -> Value:
    """Returns a value as integers, with 0 for whatever is unknown or too large for an index."""
    if is_exact(value):
        return value
    return numpy.where(abs(value) < _LARGEST_INDEX, value, 0).astype(numpy.int64)[()]


def dependence_of(value: Value) -> Dependence:
    """Returns how a branch on this value depends on data."""
    if is_exact(value):
        return Dependence.NONE
    if has_any(value != value):
        return Dependence.UNKNOWN
    return Dependence.UNIFORM if is_uniform(value) else Dependence.PER_THREAD


def with_uncertainty_of(result: Value, *inputs: Value) -> Value:
    """Makes a result made up or unknown wherever one of its inputs is.

    This is for operations, such as comparisons, through which NumPy does not carry that. Garbage
    becomes merely unknown, since such an operation may mask it off.
    """
    for value in inputs:
        if not is_exact(value):
            is_lost = value != value
            result = numpy.where(is_lost, UNKNOWN, result)[()] if has_any(is_lost) else result
            result = as_data(result)
    return result


def differ(a: Value, b: Value) -> Value:
    """Returns where two values certainly differ, which is never where either is NaN."""
    return abs(a - b) > _TOLERANCE * numpy.minimum(abs(a), abs(b))


def agree(a: Value, b: Value) -> Value:
    """Returns where two values certainly agree, which is never where either is NaN."""
    return (a == b) | (abs(a - b) <= _TOLERANCE * numpy.minimum(abs(a), abs(b)))


def as_unsigned(operation: Callable[..., Value]) -> Callable[..., Value]:
    """Makes an operation treat exact operands as uint64, which is held in the bits of an int64."""

    def unsigned(*operands: Value) -> Value:
        if not all(map(is_exact, operands)):
            return operation(*operands)
        converted = (numpy.asarray(one, numpy.int64).astype(numpy.uint64) for one in operands)
        result = numpy.asarray(operation(*converted))
        result = result if result.dtype == bool else result.astype(numpy.int64)
        return result if result.ndim else result.item()

    return unsigned


def larger(a: Value, b: Value) -> Value:
    """Returns the maximum, keeping a NaN's payload, which NumPy does only on some CPUs."""
    if type(a) is int and type(b) is int:
        return max(a, b)
    return numpy.where((a > b) | (a != a), a, b)[()]


def smaller(a: Value, b: Value) -> Value:
    if type(a) is int and type(b) is int:
        return min(a, b)
    return numpy.where((a < b) | (a != a), a, b)[()]


def rows_of(vector: Value, lanes: int) -> list[Value]:
    """Splits a vector into its lanes, which are its first axis.

    A value without that axis is the same in every lane.
    """
    if not isinstance(vector, numpy.ndarray) or vector.ndim < 2:
        return [vector] * lanes
    return list(vector[:, 0] if vector.shape[1] == 1 else vector)


def vector_of(rows: list[Value]) -> Value:
    """Joins lanes into a vector. This undoes `rows_of`."""
    if all(row is rows[0] for row in rows):
        return rows[0]
    width = max(1 if is_uniform(row) else len(row) for row in rows)
    vector = numpy.empty((len(rows), width), int if all(map(is_exact, rows)) else float)
    for lane, row in enumerate(rows):
        vector[lane] = row
    return vector


def regrouped(rows: list[Value], count: int) -> list[Value]:
    """Reinterprets lanes as `count` elements with the same bytes.

    A wider element is the sum of its parts, so that splitting undoes joining.
    """
    if count == len(rows):
        return rows
    if count > len(rows):
        parts = count // len(rows)
        return [part for row in rows for part in [as_data(row) / parts] * parts]
    parts = len(rows) // count
    return [as_data(sum(rows[start : start + parts])) for start in range(0, len(rows), parts)]
