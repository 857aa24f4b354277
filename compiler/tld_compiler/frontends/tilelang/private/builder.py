"""Hooks into TileLang's builder, for what it knows only while it elaborates.

A span has no field for a macro's call sites. Its column, which TileLang always sets to 1,
carries an index into a table here.
"""

import ast
import contextlib
import functools
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import tvm
from tilelang.language.eager import builder as eager
from tilelang.language.eager.ast import DSLMutator
from tilelang.language.eager.builder import Builder, Macro
from tvm.script.ir_builder.tirx import frame as frames

from tld._errors import is_machine_failure
from tld._protocol.model import Position
from tld_compiler.frontends.tilelang.private import spans
from tld_compiler.frontends.tilelang.private.versions import positions

_RUN_TIME_FRAMES = (frames.ThenFrame, frames.ElseFrame, frames.ForFrame, frames.WhileFrame)

_call_chains: list[list[Position]] = []
_observing = True


class BuilderListener(Protocol):
    """Receives an event for each thing that the Python of one prim_func does."""

    def bound(self, name: str, value: Any, is_loop_target: bool) -> None: ...
    def read(self, name: str, value: Any) -> None: ...
    def stored(self, value: Any) -> None: ...
    def tested(self, condition: Any) -> None: ...
    def discarded(self) -> None: ...
    def returned_nothing(self, macro: str, end: Position, call: Position) -> None: ...
    def warned(self, message: str) -> None: ...
    def finished(self, func: Any) -> None: ...


class BuilderState:
    """Reads the state of one of TileLang's builders."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    @property
    def is_draft(self) -> bool:
        """Says whether this is an eager kernel's first run, with symbols for its constants."""
        return bool(self._builder.eager_jit == "phase1")

    @property
    def places(self) -> list[Position]:
        """Lists the current line, then the macro calls that led to it."""
        stack = [*self._builder.macro_fileline_stack, _line_of(self._builder)]
        return [Position(_path(file), line) for file, line, _ in reversed(stack)]

    @property
    def place(self) -> tuple[str, int]:
        file, line, _ = _line_of(self._builder)
        return _path(file), line

    @property
    def macro(self) -> str:
        """Gives the name of the macro that runs now, or ""."""
        return _line_of(self._builder)[2] if self._builder.macro_fileline_stack else ""

    @property
    def scope(self) -> object:
        """Gives an object that identifies the current call of a macro, or the prim_func's body."""
        return self._builder.name_inside_frame

    def region(self) -> Any:
        """Returns the innermost branch or loop that runs on the device, if there is one."""
        found = (frame for frame in reversed(self._builder.frames))
        return next((frame for frame in found if isinstance(frame, _RUN_TIME_FRAMES)), None)

    def is_open(self, region: Any) -> bool:
        """Says whether the builder is still inside a region."""
        return region is None or any(frame is region for frame in self._builder.frames)

    def construct(self, region: Any) -> Any:
        """Returns the `if` that an open branch belongs to, or a loop itself."""
        if not isinstance(region, frames.ThenFrame | frames.ElseFrame):
            return region
        stack = self._builder.frames
        return next(stack[at - 1] for at, frame in enumerate(stack) if frame is region)


def untranslatable(error: BaseException) -> Position | None:
    """Returns the statement that TileLang could not translate, if that is what the error says."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        translator, node = frame.f_locals.get("self"), frame.f_locals.get("node")
        if isinstance(translator, DSLMutator) and isinstance(node, ast.stmt):
            file = translator.filename
            return Position(file if "/" in file else translator.globals["__file__"], node.lineno)
    return None


def is_branch(region: Any) -> bool:
    """Says whether a region is a branch of an `if`, and not a loop."""
    return isinstance(region, frames.ThenFrame | frames.ElseFrame)


def observe(make: Callable[[BuilderState], BuilderListener]) -> None:
    """Gives each builder a listener from `make`. What the builder does stays as it was."""

    def observer(builder: Any) -> BuilderListener | None:
        if not _observing or builder is None:
            return None
        if "_tld_observer" not in vars(builder):
            builder._tld_observer = make(BuilderState(builder))
        found: BuilderListener = builder._tld_observer
        return found

    def hook(method: str, notify: Callable[..., None], ahead: bool = False) -> None:
        original = getattr(Builder, method)

        @functools.wraps(original)
        def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
            listener = observer(self)
            if listener and ahead:
                notify(listener, *args, **kwargs)
            result = original(self, *args, **kwargs)
            if listener and not ahead:
                try:
                    notify(listener, result, *args, **kwargs)
                except Exception as error:  # a listener's bug must not fail a sound kernel
                    if is_machine_failure(error):
                        raise
            return result

        setattr(Builder, method, hooked)

    def bound(listener: BuilderListener, value: Any, name: str, *_: Any, **__: Any) -> None:
        builder = Builder.current()
        listener.bound(name, value, vars(builder).get("_tld_loop") == _line_of(builder))

    def looping(*_: Any) -> None:
        Builder.current()._tld_loop = _line_of(Builder.current())

    positions.hide_hooks_from_builder()
    hook("bind", bound)
    hook("ctx_for", looping, ahead=True)
    hook("aug_assign", lambda listener, value, *_, name="": listener.bound(name, value, False))
    hook("rval", lambda listener, value, name, _: listener.read(name, value))
    hook(
        "assign_slice", lambda listener, to, at, value, *_: _store(listener, to, value), ahead=True
    )
    hook(
        "aug_assign_slice",
        lambda listener, op, to, at, value: _store(listener, to, value),
        ahead=True,
    )
    hook("ctx_if", lambda listener, condition: listener.tested(condition), ahead=True)
    hook("eval", lambda listener, *_: listener.discarded(), ahead=True)
    hook("get", lambda listener, func: listener.finished(func))
    _observe_macros(lambda: observer(Builder.current()))
    _observe_warnings(lambda: observer(Builder.current()))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Turns off listeners and positions during lowering, which runs macros of TileLang's own.

    Without lines of their own, the statements that they make take the site of the operation that
    they stand for.
    """
    global _observing
    _observing = False
    try:
        with positions.paused():
            yield
    finally:
        _observing = True


