"""Tracks which function and arguments gave a prim_func, so the daemon can elaborate it again."""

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

_CALL_INFO = "_tld_call_info"  # an attribute of prim_funcs and jit functions
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _CallInfo(NamedTuple):
    """Describes the call that made a kernel. It holds no argument, which may be a large tensor."""

    code: CodeType
    shown: dict[str, str] = {}
    expressions: dict[str, str] | None = None
    options: CompileOptions = CompileOptions()


def note_jit_created(kernel: Any) -> None:
    """Remembers the factory's arguments on a jit function that is created inside a factory."""
    with contextlib.suppress(Exception):
        factory, nested, _ = jit.function_of(kernel).__code__.co_qualname.partition(".<locals>")
        frames = (frame for frame in _user_frames() if frame.f_code.co_qualname == factory)
        if nested and (frame := next(frames, None)):
            setattr(kernel, _CALL_INFO, _call_info(frame.f_code, _arguments_of(frame)))


def note_jit_call(func: Any, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Remembers the compile-time arguments of a jit function on the prim_func that it gave."""
    positional = dict(zip(kernel.signature.parameters, args, strict=False))
    given = positional | kwargs
    if kernel.mode != "lazy":
        runtime = jit.runtime_parameters(kernel)
        given = {name: value for name, value in given.items() if name not in runtime}
        given |= {name: value for name, _, value in jit.constants(kernel, list(args), kwargs)}
    code, factory = jit.function_of(kernel).__code__, getattr(kernel, _CALL_INFO, None)
    # `*args` have no names to be recorded under.
    outer = (factory.expressions if factory else None) or {}
    info = _call_info(code, given if len(args) <= code.co_argcount else None, outer.values())
    if factory or jit.has_its_name(kernel):
        info = info._replace(options=jit.options_of(kernel))
    if not jit.has_its_name(kernel):
        info = _combined(factory or _CallInfo(code, {}, {}), info)
    setattr(func, _CALL_INFO, info)


def note_definition(func: Any) -> None:
    """Remembers a plain factory's arguments on a prim_func, as `@T.prim_func` finishes in it."""
    frame = next(_user_frames(), None)
    if frame and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        setattr(func, _CALL_INFO, _call_info(frame.f_code, _arguments_of(frame)))


def _combined(outer: _CallInfo, inner: _CallInfo) -> _CallInfo:
    """Joins the call of a factory and the call of the jit function that it returned."""
    expressions = None
    is_known = outer.expressions is not None and inner.expressions is not None
    if is_known and outer.shown.keys().isdisjoint(inner.shown):
        named = {JIT_ARGUMENT: repr(inner.code.co_name)}
        expressions = (outer.expressions or {}) | (inner.expressions or {}) | named
    return _CallInfo(outer.code, outer.shown | inner.shown, expressions, inner.options)


def _arguments_of(frame: FrameType) -> dict[str, Any] | None:
    """Returns a frame's arguments that are not defaults, or None if they cannot be recovered."""
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or _assigned_names(code) & {
        *names
    }:
        return None
    defaults = _defaults(frame)
    arguments = {name: frame.f_locals[name] for name in names if name != "cls"}
    return {k: v for k, v in arguments.items() if k not in defaults or v is not defaults[k]}


@functools.lru_cache(maxsize=256)
def _assigned_names(code: CodeType) -> set[str]:
    stored: set[str] = set()
    for step in dis.get_instructions(code):
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF")):
            stored.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    return stored


def function_of(request: CompileRequest) -> KernelFunction:
    """Returns the function, the arguments and the call site behind a compile, as far as known."""
    func, caller = request.func, next(_user_frames(), None)
    call = Position(_path(caller.f_code), caller.f_lineno) if caller else None
    info: _CallInfo | None = getattr(func, _CALL_INFO, None)
    if info is None and hasattr(getattr(func, "orig_func", None), "__code__"):
        info = _CallInfo(func.orig_func.__code__, {}, {})
    if info is None:
        name = str(func.attrs.get("global_symbol", "kernel")) if func.attrs else "kernel"
        return KernelFunction(call.file if call else "", name, call.line if call else 1)
    specialization = None
    if info.expressions is not None:
        with contextlib.suppress(Exception):  # an option that cannot be written costs the record
            layer = _added_options(request, info.options)
            specialization = Specialization(
                "recorded", info.expressions, [], [layer] if layer else []
            )
    code = info.code
    return KernelFunction(
        _path(code), code.co_qualname, code.co_firstlineno, info.shown, specialization, call
    )


def _call_info(
    code: CodeType, arguments: dict[str, Any] | None, beside: Iterable[str] = ()
) -> _CallInfo:
    if arguments is None:
        return _CallInfo(code)
    expressions = None
    with contextlib.suppress(values.Undescribable):
        _, expressions = values.describe_call([], arguments, code.co_filename, beside)
    shown = {name: binding.shown(value) for name, value in arguments.items()}
    return _CallInfo(code, shown, expressions)


def _defaults(frame: FrameType) -> dict[str, Any]:
    function = frame.f_globals.get(frame.f_code.co_name)
    if not callable(function):
        return {}
    return {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
    }


def _added_options(request: CompileRequest, own: CompileOptions) -> dict[str, str]:
    """Returns the options that the caller of `tilelang.compile` gave beyond the kernel's own."""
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


def is_user_frame(frame: FrameType) -> bool:
    """Says whether a frame is outside the compiler, tld and the standard library."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    file = frame.f_code.co_filename
    standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and not _paths.is_installed(file)
    is_native = file.endswith((".cc", ".h", ".pxi"))  # tvm-ffi adds frames for C++
    return (
        not is_native
        and package not in ("tilelang", "tvm", "tvm_ffi", "tld", "tld_compiler")
        and not standard
    )


def _user_frames() -> Iterator[FrameType]:
    """Yields the frames of user code on this stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_user_frame(frame):
            yield frame
        frame = frame.f_back


def _path(code: CodeType) -> str:
    """Returns the path at which an import finds the same neighbours as this code has."""
    main = sys.modules["__main__"]
    # Python searches the folder of a linked script's target, and that of a linked module itself.
    is_script = not main.__spec__ and code.co_filename == getattr(main, "__file__", None)
    return os.path.realpath(code.co_filename) if is_script else _paths.absolute(code.co_filename)
