"""Which function and arguments gave a prim_func, so that the daemon can elaborate it again."""

import contextlib
import dis
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tld import _paths
from tld._protocol import values
from tld._protocol.dropin import KernelFunction
from tld._protocol.model import JIT_ARGUMENT, Position, Specialization
from tld_compiler.frontends.tilelang.ir import units
from tld_compiler.frontends.tilelang.private import jit, pipeline
from tld_compiler.frontends.tilelang.private.compile_hooks import CompileRequest
from tld_compiler.frontends.tilelang.private.jit import CompileOptions
from tld_compiler.user_code import binding

_NOTE = "_tld_maker"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Note(NamedTuple):
    """Holds no argument itself, since one may be a large tensor."""

    code: CodeType
    shown: dict[str, str] = {}
    expressions: dict[str, str] | None = None
    options: CompileOptions = CompileOptions()


def note_jit_made(kernel: Any) -> None:
    """A jit function inside a factory is asked for with the factory's arguments too."""
    with contextlib.suppress(Exception):
        factory, nested, _ = jit.function_of(kernel).__code__.co_qualname.partition(".<locals>")
        frames = (frame for frame in _users_frames() if frame.f_code.co_qualname == factory)
        if nested and (frame := next(frames, None)):
            setattr(kernel, _NOTE, _note(frame.f_code, _arguments_of(frame)))


def note_jit_call(func: Any, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    positional = dict(zip(kernel.signature.parameters, args, strict=False))
    given = positional | kwargs
    if kernel.mode != "lazy":
        runtime = jit.runtime_parameters(kernel)
        given = {name: value for name, value in given.items() if name not in runtime}
        given |= {name: value for name, _, value in jit.constants(kernel, list(args), kwargs)}
    code, factory = jit.function_of(kernel).__code__, getattr(kernel, _NOTE, None)
    # `*args` have no names to be recorded under.
    outer = (factory.expressions if factory else None) or {}
    note = _note(code, given if len(args) <= code.co_argcount else None, outer.values())
    if factory or jit.has_its_name(kernel):
        note = note._replace(options=jit.options_of(kernel))
    if not jit.has_its_name(kernel):
        note = _inside(factory or _Note(code, {}, {}), note)
    setattr(func, _NOTE, note)


def note_definition(func: Any) -> None:
    """Called as `@T.prim_func` finishes: in a plain factory, whose frame has its arguments."""
    frame = next(_users_frames(), None)
    if frame and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        setattr(func, _NOTE, _note(frame.f_code, _arguments_of(frame)))


def _inside(outer: _Note, inner: _Note) -> _Note:
    expressions = None
    is_known = outer.expressions is not None and inner.expressions is not None
    if is_known and outer.shown.keys().isdisjoint(inner.shown):
        named = {JIT_ARGUMENT: repr(inner.code.co_name)}
        expressions = (outer.expressions or {}) | (inner.expressions or {}) | named
    return _Note(outer.code, outer.shown | inner.shown, expressions, inner.options)


def _arguments_of(frame: FrameType) -> dict[str, Any] | None:
    """Those that are not the defaults, or None if what it was called with is lost."""
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or _stored_in(code) & {*names}:
        return None
    defaults = _defaults(frame)
    arguments = {name: frame.f_locals[name] for name in names if name != "cls"}
    return {k: v for k, v in arguments.items() if k not in defaults or v is not defaults[k]}


@functools.lru_cache(maxsize=256)
def _stored_in(code: CodeType) -> set[str]:
    stored: set[str] = set()
    for step in dis.get_instructions(code):
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF")):
            stored.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    return stored


def maker_of(request: CompileRequest) -> KernelFunction:
    func, caller = request.func, next(_users_frames(), None)
    call = Position(_path(caller.f_code), caller.f_lineno) if caller else None
    note: _Note | None = getattr(func, _NOTE, None)
    if note is None and hasattr(getattr(func, "orig_func", None), "__code__"):
        note = _Note(func.orig_func.__code__, {}, {})
    if note is None:
        name = str(func.attrs.get("global_symbol", "kernel")) if func.attrs else "kernel"
        return KernelFunction(call.file if call else "", name, call.line if call else 1)
    specialization = None
    if note.expressions is not None:
        with contextlib.suppress(Exception):  # an option that cannot be written costs the record
            layer = _added_options(request, note.options)
            specialization = Specialization(
                "recorded", note.expressions, [], [layer] if layer else []
            )
    code = note.code
    return KernelFunction(
        _path(code), code.co_qualname, code.co_firstlineno, note.shown, specialization, call
    )


def _note(code: CodeType, arguments: dict[str, Any] | None, beside: Iterable[str] = ()) -> _Note:
    if arguments is None:
        return _Note(code)
    expressions = None
    with contextlib.suppress(values.Undescribable):
        _, expressions = values.describe_call([], arguments, code.co_filename, beside)
    shown = {name: binding.shown(value) for name, value in arguments.items()}
    return _Note(code, shown, expressions)


def _defaults(frame: FrameType) -> dict[str, Any]:
    function = frame.f_globals.get(frame.f_code.co_name)
    if not callable(function):
        return {}
    return {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
    }


def _added_options(request: CompileRequest, own: CompileOptions) -> dict[str, str]:
    """What the caller of `tilelang.compile` gave beyond the kernel's own options."""
    out_idx, configs, flags = jit.with_function_options(
        request.func, own.out_idx, pipeline.named(own.pass_configs), list(own.compile_flags)
    )
    configs = units.plain(pipeline.named(configs))
    given_configs = units.plain(pipeline.named(request.pass_configs))
    added = {
        "out_idx": None if request.out_idx == out_idx else request.out_idx,
        "pass_configs": {k: v for k, v in sorted(given_configs.items()) if configs.get(k) != v}
        or None,
        "compile_flags": units.plain(request.flags[len(flags) :]) or None,
    }
    return {name: values.describe(value) for name, value in added.items() if value is not None}


def is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    file = frame.f_code.co_filename
    standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and not _paths.is_installed(file)
    is_native = file.endswith((".cc", ".h", ".pxi"))  # tvm-ffi adds frames for C++
    return (
        not is_native
        and package not in ("tilelang", "tvm", "tvm_ffi", "tld", "tld_compiler")
        and not standard
    )


def _users_frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_users(frame):
            yield frame
        frame = frame.f_back


def _path(code: CodeType) -> str:
    """Return the path at which an import finds the same neighbours as this code has."""
    main = sys.modules["__main__"]
    # Python searches the folder of a linked script's target, and that of a linked module itself.
    is_script = not main.__spec__ and code.co_filename == getattr(main, "__file__", None)
    return os.path.realpath(code.co_filename) if is_script else _paths.absolute(code.co_filename)
