"""The ways in which TileLang and its TVM ask about the GPU, other than through torch."""

from typing import Any

import tvm
from tilelang.carver.arch.driver import cuda_driver

from tld_compiler.pretend import cuda

_CUDA = 2  # in DLPack


def answer_from_pretend_gpu() -> None:
    device: Any = tvm.runtime.Device
    real = device._GetDeviceAttr

    def attribute(self: Any, kind: int, index: int, which: int) -> Any:
        if kind != _CUDA:
            return real(self, kind, index, which)
        return int(index == 0) if which == 0 else _tvm_attributes().get(which)

    device._GetDeviceAttr = attribute
    cuda_driver.get_device_attribute = lambda attr, device_id=0: _cuda_attributes().get(attr)


def _tvm_attributes() -> dict[int, Any]:
    """By `DeviceAttrKind`."""
    gpu = cuda.properties()
    return {
        1: gpu.max_threads_per_block,
        2: gpu.warp_size,
        3: gpu.shared_memory_per_block,
        4: f"{gpu.major}.{gpu.minor}",
        5: gpu.name,
        7: gpu.multi_processor_count,
        8: "[1024, 1024, 64]",
        9: cuda.REGISTERS,
        13: gpu.L2_cache_size,
        14: gpu.total_memory,
    }


def _cuda_attributes() -> dict[int, int]:
    """By `cudaDeviceAttr`."""
    gpu = cuda.properties()
    return {
        1: gpu.max_threads_per_block,
        8: gpu.shared_memory_per_block,
        10: gpu.warp_size,
        12: cuda.REGISTERS,
        16: gpu.multi_processor_count,
        38: gpu.L2_cache_size,
        39: gpu.max_threads_per_multi_processor,
        75: gpu.major,
        76: gpu.minor,
        81: gpu.shared_memory_per_multiprocessor,
        97: gpu.shared_memory_per_block_optin,
        108: gpu.L2_cache_size * 5 // 8,  # the part that may be set aside to persist
    }
