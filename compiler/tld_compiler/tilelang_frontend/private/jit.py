"""The insides of `@tilelang.jit`, `@tilelang.autotune` and `tilelang.compile`."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from tilelang.autotuner.tuner import AutoTuneImpl
from tilelang.jit import JITImpl, _merge_func_compile_args

from tld._protocol.model import Dimension
from tld_compiler.frontend import BadRequest


class CompileOptions(NamedTuple):
    target: Any = None
    out_idx: Any = None
    pass_configs: dict[Any, Any] = {}
    compile_flags: list[str] = []


def is_jit(kernel: Any) -> bool:
    return isinstance(kernel, JITImpl)


def without_autotuner(kernel: Any) -> Any:
    return kernel.jit_impl if isinstance(kernel, AutoTuneImpl) else kernel


def options_of(kernel: Any) -> CompileOptions:
    return _options(kernel.target, kernel.out_idx, kernel.pass_configs, kernel.compile_flags)


def runtime_parameters(kernel: Any) -> list[str]:
    """The tensors and scalars of an eager kernel, in the order of its launch."""
    return list(kernel.func.tensor_args)


def constants(
    kernel: Any, args: list[Any], kwargs: dict[str, Any]
) -> list[tuple[str, Dimension, Any]]:
    """Each `T.const` of an eager kernel that has been elaborated: name, source and value."""
    bound = kernel.func._argument_binder.bind(tuple(args), kwargs)
    template = kernel.func.p1_cache[bound.p1_key]
    found = template._parse_phase2_key(**bound.tensor_args, **bound.compile_kwargs)
    return sorted(
        (name, Dimension(parameter.removesuffix("_handle"), axis, kind == "stride"), int(value))
        for (parameter, kind, axis, name), value in zip(
            template.matcher.values(), found, strict=True
        )
    )


def with_function_options(
    func: Any, out_idx: Any, pass_configs: dict[str, Any], flags: list[str]
) -> tuple[Any, dict[str, Any], list[str]]:
    """Merge in what `T.empty`, `T.annotate_pass_configs` and the like have put on the function."""
    try:
        merged: tuple[Any, dict[str, Any], list[str]] = _merge_func_compile_args(
            func, out_idx, pass_configs, flags
        )
    except ValueError as error:
        raise BadRequest("bad-option", str(error)) from None
    return merged


def intercept_compiles(handler: Callable[[Any, CompileOptions], Any]) -> None:
    """Answer every `tilelang.compile`, and every call of a jit function, with `handler`."""

    def cached(func: Any, out_idx: Any = None, **given: Any) -> Any:
        if func.attrs and "tilelang_out_idx" in func.attrs:
            out_idx = None  # it came from the function, and will again
        flags = given.get("compile_flags") or []
        flags = [flags] if isinstance(flags, str) else flags
        flags = flags[len(func.attrs.get("tilelang_compile_flags", [])) :]
        return handler(
            func, _options(given.get("target"), out_idx, given.get("pass_configs"), flags)
        )

    # By name, because the attribute `tilelang.jit` is the decorator.
    importlib.import_module("tilelang.jit").cached = cached  # type: ignore[attr-defined]


def _options(target: Any, out_idx: Any, pass_configs: Any, flags: Any) -> CompileOptions:
    listed = [flags] if isinstance(flags, str) else list(flags or [])
    return CompileOptions(target, out_idx, dict(pass_configs or {}), listed)
