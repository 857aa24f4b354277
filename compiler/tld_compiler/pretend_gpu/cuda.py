"""Answers `torch.cuda` from the pretend GPU, and keeps torch from reaching outside the worker."""

import builtins
import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from tld._protocol.model import Device
from tld_compiler.pretend_gpu import gpus
from tld_compiler.user_code.reads.callers import Listener, watch
from tld_compiler.user_code.reads.input_log import input_log
from tld_compiler.user_code.rehearsal.stub import Stub

CUDA_VERSION = "13.0"

_DO_NOTHING = (
    *("init", "_lazy_init", "synchronize", "set_stream", "empty_cache"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "ipc_collect", "_sleep"),
)
_MEMORY_IN_USE = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
)
_DYNAMO_DECORATORS = ("disable", "allow_in_graph", "assume_constant_result")
# torch's own answers to these hold for any fresh import, with or without a GPU.
_LEFT_TO_TORCH = ("is_initialized", "is_tf32_supported", "get_arch_list", "get_gencode_flags")


class _IdleQueue(contextlib.nullcontext[Any]):
    """Stands in for a stream, an event or a graph. Every method does nothing."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    def elapsed_time(self, other: Any) -> float:
        return made_up_time()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: self


class _DeviceGuard(contextlib.ContextDecorator):
    """Stands in for `torch.cuda.device`, which makes a GPU current inside a block."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._before = gpus.chosen
        gpus.choose(self._device)

    def __exit__(self, *_: Any) -> None:
        gpus.chosen = self._before


def install() -> None:
    """Replaces the functions of `torch.cuda` and `torch.accelerator`, and a few of torch's own."""
    _answer(torch.cuda, _answers())
    _answer_accelerator()
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _IdleQueue)
    # Dynamo's decorators change no result, and take seconds just to import.
    vars(torch.compiler).update(dict.fromkeys(_DYNAMO_DECORATORS, _identity_decorator))
    vars(torch).update(Generator=_Generator, compile=_identity_decorator, save=_save)
    vars(torch.serialization).update(save=_save)


def replace_dynamo() -> None:
    """Replaces Dynamo, which shape inference spends seconds importing only to switch it off.

    The real one takes its place as soon as a module inside it is imported, as transformers does.
    """
    dynamo = ModuleType("torch._dynamo")

    def attribute(name: str) -> Any:
        if name != "__path__":
            return getattr(Stub(), name)
        if sys.modules.get(dynamo.__name__) is dynamo:
            del sys.modules[dynamo.__name__], vars(torch)["_dynamo"]
        return importlib.import_module(dynamo.__name__).__path__

    vars(dynamo).update(
        disable=_identity_decorator, is_compiling=lambda: False, __getattr__=attribute
    )
    vars(torch)["_dynamo"] = sys.modules.setdefault(dynamo.__name__, dynamo)


def made_up_time() -> float:
    """Returns a time in milliseconds for work on the GPU, and notes that as pretence."""
    input_log().note_pretence("it times work on the GPU")
    return 1.0


def benchmark(function: Callable[[], Any], quantiles: Any = None) -> float | list[float]:
    """Stands in for `do_bench`: calls `function` once, and returns a time for each quantile."""
    time = made_up_time()
    function()
    return [time] * len(quantiles) if quantiles else time


def _answers() -> dict[str, Any]:
    """Returns the replacements for `torch.cuda`, by name.

    Each call makes new functions, since Dynamo refuses to load if it finds one under two names.
    """
    return {
        **{name: ignoring_arguments(lambda: None) for name in _DO_NOTHING},
        **{name: _made_up("how much GPU memory is in use", lambda: 0) for name in _MEMORY_IN_USE},
        **dict.fromkeys(("Stream", "Event", "CUDAGraph", "graph", "stream"), _IdleQueue),
        **{name: ignoring_arguments(_IdleQueue) for name in ("current_stream", "default_stream")},
        "is_available": lambda: gpus.has_any(sys._getframe(1)),
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": _is_bf16_supported,
        "device_count": lambda: gpus.count(sys._getframe(1)),
        "current_device": lambda: gpus.current(sys._getframe(1)),
        "set_device": lambda device: gpus.choose(device),
        "device": _DeviceGuard,
        "get_device_properties": lambda device=None: gpus.Properties(device),
        "get_device_name": lambda device=None: gpus.card(device).name,
        "get_device_capability": lambda device=None: _capability(gpus.card(device)),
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
    del answers["get_device_capability"]  # `torch.accelerator`'s function lists dtypes instead
    present = answers.keys() & vars(torch.accelerator).keys()
    _answer(torch.accelerator, {name: answers[name] for name in present})


def _answer(module: Any, answers: dict[str, Any]) -> None:
    """Installs `answers` in a module, and notes calls of its other functions as pretence."""

    def noting(name: str) -> Listener:
        why = f"it calls {module.__name__}.{name}, which needs a real GPU"
        return lambda frame, args, kwargs: gpus.note_made_up(why, frame)

    for name in set(module.__all__).difference(answers, _LEFT_TO_TORCH):
        if inspect.isfunction(vars(module).get(name)):
            watch(module, name, noting(name))
    vars(module).update(answers)


def ignoring_arguments(answer: Callable[[], Any]) -> Callable[..., Any]:
    """Returns a function that takes any arguments and calls `answer` with none."""
    return lambda *_, **__: answer()


def _made_up(question: str, answer: Callable[[], Any]) -> Callable[..., Any]:
    """Returns a function that gives `answer()`, and notes as pretence that `question` was asked."""

    def function(*_: Any, **__: Any) -> Any:
        gpus.note_made_up(f"it asks {question}", sys._getframe(1))
        return answer()

    return function


def _capability(card: Device) -> tuple[int, int]:
    return card.major, card.minor


def _is_bf16_supported(including_emulation: bool = True) -> bool:
    if not gpus.has_any(sys._getframe(1)):
        return False
    return including_emulation or gpus.card().major >= 8


_RealGenerator = torch.Generator


class _AnyGenerator(type):
    """Makes `_Generator(device)` a CPU generator, and keeps `isinstance` working."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _RealGenerator)

    def __call__(cls, device: Any = None) -> Any:
        return _RealGenerator()


class _Generator(metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`, and always makes a generator for the CPU."""


def _identity_decorator(function: Any = None, *_: Any, **options: Any) -> Any:
    """Leaves a function unchanged, whether it is used with options or without."""
    if function is None:
        function = options.get("fn", options.get("model"))
    return _identity_decorator if function is None else function


_real_save = torch.save


def _save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """Replaces `torch.save`, which would open a path natively and so bypass the mirror."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        if isinstance(f, str | os.PathLike):
            f = stack.enter_context(builtins.open(f, "wb"))
        _real_save(obj, f, *args, **kwargs)
