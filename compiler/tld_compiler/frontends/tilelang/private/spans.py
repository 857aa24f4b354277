"""Reads and writes the positions on TIR, through reflection, which every version has."""

import functools
from typing import Any

import tvm

_LINE_END = 1 << 20


def span_of(node: Any) -> Any:
    """Returns the span of a statement or a buffer, or None."""
    span = field_of(node.__class__, "span").getter(node)
    return span if span is not None and span.source_name is not None else None


def set_span(node: Any, span: Any) -> None:
    """Sets a node's span in place."""
    field_of(node.__class__, "span").setter(node, span)


def whole_line(file: str, line: int, column: int = 1) -> Any:
    """Returns a span from a column to the end of its line."""
    return tvm.ir.Span(_source(file), line, line, column, _LINE_END)


def place(node: Any, file: str, line: int) -> None:
    """Sets a node's span to a whole line."""
    set_span(node, whole_line(file, line))


@functools.cache
def _source(file: str) -> Any:
    return tvm.ir.SourceName(file)


@functools.cache
def field_of(kind: Any, name: str) -> Any:
    """Returns the getter and setter of a field of a TVM class, even of one that is read-only."""
    info = kind.__tvm_ffi_type_info__
    while not (found := [field for field in info.fields if field.name == name]):
        info = info.parent_type_info
    return found[0]
