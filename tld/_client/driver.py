"""Describes this process's GPUs, and checks that their driver can run what a toolkit has built."""

import ctypes
import functools
import os
import re
import sys

from tld import _cuda_driver
from tld._protocol import targets
from tld._protocol.model import Context, Device, Gpus, ProcessGroup

_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_BUILT_WITH = re.compile(rb"Cuda compilation tools, release (\d+)\.")  # a note in each cubin


def with_gpus(context: Context) -> Context:
    """Adds this process's GPUs and its place in a process group. This starts CUDA."""
    device = current_gpu()
    gpus = _all_gpus(device) if device else Gpus()
    return context._replace(device=device, gpus=gpus, process_group=_process_group())


def current_gpu() -> Device | None:
    """Returns torch's current CUDA device, or None if there is none."""
    if "torch" not in sys.modules and not os.path.exists("/dev/nvidiactl"):
        return None
    import torch

    if torch.version.hip or not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    usual = targets.usual_card(f"sm_{gpu.major}{gpu.minor}")  # for what an older torch lacks
    return Device(
        gpu.name,
        gpu.major,
        gpu.minor,
        gpu.multi_processor_count,
        getattr(gpu, "shared_memory_per_block_optin", usual.shared_per_block),
        getattr(gpu, "shared_memory_per_multiprocessor", usual.shared_per_sm),
        getattr(gpu, "max_threads_per_multi_processor", usual.threads_per_sm),
        gpu.total_memory,
        getattr(gpu, "L2_cache_size", usual.l2_cache),
    )


def _all_gpus(device: Device) -> Gpus:
    visible = list(_cuda_driver.visible_gpus())
    if not visible:
        return Gpus()
    current = sys.modules["torch"].cuda.current_device()
    visible[current] = visible[current]._replace(device=device)
    return Gpus(visible, current)


def _process_group() -> ProcessGroup | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    return None


def why_cannot_run(library: bytes) -> str | None:
    """Returns why the driver is too old for a library, or None if it is not."""
    built_with = _BUILT_WITH.search(library)
    return built_with and why_cannot_run_cuda(int(built_with[1]))


def why_cannot_run_cuda(major: int) -> str | None:
    """Returns why the driver is too old for code of this major CUDA version, or None."""
    supported = _supported_version()
    if not supported or supported // 1000 >= major:
        return None
    needed = f"driver {_FIRST_DRIVERS[major]}" if major in _FIRST_DRIVERS else "a newer driver"
    return (
        f"code from CUDA {major} needs {needed}, and this one supports CUDA "
        f"{supported // 1000}.{supported % 1000 // 10}; upgrade it, or build with CUDA "
        f"{supported // 1000}"
    )


@functools.cache
def _supported_version() -> int:
    """Returns the driver's CUDA version, or 0 with no driver. Asking does not start the driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return 0
    return version.value
