"""Notices user code that changes how TVM lowers, which a fresh worker would know nothing of."""

from typing import Any

import tvm
import tvm_ffi
from tvm.tirx import compilation_pipeline

_baseline: list[object] = []
_registrations: list[object] = []


def take_baseline() -> None:
    for name in ("RegisterOpAttr", "RegisterOpLowerIntrinsic", "OpSetAttr"):
        if hasattr(tvm.ir._ffi_api, name):
            setattr(tvm.ir._ffi_api, name, _noted(getattr(tvm.ir._ffi_api, name)))
    _baseline[:] = _state()


def is_present() -> bool:
    return bool(_registrations) or _state() != _baseline


def _state() -> list[object]:
    """Callbacks such as `tvm_callback_cuda_postproc` are global functions."""
    names = tvm_ffi.registry.list_global_func_names()
    return [set(map(str, names)), dict(compilation_pipeline.PIPELINE_MAP)]


def _noted(register: Any) -> Any:
    def note_and_register(*arguments: Any) -> Any:
        _registrations.append(arguments)
        return register(*arguments)

    return note_and_register
