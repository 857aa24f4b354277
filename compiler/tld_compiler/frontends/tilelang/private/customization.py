"""Notices when user code has changed how TileLang lowers: by a callback, a registry or a patch."""

import contextlib
import functools
import gc
import re
import sys
import threading
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import tvm_ffi

from tld_compiler.frontends.registries import Registries

# Each callback, with the name of the function that TileLang itself registers for it, if any.
_CALLBACKS = {
    "tilelang_callback_cuda_compile": "tilelang_callback_cuda_compile",
    "tilelang_callback_cuda_validate": "tilelang_callback_cuda_validate",
    "tilelang_callback_cuda_postproc": None,
    "tilelang_callback_c_host_postproc": None,
    "tl.gemm.lower": "gemm_lower",
    "tl.gemm.infer_layout": "gemm_infer_layout",
    "tl.gemm_sp.lower": "gemm_sp_lower",
    "tl.gemm_sp.infer_layout": "gemm_sp_infer_layout",
}
_CALLBACK_MODULES = (
    *("tilelang.cuda.backend", "tilelang.engine.lower"),
    *("tilelang.tileop.gemm", "tilelang.tileop.gemm_sp"),
)
_LOWERING_PACKAGES = (
    *("tilelang.analysis", "tilelang.backend", "tilelang.cpu", "tilelang.cuda", "tilelang.engine"),
    *("tilelang.layout", "tilelang.tileop", "tilelang.transform"),
    *("tvm.tirx.transform", "tvm.s_tir.transform"),
)
# The language, in which TileLang's own operations are written, less the parts that tld wraps.
_LANGUAGE = re.compile(r"tilelang\.(cuda\.|utils\.)?language(?!\.eager)")
# Where the names in TileLang's modules come from when nobody has patched them.
_TOOLCHAIN = {
    *("tilelang", "tvm", "tvm_ffi", "torch", "numpy", "typing_extensions", "tld_compiler"),
    *(sys.stdlib_module_names - {"unittest"}),
}


class _Definition(NamedTuple):
    owner: str  # a module or a class
    namespace: Any
    name: str
    value: Any


_callbacks: dict[str, Any] = {}
_definitions: list[_Definition] = []
_registries: list[Registries] = []
_UNKNOWN = object()  # stands for an original that was replaced before the baseline


class _Probed(Exception):
    """Stops a function that `_leads_to` has called."""


def take_baseline(more_modules: tuple[str, ...] = (), exempt: str = "") -> None:
    """Remembers the callbacks, registries and functions of lowering as they are now.

    `more_modules` are watched too. A patch to the name `exempt` is ignored.
    """
    _callbacks.update({name: _registered(name) for name in _CALLBACKS})
    _definitions.clear()
    _registries[:] = [Registries(_LOWERING_PACKAGES)]
    for name, module in list(sys.modules.items()):
        is_lowering = name.startswith(_LOWERING_PACKAGES + more_modules) and ".language" not in name
        if is_lowering or _LANGUAGE.match(name):
            _remember(name, module)
            for value in vars(module).values():
                if isinstance(value, type) and value.__module__ == name:
                    _remember(f"{name}.{value.__name__}", value)
    _definitions[:] = [known for known in _definitions if f"{known.owner}.{known.name}" != exempt]


def find_earlier_changes() -> None:
    """Marks what user code changed before the baseline was taken, by where it is defined."""
    own = _functions_of_callback_modules()
    if not own.keys() >= set(filter(None, _CALLBACKS.values())) and gc.get_freeze_count():
        gc.unfreeze()  # servers freeze their heap before they fork, which hides it from a search
        own = _functions_of_callback_modules()
        gc.freeze()
    for name, function in _CALLBACKS.items():
        if function is None:
            _callbacks[name] = None
        elif function not in own or not _leads_to(_callbacks[name], own[function]):
            _callbacks[name] = _UNKNOWN
    for index, definition in enumerate(_definitions):
        if _package_of(definition.value) not in _TOOLCHAIN:
            _definitions[index] = definition._replace(value=_UNKNOWN)


def describe() -> str | None:
    """Says what has changed since the baseline, or returns None."""
    for name, original in _callbacks.items():
        current = _registered(name)
        if current is None or original is None or original is _UNKNOWN:
            changed = current is not original
        else:
            changed = not current.same_as(original)
        if changed:
            return f"the callback {name} is registered"
    for owner, namespace, name, original in _definitions:
        if (current := namespace.get(name)) is not original and (
            original is not _UNKNOWN or _package_of(current) not in _TOOLCHAIN
        ):
            return f"{owner}.{name} is patched"
    return _registries[0].change()


def registries_digest() -> str:
    """Returns a digest of the registries, as they were at the baseline."""
    return _registries[0].digest()


def _remember(name: str, owner: Any) -> None:
    namespace = vars(owner)
    _definitions.extend(
        _Definition(name, namespace, attribute, value)
        for attribute, value in namespace.items()
        if callable(value) or isinstance(value, staticmethod | classmethod | property)
    )


def _functions_of_callback_modules() -> dict[str, FunctionType]:
    """Searches the heap, since registering a function replaces it in its module."""
    namespaces = [vars(sys.modules[name]) for name in _CALLBACK_MODULES if name in sys.modules]
    referrers = gc.get_referrers(*namespaces)
    return {each.__name__: each for each in referrers if isinstance(each, FunctionType)}


def _registered(name: str) -> Any:
    return tvm_ffi.get_global_func(name, allow_missing=True)


def _package_of(value: Any) -> str:
    """Returns the top-level package whose code defines a value."""
    if isinstance(value, staticmethod | classmethod | MethodType):
        return _package_of(value.__func__)
    if isinstance(value, property | functools.partial):
        return _package_of(value.fget if isinstance(value, property) else value.func)
    if isinstance(value, FunctionType):  # not its `__module__`, which `functools.wraps` copies
        module = value.__globals__.get("__name__")
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    generated = str(module).startswith(("namedtuple_", "_cython_"))
    return "builtins" if generated else str(module).partition(".")[0]


def _leads_to(registered: Any, own: FunctionType) -> bool:
    """Says whether a registered function, which is opaque, is `own`, by calling it.

    TileLang's own gets an empty body meanwhile. Any other is stopped before its first line, which
    is not done to both because a process's first error through tvm-ffi takes two seconds.
    """
    empty, arrived = (lambda: None).__code__, []

    def stop_others(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code is not empty:
            raise _Probed

    def probe() -> None:
        with contextlib.suppress(Exception):
            sys.setprofile(stop_others)
            registered()
            sys.setprofile(None)
            arrived.append(True)

    body, own.__code__ = own.__code__, empty
    try:
        # In a thread, which leaves a profiler of the program's own alone.
        thread = threading.Thread(target=probe)
        thread.start()
        thread.join()
    finally:
        own.__code__ = body
    return bool(arrived)
