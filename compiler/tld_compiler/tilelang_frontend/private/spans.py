"""Reads and writes the positions that TileLang keeps on TIR."""

from typing import Any

from tilelang import ir
from tvm import tirx


def span_of(node: Any) -> Any:
    """That of a statement or a buffer, or None."""
    return ir.get_buffer_span(node) if isinstance(node, tirx.Buffer) else ir.get_stmt_span(node)


def place(node: Any, file: str, line: int) -> None:
    setter = ir.set_buffer_span if isinstance(node, tirx.Buffer) else ir.set_stmt_span
    setter(node, ir.make_span(file, line))


def place_function(func: Any, file: str, line: int) -> None:
    ir.set_prim_func_span(func, ir.make_span(file, line))
