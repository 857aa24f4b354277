"""Asks the CUDA driver about the GPUs that this process may use. It creates no context."""

import ctypes
import functools
import sys
import uuid

from tld._protocol import wire
from tld._protocol.model import Device, Gpu, Gpus

_ATTRIBUTE_COUNT = 160  # CUDA 13.0 has 148
# Numbers of `CUdevice_attribute`, in the order of the fields of `Device`.
_OF_A_DEVICE = (75, 76, 16, 97, 81, 39)
_L2_CACHE_SIZE = 38


@functools.cache
def visible_gpus() -> list[Gpu]:
    """Returns them in CUDA's order, or none if there is no driver. This starts the driver."""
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
    sizes = [attributes[which] or 0 for which in _OF_A_DEVICE]
    device = Device._make([name.value.decode(), *sizes, memory.value, attributes[_L2_CACHE_SIZE]])
    return Gpu(device, str(uuid.UUID(bytes=identifier.raw)), attributes)


if __name__ == "__main__":
    sys.stdout.buffer.write(wire.pack(Gpus(visible_gpus())))
