"""Hooks into a running program's compiles and elaborations, for `tld.install`."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tilelang.cache.kernel_cache import KernelCache
from tilelang.language.eager import builder

from tld_compiler.frontends.tilelang.private.versions import optional

# By name, because the attribute `tilelang.jit` is the decorator.
_jit: Any = importlib.import_module("tilelang.jit")


class CompileRequest(NamedTuple):
    """Holds the arguments of one compile that a program has asked for."""

    func: Any
    out_idx: Any
    options: dict[str, Any]  # the other arguments of its `JITKernel`
    through_cache: Callable[..., Any]  # compiles through TileLang's cache, with more in its key

    @property
    def pass_configs(self) -> dict[Any, Any]:
        return self.options.get("pass_configs") or {}

    @property
    def flags(self) -> list[Any]:
        given = self.options.get("compile_flags")
        return [given] if isinstance(given, str) else list(given or [])


def route_compiles(handler: Callable[[CompileRequest], Any]) -> None:
    """Answers `@jit`, `compile` and both kinds of `par_compile` with `handler`."""
    stock_cached = KernelCache.cached

    @functools.wraps(stock_cached)
    def cached(cache: Any, func: Any = None, out_idx: Any = None, *args: Any, **given: Any) -> Any:
        through_cache = functools.partial(stock_cached, cache, func, out_idx, *args, **given)
        return handler(CompileRequest(func, out_idx, given, through_cache))

    KernelCache.cached = cached
    optional.replace_process_pool(_in_threads)


def _in_threads(in_processes: Callable[..., Any]) -> Callable[..., Any]:
    """Replaces a pool of processes with threads, since the daemon's workers do the work."""

    @functools.wraps(in_processes)
    def compile_all(funcs: Any, **given: Any) -> Any:
        in_processes([], **given)  # checks the arguments
        return _jit.par_compile(funcs, **given, executor="thread")

    return compile_all


def observe_elaboration(
    on_jit_call: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], None],
    on_definition: Callable[[Any], None],
) -> None:
    """Calls these with each new prim_func. Their failures never reach the program."""
    stock_get_tir, stock_finish = _jit.JITImpl.get_tir, builder._patch_prim_func_attrs

    @functools.wraps(stock_get_tir)
    def get_tir(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        func = stock_get_tir(kernel, *args, **kwargs)
        with contextlib.suppress(Exception):
            on_jit_call(func, kernel, args, kwargs)
        return func

    def finish(*args: Any) -> Any:
        func = stock_finish(*args)
        with contextlib.suppress(Exception):
            on_definition(func)
        return func

    _jit.JITImpl.get_tir = get_tir
    builder._patch_prim_func_attrs = finish


def observe_failures(on_failure: Callable[[Exception, str], None]) -> None:
    """Calls `on_failure` with each error that leaves a kernel's body, and the kernel's name."""
    stock_prim_func = builder.Builder.prim_func

    @contextlib.contextmanager
    def prim_func(self: Any, name: str) -> Iterator[None]:
        with stock_prim_func(self, name):
            try:
                yield
            except Exception as error:
                with contextlib.suppress(Exception):
                    on_failure(error, name)
                raise

    builder.Builder.prim_func = prim_func
