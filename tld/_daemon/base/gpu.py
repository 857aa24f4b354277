"""This module finds the local GPUs. A child process asks, so the daemon never opens the driver."""

import asyncio
import os
import sys

from tld import _cuda_driver
from tld._daemon.base import notices
from tld._protocol import wire
from tld._protocol.model import Context, Device, Gpus

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")
_CHOOSING_GPUS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_PROBE_SECONDS = 20
_RETRY_SECONDS = 30  # a driver may still be loading, or a GPU being reset

_Choice = tuple[str | None, ...]
_probes: dict[_Choice, asyncio.Task[Gpus]] = {}


async def local_device(context: Context) -> Device | None:
    """Returns the GPU that a new process of the client's would use, if there is one."""
    visible = (await _local_gpus(context)).visible
    return visible[0].device if visible else None


async def gpus_with(device: Device, context: Context) -> Gpus:
    """Returns the client's GPUs if `device` is its current one, and otherwise no GPUs."""
    gpus = context.gpus if context.gpus.visible else await _local_gpus(context)
    return gpus if gpus.visible and gpus.visible[gpus.current].device == device else Gpus()


async def _local_gpus(context: Context) -> Gpus:
    if not any(map(os.path.exists, _DRIVER_FILES)):
        return Gpus()
    choice = tuple(map(context.environ.get, _CHOOSING_GPUS))
    if choice not in _probes:
        _probes[choice] = asyncio.create_task(_probe(context, choice))
    return await asyncio.shield(_probes[choice])


async def _probe(context: Context, choice: _Choice) -> Gpus:
    """Asks the driver in a child process. An empty answer is forgotten after a while."""
    relevant = {k: v for k, v in context.environ.items() if k.startswith(("CUDA_", "LD_LIBRARY"))}
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("CUDA_")}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", _cuda_driver.__name__),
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
        if process.returncode == 0 and (gpus := wire.unpack(output, Gpus)).visible:
            return gpus
    asyncio.get_running_loop().call_later(_RETRY_SECONDS, _probes.pop, choice, None)
    return Gpus()
