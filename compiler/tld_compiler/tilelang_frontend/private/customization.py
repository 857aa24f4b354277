"""Notices when user code has changed how TileLang lowers: by a callback, or by patching it."""

import sys
from typing import Any

import tvm_ffi

_CALLBACKS = (
    "tilelang_callback_cuda_compile",
    "tilelang_callback_cuda_validate",
    "tilelang_callback_cuda_postproc",
    "tilelang_callback_c_host_postproc",
    "tl.gemm.lower",
    "tl.gemm.infer_layout",
    "tl.gemm_sp.lower",
    "tl.gemm_sp.infer_layout",
)
_LOWERING_PACKAGES = tuple(
    f"tilelang.{name}"
    for name in ("analysis", "backend", "cpu", "cuda", "engine", "layout", "tileop", "transform")
)

_callbacks: dict[str, Any] = {}
_definitions: list[tuple[str, Any, str, Any]] = []


def take_baseline() -> None:
    _callbacks.update({name: _registered(name) for name in _CALLBACKS})
    _definitions.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith(_LOWERING_PACKAGES) and ".language" not in name:
            _remember(name, module)
            for value in vars(module).values():
                if isinstance(value, type) and value.__module__ == name:
                    _remember(f"{name}.{value.__name__}", value)


def describe() -> str | None:
    """What has changed since the baseline, if anything."""
    for name, original in _callbacks.items():
        current = _registered(name)
        if (current is None) != (original is None) or (current and not current.same_as(original)):
            return f"the callback {name} is registered"
    for owner, namespace, name, original in _definitions:
        if namespace.get(name) is not original:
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
