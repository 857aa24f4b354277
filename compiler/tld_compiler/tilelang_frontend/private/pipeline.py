"""TileLang's lowering, called as `JITKernel` calls it, but short of the device compiler."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tilelang.backend.module import create_backend_context
from tilelang.engine.lower import (
    device_codegen,
    device_codegen_without_compile,
    host_codegen,
    lower_to_host_device_ir,
)
from tilelang.engine.param import KernelParam, dump_kernel_params
from tilelang.env import TL_LIBS
from tilelang.jit.abi import prepare_tvm_ffi_callee_allocated_outputs
from tilelang.transform.pass_config import PassConfigKey, normalize_pass_configs
from tvm import tirx

from tld._protocol import targets
from tld_compiler.native.embedding import PLACEHOLDER

normalize = normalize_pass_configs

FIRST_STEP = "semantic checks"  # passes written in Python, which have no names
LAYOUTS = "tl.LayoutInference"
TILE_OPS = "tl.LowerTileOp"
VECTORS = "tl.LegalizeVectorizedLoop"
KEPT = (TILE_OPS, VECTORS)
ONCE = (FIRST_STEP, "tl.PipelinePlanning", "tl.InjectSoftwarePipeline", LAYOUTS, *KEPT)
DEVICE_CODE = "code generation"  # follows the last of the passes that prepare for it
_PYTHON_PASS = "pass_fn"
_LAST_SHARED_PASS = "tirx.Filter"


class PipelineResult(NamedTuple):
    host_ir: Any
    device_ir: Any
    host_source: str
    device_source: str
    device_modules: bytes  # serialized, around a placeholder for the binary
    params_json: str


def named(pass_configs: dict[Any, Any]) -> dict[str, Any]:
    return {
        name.value if isinstance(name, PassConfigKey) else name: value
        for name, value in pass_configs.items()
    }


def parameter(of: Any) -> Any:
    """A buffer or a scalar, as an element of `JITKernel.params`."""
    return KernelParam.from_buffer(of) if isinstance(of, tirx.Buffer) else KernelParam.from_var(of)


def native_libraries() -> dict[str, str]:
    return {
        name: next(path for folder in TL_LIBS if os.path.exists(path := f"{folder}/{name}"))
        for name in ("libtilelang.so", "libtvm_compiler.so", "libtvm_runtime.so")
    }


def defer_device_compiles() -> None:
    """This also keeps TileLang's cubin cache, which ignores headers, out of the way."""
    tvm_ffi.register_global_func(
        "tilelang_callback_cuda_compile", lambda *_: bytearray(PLACEHOLDER), override=True
    )


def watcher(before: Callable[[str, Any], None], after: Callable[[str, Any], None]) -> Any:
    """An instrument that reports the name and the module around each outermost pass."""

    @tvm.ir.instrument.pass_instrument
    class Watcher:
        def __init__(self) -> None:
            self.depth = 0
            self.is_split = False

        def run_before_pass(self, module: Any, info: Any) -> None:
            self.depth += 1
            if self.depth == 1:
                self.step = str(info.name)
                self.is_split |= self.step == _LAST_SHARED_PASS
                if self.step == _PYTHON_PASS:
                    self.step = DEVICE_CODE if self.is_split else FIRST_STEP
                before(self.step, module)

        def run_after_pass(self, module: Any, info: Any) -> None:
            self.depth -= 1
            if self.depth == 0:
                after(self.step, module)

    return Watcher()


def lower(
    func: Any, target: str, out_idx: list[int], configs: dict[str, Any], instruments: Sequence[Any]
) -> PipelineResult:
    context = create_backend_context(targets.config(target), None, "tvm_ffi")
    func, _ = prepare_tvm_ffi_callee_allocated_outputs(
        func, out_idx or None, supports_callee_allocated_outputs=True
    )
    passes = tvm.transform.PassContext(opt_level=3, config=configs, instruments=list(instruments))
    with passes, context.target:
        host_ir, device_ir, params, _, _ = lower_to_host_device_ir(func, context)
        if target == targets.CPU:
            device_source = device_codegen_without_compile(device_ir, context).inspect_source()
            host, modules = host_codegen(_with_external_calls(host_ir), context), b""
        else:
            device = device_codegen(device_ir, context)
            device_source = device.inspect_source()
            host = host_codegen(host_ir, context)
            host.import_module(device)
            pack = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")
            modules = pack(host).numpy().tobytes()
    return PipelineResult(
        host_ir,
        device_ir,
        host.inspect_source(),
        device_source,
        modules,
        dump_kernel_params(params),
    )


def _with_external_calls(host_ir: Any) -> Any:
    """On the CPU the kernel is a plain function in another source file, which C must be told."""

    def externalize(call: Any) -> Any:
        if isinstance(call.op, tvm.ir.GlobalVar):
            return tirx.call_extern(call.dtype, call.op.name_hint, *call.args)
        return None

    transform = tirx.stmt_functor.ir_transform
    return tvm.IRModule(
        {
            name: func.with_body(transform(func.body, None, externalize, ["tirx.Call"]))
            for name, func in host_ir.functions.items()
        },
        attrs=host_ir.attrs,
    )
