"""Notices when user code has changed how TileLang lowers: by a callback, or by patching it."""

import contextlib
import functools
import os
import sys
import threading
from types import FrameType, FunctionType, MethodType
from typing import Any

import tilelang
import tvm_ffi

# With the number of arguments of TileLang's own, or None where it registers none.
_CALLBACKS = {
    "tilelang_callback_cuda_compile": 3,
    "tilelang_callback_cuda_validate": 1,
    "tilelang_callback_cuda_postproc": None,
    "tilelang_callback_c_host_postproc": None,
    "tl.gemm.lower": 6,
    "tl.gemm.infer_layout": 3,
    "tl.gemm_sp.lower": 5,
    "tl.gemm_sp.infer_layout": 3,
}
_LOWERING_PACKAGES = tuple(
    f"tilelang.{name}"
    for name in ("analysis", "backend", "cpu", "cuda", "engine", "layout", "tileop", "transform")
)
# Where the names in TileLang's modules come from when nobody has patched them.
_TOOLCHAIN = {
    *("tilelang", "tvm", "tvm_ffi", "torch", "numpy", "typing_extensions", "tld_compiler"),
    *(sys.stdlib_module_names - {"unittest"}),
}

_callbacks: dict[str, Any] = {}
_definitions: list[tuple[str, Any, str, Any]] = []
_UNKNOWN = object()  # stands for an original that was replaced before the baseline


class _Probed(Exception):
    pass


def take_baseline(more_modules: tuple[str, ...] = ()) -> None:
    _callbacks.update({name: _registered(name) for name in _CALLBACKS})
    _definitions.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith(_LOWERING_PACKAGES + more_modules) and ".language" not in name:
            _remember(name, module)
            for value in vars(module).values():
                if isinstance(value, type) and value.__module__ == name:
                    _remember(f"{name}.{value.__name__}", value)


def find_earlier_changes() -> None:
    """For a baseline taken after user code has run: tell its changes by where they are defined."""
    for name, count in _CALLBACKS.items():
        function = _callbacks[name]
        if function is not None and (count is None or not _is_tilelangs(function, count)):
            _callbacks[name] = None if count is None else _UNKNOWN
    for index, (owner, namespace, name, value) in enumerate(_definitions):
        if _package_of(value) not in _TOOLCHAIN:
            _definitions[index] = (owner, namespace, name, _UNKNOWN)


def describe() -> str | None:
    """What has changed since the baseline, if anything."""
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
    return None


def _remember(name: str, owner: Any) -> None:
    namespace = vars(owner)
    _definitions.extend(
        (name, namespace, attribute, value)
        for attribute, value in namespace.items()
        if callable(value) or isinstance(value, staticmethod | classmethod | property)
    )


def _registered(name: str) -> Any:
    return tvm_ffi.get_global_func(name, allow_missing=True)


def _package_of(value: Any) -> str:
    if isinstance(value, staticmethod | classmethod | MethodType):
        return _package_of(value.__func__)
    if isinstance(value, property | functools.partial):
        return _package_of(value.fget if isinstance(value, property) else value.func)
    if isinstance(value, FunctionType):  # not its `__module__`, which `functools.wraps` copies
        module = value.__globals__.get("__name__")
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    return "builtins" if str(module).startswith("namedtuple_") else str(module).partition(".")[0]


def _is_tilelangs(function: Any, count: int) -> bool:
    """A registered function is opaque, so call it and stop it before its first line."""
    files = []

    def stop(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            files.append(frame.f_code.co_filename)
            raise _Probed

    def probe() -> None:
        with contextlib.suppress(Exception):
            sys.setprofile(stop)
            function(*[None] * count)

    # In a thread, which leaves a profiler of the program's own alone.
    thread = threading.Thread(target=probe)
    thread.start()
    thread.join()
    return any(file.startswith(os.path.dirname(tilelang.__file__) + "/") for file in files)
