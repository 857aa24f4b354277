"""Reads and hooks the insides of `@tilelang.jit`, `@tilelang.autotune` and `tilelang.compile`."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tilelang
import tvm
from tilelang.autotuner.tuner import AutoTuneImpl
from tilelang.jit import JITImpl, JITKernel
from tilelang.language.eager.builder import Macro

from tld._protocol import values
from tld._protocol.model import Dimension
from tld_compiler.frontends.interface import BadRequest

# By name, because the attribute `tilelang.jit` is the decorator.
_module: Any = importlib.import_module("tilelang.jit")


class CompileOptions(NamedTuple):
    """Holds the options of a jit decorator or of a compile."""

    target: Any = None
    out_idx: Any = None
    pass_configs: dict[Any, Any] = {}
    compile_flags: list[str] = []
    execution_backend: str | None = None  # known only for a compile


def is_jit(kernel: Any) -> bool:
    """Says whether a value is a `@tilelang.jit` function."""
    return isinstance(kernel, JITImpl)


def without_autotuner(kernel: Any) -> Any:
    """Returns the jit function inside `@tilelang.autotune`, or any other value as it is."""
    return kernel.jit_impl if isinstance(kernel, AutoTuneImpl) else kernel


def without_caches(kernel: Any) -> Any:
    """Returns the function inside any `functools` caches."""
    while isinstance(kernel, functools._lru_cache_wrapper):
        kernel = kernel.__wrapped__
    return kernel


def is_macro(value: Any) -> bool:
    """Says whether a value is a `@T.macro`."""
    return isinstance(value, Macro)


def plain_jit(function: Any) -> Any:
    """Applies `@tilelang.jit` with no options."""
    return _module.jit(function)


def has_its_name(kernel: Any) -> bool:
    """Says whether the name of a jit function's `def` refers to it, and not to a wrapper."""
    function = function_of(kernel)
    first, *rest = function.__code__.co_qualname.split(".")
    found = function.__globals__.get(first)
    for part in rest:
        found = getattr(found, part, None)
    return without_autotuner(without_caches(found)) is kernel


def observe_creation(observer: Callable[[Any], None]) -> None:
    """Has `observer` called with each new jit function."""
    initialize = JITImpl.__post_init__

    def observed(kernel: Any) -> None:
        initialize(kernel)
        observer(kernel)

    JITImpl.__post_init__ = observed


