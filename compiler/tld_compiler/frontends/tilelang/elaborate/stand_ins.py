"""Stands in for the things that TileLang's compiler would give user code."""

from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from tld._client.outputs import dynamic_sizes
from tld._protocol.model import Marks, Parameter, Signature
from tld_compiler import pretend_gpu
from tld_compiler.frontends.tilelang.checks import tuning
from tld_compiler.frontends.tilelang.lower import signatures
from tld_compiler.frontends.tilelang.private import pipeline
from tld_compiler.user_code.reads.input_log import input_log
from tld_compiler.user_code.rehearsal.stub import Stub

_INTEGERS_OF_64_BITS = range(-(2**63), 2**64)  # a message can hold no others


class PretendKernel:
    """Stands in for TileLang's `JITKernel`. A launch runs nothing, but has the right outputs."""

    def __init__(
        self, func: Any, out_idx: Any, add_marks: Callable[[Marks], None] = lambda _: None
    ) -> None:
        """Calls `add_marks` when a use of the kernel shows its inputs, or how it is tuned."""
        self.prim_func = func
        self._add_marks = add_marks
        self._config = None
        if out_idx is None:
            out_idx = func.attrs.get("tilelang_out_idx", [])
        listed = [out_idx] if isinstance(out_idx, int) else out_idx
        self.out_idx = [int(index) % len(func.params) for index in listed]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sizes = dynamic_sizes(self._signature, args)
        integers = pretend_gpu.small_integer_tensors(self._signature, args)
        if integers or (sizes and not pretend_gpu.integers_were_made_up()):
            sizes = {name: size for name, size in sizes.items() if size in _INTEGERS_OF_64_BITS}
            self._add_marks(Marks(sizes=sizes, integers=integers))
        outputs = pretend_gpu.launch(self._signature, args)
        return outputs[0] if len(outputs) == 1 else outputs or None

    def note_tuning_without_inputs(self) -> None:
        """Reports the inputs for which the real autotuner has no value, or a useless one."""
        if name := tuning.input_that_sets_a_trip_count(self.prim_func, self.out_idx):
            self._add_marks(Marks(random_trip_counts=name))
        for parameter in self._parameters(with_outputs=False):
            if parameter.shape is None:
                self._add_marks(Marks(untunable_scalar=parameter.name))

    @property
    def config(self) -> Any:
        input_log().note_pretence("it asks for the autotuner's choice, which tld makes up")
        return self._config

    @config.setter
    def config(self, config: Any) -> None:
        self._config = config

    @property
    def latency(self) -> float:
        return pretend_gpu.made_up_time()

    ref_latency = latency

    @property
    def params(self) -> list[Any]:
        return pipeline.parameters(self.prim_func)

    def get_kernel_source(self, *_: Any, **__: Any) -> str:
        input_log().note_pretence("it reads the source of a kernel that was not really compiled")
        return ""

    def get_profiler(self, *_: Any, **__: Any) -> "_Profiler":
        return _Profiler(self)

    def inputs(self, with_output: bool = False, **_: Any) -> list[Any]:
        """Returns arguments for a launch, as TileLang's profiler would make them."""
        return [
            1 if parameter.shape is None else pretend_gpu.tensor_for(parameter, {})
            for parameter in self._parameters(with_output)
        ]

    def __getattr__(self, name: str) -> Any:
        input_log().note_pretence(f"it uses `{name}` of a kernel that was not really compiled")
        return getattr(Stub(), name)

    @cached_property
    def _signature(self) -> Signature:
        return signatures.declared_signature(self.prim_func, self.out_idx)

    def _parameters(self, with_outputs: bool) -> list[Parameter]:
        numbered = enumerate(self._signature.parameters)
        return [
            parameter for index, parameter in numbered if with_outputs or index not in self.out_idx
        ]


class _Profiler:
    """Stands in for TileLang's `Profiler`, and measures nothing."""

    def __init__(self, kernel: PretendKernel) -> None:
        self.func = self.adapter = kernel
        self._get_inputs = kernel.inputs

    def do_bench(self, func: Any = None, *_: Any, **options: Any) -> Any:
        return do_bench(lambda: None, **options)

    def run_once(self, func: Any = None) -> Any:
        return self.func(*self.func.inputs())

    def __call__(self, *args: Any) -> Any:
        return self.func(*args)

    def __getattr__(self, name: str) -> Any:
        input_log().note_pretence(f"it uses `{name}` of a profiler that runs nothing")
        return getattr(Stub(), name)


def do_bench(fn: Any, *_: Any, quantiles: Any = None, **__: Any) -> Any:
    """Stands in for TileLang's `do_bench`, which returns a list only for several quantiles."""
    return pretend_gpu.benchmark(fn, quantiles if quantiles and len(quantiles) > 1 else None)


def lowered_artifact() -> Any:
    """Returns a stand-in for the result of `tilelang.lower`."""
    return SimpleNamespace(kernel_source="", host_mod=Stub(), device_mod=Stub(), params=Stub())