def _store(listener: BuilderListener, target: Any, value: Any) -> None:
    if isinstance(target, tvm.tirx.Buffer):
        listener.stored(value)


def _observe_macros(current: Callable[[], BuilderListener | None]) -> None:
    call = Macro.__call__

    @functools.wraps(call)
    def noting_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        builder = Builder.current()
        if not _observing or builder is None:
            return call(self, *args, **kwargs)
        calling, builder._tld_resumed = _line_of(builder), None
        result = call(self, *args, **kwargs)
        _resume(builder, calling)
        # A plain Python helper may drop the result, and the builder would not see it do so.
        caller = sys._getframe(1)
        in_kernel = "__tb" in caller.f_code.co_freevars
        if (
            result is None
            and in_kernel
            and "__tb.ret(" not in self.source
            and (listener := current())
        ):
            code = self.orig_func.__code__
            last = max(line for _, _, line in code.co_lines() if line)
            at = Position(caller.f_code.co_filename, caller.f_lineno)
            listener.returned_nothing(self.name, Position(code.co_filename, last), at)
        return result

    Macro.__call__ = noting_call


def _resume(builder: Any, calling: tuple[str, int, str]) -> None:
    """Puts the rest of a calling statement on its own line, and not on the macro's last.

    The builder's own idea of the line stays as it is, since `T.device_assert` prints it.
    """
    stale = builder.current_file, builder.current_line, builder.current_macro_name
    builder.set_fileline(*calling)
    builder.current_file, builder.current_line, builder.current_macro_name = stale
    builder._tld_resumed = stale, calling


def _line_of(builder: Any) -> tuple[str, int, str]:
    """Returns a builder's file, line and macro name, with the correction that `_resume` made."""
    current = builder.current_file, builder.current_line, builder.current_macro_name
    stale, calling = vars(builder).get("_tld_resumed") or (None, None)
    return calling if calling and current == stale else current


def _observe_warnings(current: Callable[[], BuilderListener | None]) -> None:
    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and (listener := current()):
            listener.warned(record.getMessage())
        return True

    eager.logger.addFilter(note)


class _File(str):
    """Adds tld's data to a file's name as TileLang has it, which `T.device_assert` prints."""

    path: str  # 0.1.12 leaves out the folder
    chain: int = 0  # the number of its entry in `_call_chains`, or 0 outside macros


def _path(file: str) -> str:
    return file.path if isinstance(file, _File) else str(file)


def record_macro_calls() -> None:
    """Makes each new span lead to the macro calls that were under way when it was made."""

    def make_span(file: str, line: int) -> Any:
        return spans.whole_line(_path(file), line, 1 + getattr(file, "chain", 0))

    positions.make_spans_with(make_span)
    set_fileline = Builder.set_fileline

    def noting_set_fileline(self: Any, filename: str, lineno: int, name: str) -> None:
        file = _File(filename)
        is_whole = isinstance(filename, _File) or "/" in filename
        file.path = _path(filename) if is_whole else sys._getframe(1).f_code.co_filename
        if self.macro_fileline_stack:
            callers = reversed(self.macro_fileline_stack)
            _call_chains.append([Position(_path(caller), line) for caller, line, _ in callers])
            file.chain = len(_call_chains)
        set_fileline(self, file, lineno, name)

    Builder.set_fileline = noting_set_fileline


def macro_calls(span: Any) -> list[Position]:
    """Returns the calls that led to a span, innermost first."""
    chain = int(span.column) - 1
    return _call_chains[chain - 1] if 0 < chain <= len(_call_chains) else []
