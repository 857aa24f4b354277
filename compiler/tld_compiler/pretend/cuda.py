"""Answers `torch.cuda`, and disarms the parts of torch that would reach outside the worker."""

import builtins
import contextlib
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from tld_compiler.user.inputs import ledger

SHARED_WITHOUT_OPT_IN = 48 << 10
REGISTERS = 64 << 10
CUDA_VERSION = "13.0"

_DO_NOTHING = (
    *("init", "_lazy_init", "synchronize", "set_device", "set_stream", "empty_cache"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "ipc_collect", "_sleep"),
)
_ZERO = (
    *("current_device", "memory_allocated", "max_memory_allocated"),
    *("memory_reserved", "max_memory_reserved"),
)


def properties() -> Any:
    """As `torch.cuda.get_device_properties` has them. Asking makes the device an input."""
    ledger().note_surroundings("device")
    device = ledger().program.device
    return SimpleNamespace(
        name=device.name,
        major=device.major,
        minor=device.minor,
        multi_processor_count=device.sm_count,
        shared_memory_per_block=SHARED_WITHOUT_OPT_IN,
        shared_memory_per_block_optin=device.shared_per_block,
        shared_memory_per_multiprocessor=device.shared_per_sm,
        max_threads_per_multi_processor=device.threads_per_sm,
        max_threads_per_block=1024,
        regs_per_multiprocessor=REGISTERS,
        total_memory=device.memory,
        L2_cache_size=device.l2_cache,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=device.name,
    )


class _Idle(contextlib.nullcontext[Any]):
    """A stream, an event, a graph or a device guard, with no work ever queued."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    def elapsed_time(self, other: Any) -> float:
        ledger().note_pretence("it times work on the GPU")
        return 1.0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: self


def install() -> None:
    answers: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(_DO_NOTHING, lambda: None),
        **dict.fromkeys(_ZERO, lambda: 0),
        "is_available": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda: properties().major >= 8,
        "device_count": lambda: 1,
        "get_device_properties": properties,
        "get_device_name": lambda: properties().name,
        "get_device_capability": lambda: (properties().major, properties().minor),
        "get_rng_state": torch.get_rng_state,
        "mem_get_info": _free_and_total,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, ignoring_arguments(answer))
    for name in ("Stream", "Event", "CUDAGraph", "graph", "device", "stream"):
        setattr(torch.cuda, name, _Idle)
    for name in ("current_stream", "default_stream"):
        setattr(torch.cuda, name, ignoring_arguments(_Idle))
    _answer_accelerator(answers)
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _Idle)
    replacements = {"Generator": _Generator, "compile": _uncompiled, "save": _save}
    vars(torch).update(replacements)
    vars(torch.serialization).update(save=_save)


def _answer_accelerator(of_cuda: dict[str, Callable[[], Any]]) -> None:
    answers = of_cuda | {
        "current_accelerator": lambda: torch.device("cuda"),
        "current_device_index": of_cuda["current_device"],
        "set_device_index": of_cuda["set_device"],
        "get_memory_info": _free_and_total,
        "current_stream": _Idle,
        "device_index": _Idle,
    }
    del answers["get_device_capability"]  # there it lists dtypes
    for name in answers.keys() & vars(torch.accelerator).keys():
        setattr(torch.accelerator, name, ignoring_arguments(answers[name]))


def ignoring_arguments(answer: Callable[[], Any]) -> Callable[..., Any]:
    return lambda *_, **__: answer()


def _free_and_total() -> tuple[int, int]:
    ledger().note_pretence("it asks how much GPU memory is free")
    return (properties().total_memory,) * 2


_RealGenerator = torch.Generator


class _AnyGenerator(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _RealGenerator)

    def __call__(cls, device: Any = None) -> Any:
        return _RealGenerator()


class _Generator(metaclass=_AnyGenerator):
    """Always the CPU's."""


def _uncompiled(model: Any = None, **_: Any) -> Any:
    """`torch.compile` changes no result, and takes seconds just to import."""
    return _uncompiled if model is None else model


_real_save = torch.save


def _save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """Given a path, torch opens it natively, past the redirection of writes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        if isinstance(f, str | os.PathLike):
            f = stack.enter_context(builtins.open(f, "wb"))
        _real_save(obj, f, *args, **kwargs)
