"""Loads TileLang's timer without TileLang's TVM, which cannot share a process with Apache TVM."""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

# Their `__init__` files load the compiler. The timer's own modules need only torch.
_PACKAGES = ("tilelang", "tilelang.profiler", "tilelang.utils")


@functools.cache
def timer() -> Callable[..., Any]:
    """Returns `tilelang.profiler.do_bench`."""
    borrowed = "tilelang" not in sys.modules
    spec = importlib.util.find_spec("tilelang")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("No module named 'tilelang'", name="tilelang")
    for name in _PACKAGES if borrowed else ():
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [
            f"{spec.submodule_search_locations[0]}/{name.partition('.')[2]}"
        ]
    try:
        do_bench: Callable[..., Any] = importlib.import_module("tilelang.profiler.bench").do_bench
    finally:
        for name in list(sys.modules) if borrowed else ():
            if name.partition(".")[0] == "tilelang":
                del sys.modules[name]
    return do_bench