@contextlib.contextmanager
def calls_diverted(function: Any, handler: Callable[..., Any]) -> Iterator[None]:
    """Answers each call of a jit function of `function` with `handler(kernel, *args, **kwargs)`."""
    call = JITImpl.__call__

    def diverted(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (handler if function_of(kernel) is function else call)(kernel, *args, **kwargs)

    JITImpl.__call__ = diverted
    try:
        yield
    finally:
        JITImpl.__call__ = call


def function_of(kernel: Any) -> Any:
    """Returns the user's function behind a jit function or a prim_func that no pass has rebuilt."""
    return getattr(kernel.func if is_jit(kernel) else kernel, "orig_func", None)


def options_of(kernel: Any) -> CompileOptions:
    """Returns the options of a jit function's decorator."""
    return _options(kernel.target, kernel.out_idx, kernel.pass_configs, kernel.compile_flags)


def runtime_parameters(kernel: Any) -> list[str]:
    """Returns the names of an eager kernel's tensors and scalars, in the order of its launch."""
    return list(kernel.func.tensor_args)


def constants(
    kernel: Any, args: list[Any], kwargs: dict[str, Any]
) -> list[tuple[str, Dimension, Any]]:
    """Returns the name, source and value of each `T.const` of an elaborated eager kernel."""
    bound = kernel.func._argument_binder.bind(tuple(args), kwargs)
    template = kernel.func.p1_cache[bound.p1_key]
    found = template._parse_phase2_key(**bound.tensor_args, **bound.compile_kwargs)
    return sorted(
        (
            name,
            Dimension(parameter.removesuffix("_handle"), axis, kind == "stride", name),
            int(value),
        )
        for (parameter, kind, axis, name), value in zip(
            template.matcher.values(), found, strict=True
        )
    )


def with_function_options(
    func: Any, out_idx: Any, pass_configs: dict[str, Any], flags: list[str]
) -> tuple[Any, dict[str, Any], list[str]]:
    """Merges in the options that `T.empty` and the annotations have put on a function."""
    attributes = func.attrs or {}
    if "tilelang_out_idx" in attributes:
        if out_idx is not None:
            message = "Out index conflict: `out_idx` is given for a kernel that returns `T.empty`"
            raise BadRequest("bad-option", message)
        out_idx = list(attributes["tilelang_out_idx"])
    pass_configs = dict(attributes.get("tilelang_pass_configs", {})) | pass_configs
    return out_idx, pass_configs, [*attributes.get("tilelang_compile_flags", []), *flags]


def intercept_compiles(handler: Callable[[Any, CompileOptions], Any]) -> None:
    """Answers every `tilelang.compile`, and every call of a jit function, with `handler`."""

    def cached(func: Any, out_idx: Any = None, **given: Any) -> Any:
        if func.attrs and "tilelang_out_idx" in func.attrs:
            out_idx = None  # it came from the function, and will again
        flags = given.get("compile_flags") or []
        flags = [flags] if isinstance(flags, str) else flags
        flags = flags[len(func.attrs.get("tilelang_compile_flags", [])) :]
        own = func.attrs.get("tilelang_pass_configs", {})
        configs = {
            name: value
            for name, value in (given.get("pass_configs") or {}).items()
            if name not in own or own[name] != value
        }
        options = _options(given.get("target"), out_idx, configs, flags)
        return handler(func, options._replace(execution_backend=given.get("execution_backend")))

    _module.cached = cached
    tilelang.par_compile = _module.par_compile = _compile_in_turn
    JITKernel.__new__ = lambda cls, func, *args, **given: _module.compile(func, *args, **given)


def _compile_in_turn(funcs: Any, *args: Any, **options: Any) -> list[Any]:
    for name in ("num_workers", "ignore_error", "executor"):
        options.pop(name, None)
    return [_module.compile(func, *args, **options) for func in funcs]


def intercept_lowering(
    handler: Callable[[Any, CompileOptions], Any], artifact: Callable[[], Any]
) -> None:
    """Tells `handler` of every `tilelang.lower`, which then returns `artifact()`."""

    def lower(func: Any, target: Any = None, *_: Any, **__: Any) -> Any:
        configs = dict(tvm.transform.PassContext.current().config)
        plain = {str(name): getattr(value, "value", value) for name, value in configs.items()}
        for function in func.functions.values() if isinstance(func, tvm.IRModule) else [func]:
            handler(function, _options(target, None, plain, None))
        return artifact()

    tilelang.lower = lower


def intercept_builds(handler: Callable[[Any, Any, Any, Callable[[], Any]], Any]) -> None:
    """Runs each jit function's Python through `handler(kernel, args, kwargs, build)`."""
    get_tir, compiled = JITImpl.get_tir, dict[str, Any]()

    def watched(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return handler(kernel, args, kwargs, lambda: get_tir(kernel, *args, **kwargs))

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        # The original runs the kernel's Python, to learn its style, before it gets to `get_tir`.
        kwargs.update(kwargs.pop("__tune_params", {}))
        try:
            key = f"{id(kernel)} {values.describe([args, kwargs])}"
        except values.Undescribable:
            key = f"{len(compiled)}"
        if key not in compiled:
            compiled[key] = kernel, kernel.compile(*args, **kwargs)
        _, built = compiled[key]
        if kernel.mode == "lazy":
            return built
        _, launch_arguments = kernel.func.parse_args(*args, **kwargs)
        return built(*launch_arguments.values())

    JITImpl.get_tir, JITImpl.__call__ = watched, call


def _options(target: Any, out_idx: Any, pass_configs: Any, flags: Any) -> CompileOptions:
    listed = [flags] if isinstance(flags, str) else list(flags or [])
    return CompileOptions(target, out_idx, dict(pass_configs or {}), listed)
