"""As serving stacks do, this keeps TileLang out of the way until a kernel is called."""

import functools
import importlib


class Lazy:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        return getattr(importlib.import_module(self._module), name)


tilelang, T = Lazy("tilelang"), Lazy("tilelang.language")


def device_kernel(function):
    return tilelang.jit(pass_configs={"tl.enable_fast_math": True})(function)


def deferred(function):
    compiled = functools.cache(lambda: tilelang.jit(out_idx=[-1])(function))

    def wrapper(*args, **kwargs):
        return compiled()(*args, **kwargs)

    return wrapper


def doubling_the_size(function):
    compiled = tilelang.jit(out_idx=[-1])(function)
    return lambda n: compiled(2 * n)


def piece(function):
    return T.macro(function)
