"""The local GPU. A child process asks the driver, so that the daemon never holds it open."""

import asyncio
import ctypes
import json
import os
import sys

from tld._daemon.base import notices
from tld._protocol.model import Context, Device

# CUdevice_attribute numbers, in the order of `Device`'s fields.
_ATTRIBUTES = (75, 76, 16, 97, 81, 39)
_L2_CACHE_SIZE = 38
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")
_PROBE_SECONDS = 20
_RETRY_SECONDS = 30  # a driver may still be loading, or a GPU being reset

_probes: dict[str | None, asyncio.Task[Device | None]] = {}


async def local_device(context: Context) -> Device | None:
    if not any(map(os.path.exists, _DRIVER_FILES)):
        return None
    visible = context.environ.get("CUDA_VISIBLE_DEVICES")
    if visible not in _probes:
        _probes[visible] = asyncio.create_task(_probe(context, visible))
    return await asyncio.shield(_probes[visible])


async def _probe(context: Context, visible: str | None) -> Device | None:
    relevant = {k: v for k, v in context.environ.items() if k.startswith(("CUDA_", "LD_LIBRARY"))}
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("CUDA_")}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        env=inherited | relevant,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), _PROBE_SECONDS)
    except TimeoutError:
        process.kill()
        notices.warn(
            f"the GPU's driver gave no answer in {_PROBE_SECONDS} s; tld builds without it"
        )
    else:
        if process.returncode == 0:
            return Device(*json.loads(output))
    asyncio.get_running_loop().call_later(_RETRY_SECONDS, _probes.pop, visible, None)
    return None


def _ask_driver() -> list[object]:
    cuda = ctypes.CDLL("libcuda.so.1")
    device, number, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0):
        sys.exit(1)

    def attribute(which: int) -> int:
        cuda.cuDeviceGetAttribute(ctypes.byref(number), which, device)
        return number.value

    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    facts = [attribute(which) for which in _ATTRIBUTES]
    return [name.value.decode(), *facts, memory.value, attribute(_L2_CACHE_SIZE)]


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
