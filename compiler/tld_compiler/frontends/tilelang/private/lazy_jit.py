"""Spares `@tilelang.jit` the translations that go unused.

The decorator translates a function's Python for TileLang's builder, which takes longer than
running it does.
"""

import ast
import functools
import importlib
import inspect
from collections.abc import Collection
from typing import Any

from tilelang.language.eager import JITFunc, prim_func, utils
from tilelang.language.eager.ast import _try_eval

# By name, because the attribute `tilelang.jit` is the decorator.
_module: Any = importlib.import_module("tilelang.jit")


def install(own_file: str, wanted: Collection[str]) -> None:
    """Translates only the `wanted` jit functions of `own_file` at once, and others at first use."""

    def decorate(function: Any, eager_jit: bool) -> Any:
        assert eager_jit
        code = getattr(function, "__code__", None)
        if code is None or "<locals>" in code.co_qualname:
            return _translated(function)
        is_wanted = code.co_filename == own_file and code.co_qualname.partition(".")[0] in wanted
        return _translated(function) if is_wanted else _DeferredFunc(function)

    _module.prim_func = decorate
    # TileLang asks for each function's text up to four times, and each would tokenize it anew.
    block = functools.lru_cache(inspect.getblock)
    inspect.getblock = lambda lines: list(block(tuple(lines)))  # type: ignore[assignment]


class _DeferredFunc(JITFunc):
    """Stands for a jit function, and translates it when one of its attributes is first used."""

    def __init__(self, function: Any) -> None:
        self.orig_func = function
        self._globals = dict(function.__globals__)

    def __getattr__(self, name: str) -> Any:
        if "_globals" not in vars(self) or name.startswith("__"):
            return super().__getattr__(name)
        # Annotations are evaluated now, and must see the values that they would have seen then.
        live = self.orig_func.__globals__
        now = dict(live)
        live.update(self._globals)
        try:
            translated = _translated(self.orig_func)
        finally:
            live.update(now)
        del self._globals
        self.__dict__.update(vars(translated) | vars(self))
        return getattr(self, name)


def _translated(function: Any) -> Any:
    """Translates a function without the bodies of its prim_funcs, which translate themselves."""
    get_ast = utils.get_ast

    def without_kernel_bodies(of: Any) -> Any:
        tree = get_ast(of)
        for node in ast.walk(tree) if of is function else []:
            if isinstance(node, ast.FunctionDef) and _is_prim_func(node, function):
                node.body = [ast.copy_location(ast.Pass(), node)]
        return tree

    utils.get_ast = without_kernel_bodies
    try:
        return prim_func(function, eager_jit=True)
    finally:
        utils.get_ast = get_ast


def _is_prim_func(node: ast.FunctionDef, factory: Any) -> bool:
    """Says whether a nested function is a prim_func, by TileLang's own test for a factory."""
    return any(
        isinstance(decorator, ast.Attribute)
        and decorator.attr == "prim_func"
        and _try_eval(decorator, utils.get_func_nonlocals(factory), factory.__globals__)
        is prim_func
        for decorator in node.decorator_list
    )
