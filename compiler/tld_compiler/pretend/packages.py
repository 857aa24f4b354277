"""Other packages that reach for the GPU. Each is disarmed as it is imported."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from tld_compiler.pretend import cuda, tensors
from tld_compiler.user.inputs import ledger


def install() -> None:
    for name in _DISARM.keys() & sys.modules.keys():  # torch imports them, if they are installed
        _DISARM[name](sys.modules[name])
    sys.meta_path.insert(0, _Disarmer())


class _Disarmer:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Serving stacks carry their own copy of NVML's bindings.
        disarm = _DISARM.get("pynvml" if name.endswith(".pynvml") else name)
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if disarm else []
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader and disarm:
            spec.loader = _DisarmingLoader(spec.loader, disarm)  # type: ignore[assignment]
        return spec


class _DisarmingLoader:
    def __init__(self, loader: Any, disarm: Callable[[Any], None]) -> None:
        self._loader = loader
        self._disarm = disarm

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._disarm(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def _nvml(module: Any) -> None:
    def memory() -> Any:
        ledger().note_pretence("it asks how much GPU memory is free")
        return SimpleNamespace(total=gpu().total_memory, free=gpu().total_memory, used=0)

    gpu = cuda.properties
    answers: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(("nvmlInit", "nvmlInitWithFlags", "nvmlShutdown"), lambda: None),
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": object,
        "nvmlDeviceGetHandleByUUID": object,
        "nvmlDeviceGetName": lambda: gpu().name,
        "nvmlDeviceGetCudaComputeCapability": lambda: (gpu().major, gpu().minor),
        "nvmlDeviceGetMemoryInfo": memory,
    }
    vars(module).update({name: cuda.ignoring_arguments(answer) for name, answer in answers.items()})


def _triton(module: Any) -> None:
    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        tensors.note_writes_to([args, kwargs], "it launches a Triton kernel on tensors")

    def do_bench(fn: Any, *_: Any, quantiles: Any = None, **__: Any) -> Any:
        ledger().note_pretence("it times work on the GPU")
        fn()
        return [1.0] * len(quantiles) if quantiles else 1.0

    for kind in ("JITFunction", "Autotuner", "Heuristics"):
        getattr(module.runtime, kind).run = launch
    module.testing.do_bench = module.testing.do_bench_cudagraph = do_bench
    module.runtime.driver.set_active(_TritonDriver(module, do_bench))


class _TritonDriver:
    def __init__(self, triton: Any, do_bench: Callable[..., Any]) -> None:
        self.utils = self
        self.get_benchmarker = lambda: do_bench
        self._triton = triton

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return sys.modules["torch"].device("cuda", 0)

    def get_current_target(self) -> Any:
        gpu = cuda.properties()
        return self._triton.backends.compiler.GPUTarget("cuda", gpu.major * 10 + gpu.minor, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        gpu = cuda.properties()
        return {
            "max_shared_mem": gpu.shared_memory_per_block_optin,
            "max_num_regs": gpu.regs_per_multiprocessor,
            "multiprocessor_count": gpu.multi_processor_count,
            "warpSize": gpu.warp_size,
        }


_DISARM: dict[str, Callable[[Any], None]] = {"pynvml": _nvml, "triton": _triton}
