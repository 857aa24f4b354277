"""Asks the CUDA driver about the GPUs that this process may use. It creates no context."""

import ctypes
import functools
import sys
import uuid

from tld._protocol import wire
from tld._protocol.model import Device, Gpu, Gpus

_ATTRIBUTE_COUNT = 160  # CUDA 13.0 has 148
# The `CUdevice_attribute` behind each field of `Device`.
_DEVICE_ATTRIBUTES = {
    "major": 75,
    "minor": 76,
    "sm_count": 16,
    "shared_per_block": 97,
    "shared_per_sm": 81,
    "threads_per_sm": 39,
    "l2_cache": 38,
}


@functools.cache
def visible_gpus() -> list[Gpu]:
    """Returns the GPUs in CUDA's order, or none if there is no driver. This starts the driver."""
    count = ctypes.c_int()
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
        if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
            return []
    except (OSError, AttributeError):
        return []
    return [_describe(cuda, index) for index in range(count.value)]


def _describe(cuda: ctypes.CDLL, index: int) -> Gpu:
    handle, number, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name, identifier = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    cuda.cuDeviceGet(ctypes.byref(handle), index)
    cuda.cuDeviceGetName(name, len(name), handle)
    cuda.cuDeviceGetUuid_v2(identifier, handle)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
    attributes = [
        None if cuda.cuDeviceGetAttribute(ctypes.byref(number), which, handle) else number.value
        for which in range(_ATTRIBUTE_COUNT)
    ]
    sizes = {field: attributes[which] or 0 for field, which in _DEVICE_ATTRIBUTES.items()}
    device = Device(name=name.value.decode(), memory=memory.value, **sizes)
    return Gpu(device, str(uuid.UUID(bytes=identifier.raw)), attributes)


if __name__ == "__main__":
    sys.stdout.buffer.write(wire.pack(Gpus(visible_gpus())))
