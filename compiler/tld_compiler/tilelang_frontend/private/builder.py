"""Saves a macro's call sites, which TileLang knows only while it elaborates.

A span has no field for them. Its column, which TileLang always sets to 1, carries an index into a
table here.
"""

from typing import Any

import tvm
from tilelang import ir
from tilelang.language.eager.builder import Builder

from tld._protocol.model import Position

_call_chains: list[list[Position]] = []


class _FileInMacro(str):
    """A file name that remembers the calls under way, until a span is made from it."""

    chain: int


def record_macro_calls() -> None:
    set_fileline, make_span = Builder.set_fileline, ir.make_span

    def noting_set_fileline(self: Any, filename: str, lineno: int, name: str) -> None:
        if self.macro_fileline_stack:
            callers = reversed(self.macro_fileline_stack)
            _call_chains.append([Position(str(file), line) for file, line, _ in callers])
            filename = _FileInMacro(filename)
            filename.chain = len(_call_chains)
        set_fileline(self, filename, lineno, name)

    def noting_make_span(file: str, line: int) -> Any:
        if isinstance(file, _FileInMacro):
            return tvm.ir.Span(tvm.ir.SourceName(str(file)), line, line, 1 + file.chain, 1 << 20)
        return make_span(file, line)

    Builder.set_fileline = noting_set_fileline
    ir.make_span = noting_make_span


def macro_calls(span: Any) -> list[Position]:
    """The calls that led to a span, innermost first."""
    chain = int(span.column) - 1
    return _call_chains[chain - 1] if 0 < chain <= len(_call_chains) else []
