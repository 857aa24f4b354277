"""What user code gets in place of a compiled kernel."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import tvm

from tld._protocol.model import Marks
from tld_compiler import pretend_gpu
from tld_compiler.frontends.tilelang.private import pipeline
from tld_compiler.pretend_gpu import tensors
from tld_compiler.user_code.reads.input_log import input_log
from tld_compiler.user_code.rehearsal.stub import Stub

_UNKNOWN_EXTENT = 128


_INTEGERS_OF_64_BITS = range(-(2**63), 2**64)  # a message can hold no others


class PretendKernel:
    """A launch does nothing, and returns tensors of the right shapes."""

    def __init__(
        self, func: Any, out_idx: Any, tell: Callable[[Marks], None] = lambda _: None
    ) -> None:
        """`tell` is called when a use of the kernel shows its sizes or an untunable scalar."""
        self.prim_func = func
        self._tell = tell
        self._config = None
        if out_idx is None:
            out_idx = func.attrs.get("tilelang_out_idx", [])
        listed = [out_idx] if isinstance(out_idx, int) else out_idx
        self.out_idx = [int(index) % len(func.params) for index in listed]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors.note_writes_to(args, "it launches a kernel on tensors")
        inputs = [at for at in range(len(self.prim_func.params)) if at not in self.out_idx]
        symbols: dict[Any, int] = {}
        for at, given in zip(inputs, args, strict=False):
            buffer = self._buffer(at)
            if buffer is None:
                symbols[self.prim_func.params[at]] = given
            elif isinstance(given, torch.Tensor):
                symbols.update(zip(buffer.shape, given.shape, strict=False))
                symbols.update(zip(buffer.strides, given.stride(), strict=False))
        sizes = {
            str(symbol.name): value
            for symbol, value in symbols.items()
            if isinstance(symbol, tvm.tirx.Var) and "int" in symbol.dtype and type(value) is int
        }
        if sizes and not tensors.integers_were_read():
            self._tell(
                Marks(sizes={name: n for name, n in sizes.items() if n in _INTEGERS_OF_64_BITS})
            )
        outputs = [self._tensor(at, symbols) for at in self.out_idx]
        return outputs[0] if len(outputs) == 1 else outputs or None

    def note_tuning_without_inputs(self) -> None:
        for at, parameter in enumerate(self.prim_func.params):
            if at not in self.out_idx and self._buffer(at) is None:
                self._tell(Marks(untunable_scalar=str(parameter.name)))

    @property
    def config(self) -> Any:
        input_log().note_pretence("it asks for the autotuner's choice, which tld makes up")
        return self._config

    @config.setter
    def config(self, config: Any) -> None:
        self._config = config

    @property
    def latency(self) -> float:
        input_log().note_pretence("it times work on the GPU")
        return 1.0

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
        wanted = (at for at in range(len(self.params)) if with_output or at not in self.out_idx)
        return [1 if self._buffer(at) is None else self._tensor(at, {}) for at in wanted]

    def __getattr__(self, name: str) -> Any:
        input_log().note_pretence(f"it uses `{name}` of a kernel that was not really compiled")
        return getattr(Stub(), name)

    def _buffer(self, at: int) -> Any:
        return self.prim_func.buffer_map.get(self.prim_func.params[at])

    def _tensor(self, at: int, symbols: dict[Any, Any]) -> Any:
        buffer = self._buffer(at)
        shape = tuple(_extent(extent, symbols) for extent in buffer.shape)
        return pretend_gpu.tensor(shape, self.params[at].torch_dtype())


class _Profiler:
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
    input_log().note_pretence("it times work on the GPU")
    fn()
    return [1.0] * len(quantiles) if quantiles and len(quantiles) > 1 else 1.0


def lowered_artifact() -> Any:
    return SimpleNamespace(kernel_source="", host_mod=Stub(), device_mod=Stub(), params=Stub())


def _extent(expression: Any, symbols: dict[Any, Any]) -> int:
    known = {
        symbol: tvm.tirx.IntImm(symbol.dtype, value)
        for symbol, value in symbols.items()
        if isinstance(symbol, tvm.tirx.Var) and "int" in symbol.dtype and isinstance(value, int)
    }
    if not isinstance(expression, tvm.tirx.IntImm):
        expression = tvm.tirx.stmt_functor.substitute(expression, known)
        expression = tvm.arith.Analyzer().simplify(expression)
    return int(expression.value) if isinstance(expression, tvm.tirx.IntImm) else _UNKNOWN_EXTENT
