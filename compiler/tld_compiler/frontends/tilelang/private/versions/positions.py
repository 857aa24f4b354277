"""Puts lines on statements and buffers. TileLang 0.1.12 knows the line, and does not keep it."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tvm_ffi
from tilelang import env, ir
from tilelang.language.eager.builder import Builder
from tvm import tirx

from tld_compiler.frontends.tilelang.private import spans

_HAS_SPANS = hasattr(ir, "make_span")
_BODIES = ("body", "then_case", "else_case", "block")

_NOT_COMPARED = 1 << 3  # kTVMFFIFieldFlagBitMaskSEqHashIgnore

_is_paused = False


class _FieldInfo(ctypes.Structure):
    """Mirrors the beginning of `TVMFFIFieldInfo`, in tvm-ffi's stable C interface."""

    _fields_ = [("name_doc_metadata", ctypes.c_size_t * 6), ("flags", ctypes.c_int64)]


class _TypeInfo(ctypes.Structure):
    """Mirrors the beginning of `TVMFFITypeInfo`."""

    _fields_ = [("identity", ctypes.c_uint64 * 6), ("fields", ctypes.POINTER(_FieldInfo))]


def make_spans_with(make_span: Callable[[str, int], Any]) -> None:
    """Has the builder give each statement and buffer the span that `make_span` returns."""
    if _HAS_SPANS:
        ir.make_span = make_span
        _see_into_warp_groups()
        return
    _leave_spans_out_of_equality()
    set_fileline, with_frame = Builder.set_fileline, Builder.with_frame

    def move_to_line(self: Any, filename: str, lineno: int, name: str) -> None:
        _place_new_statements(self, _current_span(self))
        set_fileline(self, filename, lineno, name)
        self._tld_span = None if _is_paused else make_span(filename, lineno)

    @contextlib.contextmanager
    def within(self: Any, frame: Any) -> Iterator[Any]:
        opened_at = _current_span(self)
        _place_new_statements(self, opened_at)
        with with_frame(self, frame) as value:
            yield value
            _place_new_statements(self, _current_span(self))
        _place_new_statements(self, opened_at)

    hide_hooks_from_builder()
    Builder.set_fileline, Builder.with_frame = move_to_line, within
    Builder.bind, Builder.arg = _placing_buffers(Builder.bind), _placing_buffers(Builder.arg)


def _see_into_warp_groups() -> None:
    """Gives the statements inside `with T.ws(...)` their own lines, and not that of the `with`."""
    current_frame = Builder._current_stmt_frame

    def innermost_frame(self: Any) -> Any:
        frame = current_frame(self)
        return frame.frames[-1] if type(frame).__name__ == "WarpSpecializeFrame" else frame

    Builder._current_stmt_frame = innermost_frame


def _leave_spans_out_of_equality() -> None:
    """Makes structural equality ignore spans, as the later versions do.

    Otherwise a line number would change a key, and what the passes merge.
    """
    info = tirx.Evaluate.__tvm_ffi_type_info__.parent_type_info
    get_type_info = tvm_ffi.LIB["TVMFFIGetTypeInfo"]
    get_type_info.restype = ctypes.POINTER(_TypeInfo)
    if [field.name for field in info.fields] == ["span"]:
        get_type_info(info.type_index).contents.fields.contents.flags |= _NOT_COMPARED


def hide_hooks_from_builder() -> None:
    """Has `Builder.bind` skip tld's frames as it reads the kernel's variables from its caller."""

    def parent_locals(self: Any) -> dict[str, Any]:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("tld_compiler."):
            frame = frame.f_back
        return frame.f_locals

    Builder.get_parent_locals = parent_locals


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Stops the builder from making spans."""
    global _is_paused
    _is_paused, env.is_span_enable = True, lambda: False
    try:
        yield
    finally:
        _is_paused = False
        del env.is_span_enable


def _current_span(builder: Any) -> Any:
    return vars(builder).get("_tld_span")


def _placing_buffers(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def placing(self: Any, *args: Any, **kwargs: Any) -> Any:
        value, span = method(self, *args, **kwargs), _current_span(self)
        if span is not None and isinstance(value, tirx.Buffer) and spans.span_of(value) is None:
            spans.set_span(value, span)
        return value

    return placing


def _place_new_statements(builder: Any, span: Any) -> None:
    frames = [] if span is None else builder.ir_builder.frames
    statements = getattr(frames[-1], "stmts", []) if frames else []
    for index in reversed(range(len(statements))):
        if not _place(statements[index], span):
            break


def _place(stmt: Any, span: Any) -> bool:
    """Gives a span to a statement and those inside it that lack one. Says whether it lacked one."""
    if not isinstance(stmt, tirx.Stmt) or spans.span_of(stmt) is not None:
        return False
    spans.set_span(stmt, span)
    for inner in [*getattr(stmt, "seq", []), *(getattr(stmt, name, None) for name in _BODIES)]:
        _place(inner, span)
    return True
