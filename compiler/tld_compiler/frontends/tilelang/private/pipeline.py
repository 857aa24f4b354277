"""Calls TileLang's lowering as `JITKernel` does, but stops short of the device compiler."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tilelang.engine.param import KernelParam
from tilelang.env import TL_LIBS
from tilelang.transform.pass_config import PassConfigKey, normalize_pass_configs
from tvm import tirx

from tld._protocol import targets
from tld_compiler.frontends.pass_trace import PassCallback, outermost_passes
from tld_compiler.frontends.tilelang.private.versions import backends, directives
from tld_compiler.native.embedding import PLACEHOLDER

FIRST_STEP = "semantic checks"  # passes written in Python, which have no names
LAYOUTS = "tl.LayoutInference"
TILE_OPS = "tl.LowerTileOp"
VECTORS = "tl.LegalizeVectorizedLoop"
KEPT = (TILE_OPS, VECTORS)  # the passes whose results the checks read
# The passes that run only once in a lowering.
ONCE = (FIRST_STEP, "tl.PipelinePlanning", "tl.InjectSoftwarePipeline", LAYOUTS, *KEPT)
DEVICE_CODE = "code generation"  # follows the last of the passes that prepare for it
_PYTHON_PASS = "pass_fn"
_LAST_SHARED_PASS = "tirx.Filter"


class PipelineResult(NamedTuple):
    """Holds the lowered modules and their generated code."""

    host_ir: Any
    device_ir: Any
    host_source: str
    device_source: str
    device_modules: bytes  # serialized, around a placeholder for the binary
    allocates_outputs: bool


def named(pass_configs: dict[Any, Any]) -> dict[str, Any]:
    """Returns pass configs with plain strings for keys, in place of `PassConfigKey`."""
    return {
        name.value if isinstance(name, PassConfigKey) else name: value
        for name, value in pass_configs.items()
    }


def normalize_quietly(pass_configs: dict[Any, Any]) -> dict[str, Any]:
    """Normalizes pass configs as TileLang does, without its warnings."""
    with warnings.catch_warnings(action="ignore"):
        return dict(normalize_pass_configs(pass_configs))


def parameters(func: Any) -> list[Any]:
    """Returns a function's parameters as `JITKernel.params` has them."""
    buffers = func.buffer_map
    return [
        KernelParam.from_buffer(buffers[name]) if name in buffers else KernelParam.from_var(name)
        for name in func.params
    ]


def native_libraries() -> dict[str, str]:
    """Returns the paths of TileLang's shared libraries, by name."""
    return {
        name: next(path for folder in TL_LIBS if os.path.exists(path := f"{folder}/{name}"))
        for name in ("libtilelang.so", "libtvm_compiler.so", "libtvm_runtime.so")
    }


def defer_device_compiles() -> None:
    """Has lowering embed a placeholder instead of a cubin.

    This also keeps TileLang's cubin cache, which ignores headers, out of the way.
    """
    tvm_ffi.register_global_func(
        "tilelang_callback_cuda_compile", lambda *_: bytearray(PLACEHOLDER), override=True
    )


def watcher(before: PassCallback, after: PassCallback) -> Any:
    """Returns an instrument like `outermost_passes`, which also names the passes in Python."""
    step, is_split = FIRST_STEP, False

    def before_step(name: str, module: Any) -> None:
        nonlocal step, is_split
        is_split |= name == _LAST_SHARED_PASS
        step = name
        if name == _PYTHON_PASS:
            step = DEVICE_CODE if is_split else FIRST_STEP
        before(step, module)

    return outermost_passes(before_step, lambda _, module: after(step, module))


def lower(
    func: Any, target: str, out_idx: list[int], configs: dict[str, Any], instruments: Sequence[Any]
) -> PipelineResult:
    """Runs the passes, and generates the host's and the device's code."""
    backend = backends.resolve({"target": targets.config(target), "execution_backend": "tvm_ffi"})
    func, _, allocates_outputs = backends.with_outputs(func, out_idx or None, backend)
    passes = tvm.transform.PassContext(
        opt_level=3, config=directives.known_configs(configs), instruments=list(instruments)
    )
    with passes, backend.target:
        host_ir, device_ir = backends.split(func, backend)
        device, source = backends.device_code(device_ir, backend, directives.CONFIG in configs)
        if target == targets.CPU:
            host, modules = backends.host_code(_with_external_calls(host_ir), backend), b""
        else:
            host = backends.host_code(host_ir, backend)
            host.import_module(device)
            pack = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")
            modules = pack(host).numpy().tobytes()
    return PipelineResult(
        host_ir, device_ir, host.inspect_source(), source, modules, allocates_outputs
    )


def _with_external_calls(host_ir: Any) -> Any:
    """Makes calls of the kernel external, since for the CPU it is in another source file."""

    def untyped(argument: Any) -> Any:
        """Casts a pointer to `void*`, because the host's code knows no `half`."""
        if argument.dtype != "handle":
            return argument
        return tirx.call_intrin("handle", "tirx.handle_add_byte_offset", argument, 0)

    def externalize(call: Any) -> Any:
        if isinstance(call.op, tvm.ir.GlobalVar):
            return tirx.call_extern(call.dtype, call.op.name_hint, *map(untyped, call.args))
        return None

    transform = tirx.stmt_functor.ir_transform
    return tvm.IRModule(
        {
            name: func.with_body(transform(func.body, None, externalize, ["tirx.Call"]))
            for name, func in host_ir.functions.items()
        },
        attrs=host_ir.attrs,
    )
