"""Answers `torch.cuda`, and disarms the parts of torch that would reach outside the worker."""

import builtins
import contextlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from tld_compiler.pretend_gpu import gpus
from tld_compiler.user_code.reads.callers import Listener, watch
from tld_compiler.user_code.reads.input_log import input_log

CUDA_VERSION = "13.0"

_DO_NOTHING = (
    *("init", "_lazy_init", "synchronize", "set_stream", "empty_cache"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "ipc_collect", "_sleep"),
)
_MEMORY_IN_USE = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
)
# torch's own answers to these hold for any fresh import, with or without a GPU.
_LEFT_TO_TORCH = ("is_initialized", "is_tf32_supported", "get_arch_list", "get_gencode_flags")


class _Idle(contextlib.nullcontext[Any]):
    """A stream, an event, a graph or a device guard, with no work ever queued."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    def elapsed_time(self, other: Any) -> float:
        input_log().note_pretence("it times work on the GPU")
        return 1.0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: self


class _DeviceGuard(contextlib.ContextDecorator):
    def __init__(self, device: Any) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._before = gpus.chosen
        gpus.choose(self._device)

    def __exit__(self, *_: Any) -> None:
        gpus.chosen = self._before


def install() -> None:
    _answer(torch.cuda, _answers())
    _answer_accelerator()
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _Idle)
    replacements = {"Generator": _Generator, "compile": _uncompiled, "save": _save}
    vars(torch).update(replacements)
    vars(torch.serialization).update(save=_save)


def _answers() -> dict[str, Any]:
    """Each function is a new one, since Dynamo refuses to load if it finds one under two names."""
    return {
        **{name: ignoring_arguments(lambda: None) for name in _DO_NOTHING},
        **{name: _made_up("how much GPU memory is in use", lambda: 0) for name in _MEMORY_IN_USE},
        **dict.fromkeys(("Stream", "Event", "CUDAGraph", "graph", "stream"), _Idle),
        **{name: ignoring_arguments(_Idle) for name in ("current_stream", "default_stream")},
        "is_available": lambda: gpus.has_any(sys._getframe(1)),
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": _is_bf16_supported,
        "device_count": lambda: gpus.count(sys._getframe(1)),
        "current_device": lambda: gpus.current(sys._getframe(1)),
        "set_device": lambda device: gpus.choose(device),
        "device": _DeviceGuard,
        "get_device_properties": lambda device=None: gpus.Properties(device),
        "get_device_name": lambda device=None: gpus.card(device).name,
        "get_device_capability": lambda device=None: gpus.card(device)[1:3],
        "get_rng_state": _made_up("for the state of the GPU's generator", torch.get_rng_state),
        "mem_get_info": _made_up("how much GPU memory is free", lambda: (gpus.card().memory,) * 2),
    }


def _answer_accelerator() -> None:
    of_cuda = _answers()
    answers = _answers() | {
        "current_accelerator": ignoring_arguments(lambda: torch.device("cuda")),
        "current_device_index": of_cuda["current_device"],
        "set_device_index": of_cuda["set_device"],
        "get_memory_info": of_cuda["mem_get_info"],
        "device_index": _DeviceGuard,
    }
    del answers["get_device_capability"]  # there it lists dtypes
    present = answers.keys() & vars(torch.accelerator).keys()
    _answer(torch.accelerator, {name: answers[name] for name in present})


def _answer(module: Any, answers: dict[str, Any]) -> None:
    """The module's other functions find no GPU, so what they return or raise is pretence."""

    def noting(name: str) -> Listener:
        why = f"it calls {module.__name__}.{name}, which needs a real GPU"
        return lambda frame, args, kwargs: gpus.note_made_up(why, frame)

    for name in set(module.__all__).difference(answers, _LEFT_TO_TORCH):
        if inspect.isfunction(vars(module).get(name)):
            watch(module, name, noting(name))
    vars(module).update(answers)


def ignoring_arguments(answer: Callable[[], Any]) -> Callable[..., Any]:
    return lambda *_, **__: answer()


def _made_up(question: str, answer: Callable[[], Any]) -> Callable[..., Any]:
    def function(*_: Any, **__: Any) -> Any:
        gpus.note_made_up(f"it asks {question}", sys._getframe(1))
        return answer()

    return function


def _is_bf16_supported(including_emulation: bool = True) -> bool:
    if not gpus.has_any(sys._getframe(1)):
        return False
    return including_emulation or gpus.card().major >= 8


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
