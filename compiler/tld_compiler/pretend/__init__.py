"""The pretend GPU that user code sees in a worker."""

from types import SimpleNamespace
from typing import Any

import torch

from tld._protocol.model import Device
from tld_compiler.user.inputs import ledger


def prepare() -> None:
    """Do in the server whatever need not be done in each worker."""


def switch_on(device: Device) -> None:
    def properties(*_: Any, **__: Any) -> Any:
        ledger().note_surroundings("device")
        return SimpleNamespace(
            name=device.name,
            major=device.major,
            minor=device.minor,
            multi_processor_count=device.sm_count,
            shared_memory_per_block=48 << 10,
            shared_memory_per_block_optin=device.shared_per_block,
            shared_memory_per_multiprocessor=device.shared_per_sm,
            max_threads_per_multi_processor=device.threads_per_sm,
            total_memory=device.memory,
            L2_cache_size=device.l2_cache,
            warp_size=32,
        )

    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = properties
    torch.cuda.get_device_name = lambda *_: properties().name
    torch.cuda.get_device_capability = lambda *_: (properties().major, properties().minor)


def tensor(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...] | None = None) -> Any:
    if strides is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
