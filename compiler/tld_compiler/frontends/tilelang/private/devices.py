"""Answers the questions that TileLang and its TVM ask about the GPU, other than through torch."""

import sys
from typing import Any

import tvm
from tilelang.carver.arch import driver

from tld_compiler.pretend_gpu import gpus

_CUDA = 2  # in DLPack
# TVM's `DeviceAttrKind`, and the `cudaDeviceAttr` that answers it
_CUDA_ATTRIBUTES = {1: 1, 2: 10, 3: 8, 6: 13, 7: 16, 9: 12, 13: 38}
# The values of `DeviceAttrKind` that no `cudaDeviceAttr` answers
_EXISTS, _COMPUTE_VERSION, _NAME, _MAX_THREAD_DIMENSIONS, _TOTAL_MEMORY = 0, 4, 5, 8, 14


def answer_from_pretend_gpu() -> None:
    """Replaces their queries of device attributes with those of the pretend GPU."""
    device: Any = tvm.runtime.Device
    real = device._GetDeviceAttr

    def attribute(self: Any, kind: int, index: int, which: int) -> Any:
        if kind != _CUDA:
            return real(self, kind, index, which)
        if which == _EXISTS:
            caller = sys._getframe(2)  # the frame between is the property `exist`
            return int(index < gpus.count(caller) if index else gpus.has_any(caller))
        return _tvm_attribute(which, index)

    device._GetDeviceAttr = attribute
    for module in (driver, driver.cuda_driver):
        module.get_device_attribute = lambda attr, device_id=0: gpus.attribute(attr, device_id)


def _tvm_attribute(which: int, index: int) -> Any:
    if which in _CUDA_ATTRIBUTES:
        return gpus.attribute(_CUDA_ATTRIBUTES[which], index)
    gpu = gpus.card(index)
    known = {
        _COMPUTE_VERSION: f"{gpu.major}.{gpu.minor}",
        _NAME: gpu.name,
        _MAX_THREAD_DIMENSIONS: "[1024, 1024, 64]",
        _TOTAL_MEMORY: gpu.memory,
    }
    if which not in known:
        gpus.note_made_up(f"it asks TVM for attribute {which} of the GPU, which tld lacks", None)
    return known.get(which)
