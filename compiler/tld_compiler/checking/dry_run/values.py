"""What the dry run computes with: a number, or a NumPy array whose last axis is the threads.

A value's type says how much is known of it, so NumPy's own rules carry that through arithmetic.

- An integer is the true value.
- A float comes from made-up inputs. Two such values differ only if real ones can.
- NaN is a value that the dry run cannot follow.
- A NaN with a payload is garbage: it comes from memory that nothing wrote, and the payload says
  which read that was.
"""

import enum
from typing import Any

import numpy

Value = Any
OPAQUE = numpy.float64("nan")
_QUIET_NAN, _PAYLOAD = 0x7FF8 << 48, (1 << 32) - 1
_TOLERANCE = 1e-9  # sums in another order
_LARGEST_INDEX = 2.0**52


class Doubt(enum.IntEnum):
    """What the path to a statement rests on."""

    NONE = 0
    SHARED_DATA = 1  # made-up data that all threads see alike
    OWN_DATA = 2  # each thread's own, which real inputs may keep from colliding
    OPAQUE = 3  # no input may lead here


def garbage(origin: int) -> Value:
    return numpy.int64(_QUIET_NAN | (origin + 1)).view(numpy.float64)


def origins(values: Value) -> Value:
    """For each element, which read it is garbage from, or -1."""
    values = numpy.asarray(values, numpy.float64)
    return numpy.where(values != values, values.view(numpy.int64) & _PAYLOAD, 0) - 1


def is_known(value: Value) -> bool:
    return type(value) in (int, bool) or value.dtype.kind != "f"


def is_uniform(value: Value) -> bool:
    return not isinstance(value, numpy.ndarray) or value.ndim == 0


def has_any(flags: Value) -> bool:
    return bool(numpy.count_nonzero(flags))


def as_data(value: Value) -> Value:
    return value * numpy.float64(1) if is_known(value) else value


def as_integers(value: Value) -> Value:
    if is_known(value):
        return value
    return numpy.where(abs(value) < _LARGEST_INDEX, value, 0).astype(numpy.int64)[()]


def doubt_of(value: Value) -> Doubt:
    if is_known(value):
        return Doubt.NONE
    if has_any(value != value):
        return Doubt.OPAQUE
    return Doubt.SHARED_DATA if is_uniform(value) else Doubt.OWN_DATA


def no_surer_than(result: Value, *inputs: Value) -> Value:
    """For an operation that does not carry doubt by itself. Garbage may be masked off by it."""
    for value in inputs:
        if not is_known(value):
            is_lost = value != value
            result = numpy.where(is_lost, OPAQUE, result)[()] if has_any(is_lost) else result
            result = as_data(result)
    return result


def differ(a: Value, b: Value) -> Value:
    """Surely: never where either is NaN."""
    return abs(a - b) > _TOLERANCE * numpy.minimum(abs(a), abs(b))


def agree(a: Value, b: Value) -> Value:
    """Surely: never where either is NaN."""
    return (a == b) | (abs(a - b) <= _TOLERANCE * numpy.minimum(abs(a), abs(b)))


def larger(a: Value, b: Value) -> Value:
    """NumPy's `maximum` keeps a NaN's payload on some CPUs only."""
    if type(a) is int and type(b) is int:
        return max(a, b)
    return numpy.where((a > b) | (a != a), a, b)[()]


def smaller(a: Value, b: Value) -> Value:
    if type(a) is int and type(b) is int:
        return min(a, b)
    return numpy.where((a < b) | (a != a), a, b)[()]


def rows_of(vector: Value, lanes: int) -> list[Value]:
    """A vector's lanes are its first axis. One without that axis is the same in every lane."""
    if not isinstance(vector, numpy.ndarray) or vector.ndim < 2:
        return [vector] * lanes
    return list(vector[:, 0] if vector.shape[1] == 1 else vector)


def vector_of(rows: list[Value]) -> Value:
    if all(row is rows[0] for row in rows):
        return rows[0]
    width = max(1 if is_uniform(row) else len(row) for row in rows)
    vector = numpy.empty((len(rows), width), int if all(map(is_known, rows)) else float)
    for lane, row in enumerate(rows):
        vector[lane] = row
    return vector


def regrouped(rows: list[Value], count: int) -> list[Value]:
    """The same bytes as `count` elements. Wider ones are sums, so that splitting undoes joining."""
    if count == len(rows):
        return rows
    if count > len(rows):
        parts = count // len(rows)
        return [part for row in rows for part in [as_data(row) / parts] * parts]
    parts = len(rows) // count
    return [as_data(sum(rows[start : start + parts])) for start in range(0, len(rows), parts)]
