"""Points NVML's bindings and Triton at the pretend GPU, by patching each as it is imported."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from tld._protocol.model import Device
from tld_compiler.pretend_gpu import cuda, gpus, tensors
from tld_compiler.user_code.reads.callers import watch
from tld_compiler.user_code.reads.input_log import input_log

# The `cudaDeviceAttr` behind each of Triton's properties
_TRITON_ATTRIBUTES = {
    "max_shared_mem": 97,
    "max_num_regs": 12,
    "multiprocessor_count": 16,
    "warpSize": 10,
    "sm_clock_rate": 13,
    "mem_clock_rate": 36,
    "mem_bus_width": 37,
}


def install() -> None:
    """Patches the packages that are loaded already, and has the others patched on import."""
    for name in _PATCHES.keys() & sys.modules.keys():  # torch imports them, if they are installed
        _PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, _PatchingFinder())


class _PatchingFinder:
    """Finds a module through the other finders, and wraps its loader if it needs a patch."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Serving stacks carry their own copy of NVML's bindings.
        patch = _PATCHES.get("pynvml" if name.endswith(".pynvml") else name)
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if patch else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader and patch:
            spec.loader = _PatchingLoader(spec.loader, patch)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    """Wraps a loader, to patch its module once that has run."""

    def __init__(self, loader: Any, patch: Callable[[Any], None]) -> None:
        self._loader = loader
        self._patch = patch

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._patch(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _patch_nvml(module: Any) -> None:
    """Answers NVML's common queries. NVML sees all of the machine's GPUs, not only the client's."""

    def card() -> Device:
        if len({gpu.device for gpu in input_log().program.gpus.visible}) > 1:
            gpus.note_made_up("it asks NVML about one of several unlike GPUs", None)
        return gpus.card()

    def memory() -> Any:
        gpus.note_made_up("it asks how much GPU memory is free", None)
        return SimpleNamespace(total=card().memory, free=card().memory, used=0)

    def count() -> int:
        if not gpus.is_only_tested_for_zero(sys._getframe(1)):
            gpus.note_made_up("it asks NVML for the number of GPUs", sys._getframe(1))
        return 1

    answers: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(("nvmlInit", "nvmlInitWithFlags", "nvmlShutdown"), lambda: None),
        "nvmlDeviceGetHandleByIndex": object,
        "nvmlDeviceGetHandleByUUID": object,
        "nvmlDeviceGetName": lambda: card().name,
        "nvmlDeviceGetCudaComputeCapability": lambda: (card().major, card().minor),
        "nvmlDeviceGetMemoryInfo": memory,
    }
    if "_nvmlGetFunctionPointer" in vars(module):  # every other function begins with it
        watch(module, "_nvmlGetFunctionPointer", _note_nvml)
    vars(module).update({name: cuda.ignoring_arguments(answer) for name, answer in answers.items()})
    module.nvmlDeviceGetCount = count


def _note_nvml(*_: Any) -> None:
    gpus.note_made_up("it asks NVML for something that needs a real GPU", None)


def _patch_triton(module: Any) -> None:
    """Makes Triton's launches and benchmarks run nothing."""

    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        tensors.note_writes_to([args, kwargs], "it launches a Triton kernel on tensors")
        tensors.note_code_not_run([args, kwargs])

    def do_bench(fn: Any, *_: Any, quantiles: Any = None, **__: Any) -> Any:
        return cuda.benchmark(fn, quantiles)

    for kind in ("JITFunction", "Autotuner", "Heuristics"):
        getattr(module.runtime, kind).run = launch
    module.testing.do_bench = module.testing.do_bench_cudagraph = do_bench
    module.runtime.driver.set_active(_TritonDriver(module, do_bench))


class _TritonDriver:
    """Stands in for Triton's CUDA driver."""

    def __init__(self, triton: Any, do_bench: Callable[..., Any]) -> None:
        self.utils = self
        self.get_benchmarker = lambda: do_bench
        self._triton = triton

    def get_current_device(self) -> int:
        return gpus.current(sys._getframe(1))

    def get_active_torch_device(self) -> Any:
        return sys.modules["torch"].device("cuda", gpus.current(sys._getframe(1)))

    def get_current_target(self) -> Any:
        gpu = gpus.card()
        return self._triton.backends.compiler.GPUTarget("cuda", gpu.major * 10 + gpu.minor, 32)

    def get_device_properties(self, device: int) -> Mapping[str, int]:
        return _TritonProperties(device)


class _TritonProperties(Mapping[str, int]):
    """Looks each property up only when it is read, since some may have to be made up."""

    def __init__(self, device: int) -> None:
        self._device = device

    def __getitem__(self, name: str) -> int:
        return gpus.attribute(_TRITON_ATTRIBUTES[name], self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(_TRITON_ATTRIBUTES)

    def __len__(self) -> int:
        return len(_TRITON_ATTRIBUTES)


_PATCHES: dict[str, Callable[[Any], None]] = {"pynvml": _patch_nvml, "triton": _patch_triton}
