"""Describes a lowered kernel: how a client calls it, and what each launch takes of the GPU."""

import re
from typing import Any

import tilelang.language as T
from tvm import tirx

from tld._errors import is_machine_failure
from tld._protocol import targets
from tld._protocol.jobs import Unit
from tld._protocol.model import Launch, Parameter, Signature
from tld_compiler.frontends.tilelang.ir.tree import READ, Tree, callee, handle, shown, size_in_bytes
from tld_compiler.frontends.tilelang.private.pipeline import PipelineResult

_PURE = 1  # of TVM's `CallEffectKind`
_STATIC_SCOPES = ("shared", "shared.barrier", "shared.cluster_barrier")
_STATIC_ALIGNMENT, _DYNAMIC_ALIGNMENT = 16, 1024  # bytes, as the code generator declares them
_PACKED_CALL = re.compile(r'TVMBackendGetFuncFromEnv\(\w+, "([^"]+)"')


def signature(unit: Unit, func: Any, result: PipelineResult, launches: list[Launch]) -> Signature:
    """Returns how a client calls a lowered kernel, and which runtime libraries it needs."""
    host_source, written = result.host_source, _possibly_written(func)
    runtime = ["tilelang/libtvm_runtime.so"]
    # Tensor maps and the like. It is slow to load, so only kernels that call into it ask for it.
    if set(_PACKED_CALL.findall(host_source)) - {
        "__tvm_set_device",
        *(launch.name for launch in launches),
    }:
        runtime.append("tilelang/libtilelang.so")
    return Signature(
        name=unit.name,
        entry="main" if "__tvm_ffi_main(" in host_source else unit.name,
        device_type="cpu" if unit.target == targets.CPU else "cuda",
        parameters=[_parameter(name, func.buffer_map.get(name), written) for name in func.params],
        outputs=unit.out_idx,
        host_mapped=bool(func.attrs.get("tl.host_mapped_params")),
        runtime=runtime,
        allocates_outputs=result.allocates_outputs,
    )


def launches(device_ir: Any) -> list[Launch]:
    """Returns the grid, block and shared memory of each device kernel."""
    found = [_launch(func) for func in device_ir.functions.values() if _is_kernel(func)]
    return sorted(found, key=lambda launch: (len(launch.name), launch.name))


def declared_signature(func: Any, outputs: list[int]) -> Signature:
    """Returns the signature of a GPU kernel that has not been lowered, and so has no library."""
    written = _possibly_written(func)
    return Signature(
        name=str(func.attrs.get("global_symbol", "main")),
        entry="",
        device_type="cuda",
        parameters=[_parameter(name, func.buffer_map.get(name), written) for name in func.params],
        outputs=outputs,
        host_mapped=bool(func.attrs.get("tl.host_mapped_params")),
    )


def _is_kernel(func: Any) -> bool:
    return "global_symbol" in func.attrs and bool(func.attrs.get("thread_extent"))


def _possibly_written(func: Any) -> set[int]:
    """Returns the data pointers of the buffers that are used in any way other than being read."""
    found = set()

    def visit(node: Any) -> None:
        if isinstance(node, tirx.BufferStore):
            found.add(handle(node.buffer.data))
        elif isinstance(node, tirx.Var):
            found.add(handle(node))
        elif isinstance(node, tirx.Call) and not _only_reads(node):
            loads = (argument for argument in node.args if isinstance(argument, tirx.BufferLoad))
            found.update(handle(load.buffer.data) for load in loads)

    tirx.stmt_functor.post_order_visit(func.body, visit)
    return found


def _only_reads(call: Any) -> bool:
    """Says whether a call is sure not to write the buffers whose elements are its arguments."""
    if callee(call).endswith(".region"):
        return bool(call.args[1] == READ)
    is_pure = getattr(call.op, "get_attr", lambda _: None)("TCallEffectKind") == _PURE
    return bool(is_pure and call.dtype != "handle")


def _parameter(variable: Any, buffer: Any, written: set[int]) -> Parameter:
    if buffer is None:
        return Parameter(str(variable.name), str(variable.dtype), None)
    try:
        torch_dtype = str(T.dtype(buffer.dtype).as_torch())
    except Exception as error:  # torch has no counterpart for some dtypes
        if is_machine_failure(error):
            raise
        torch_dtype = ""
    shape = [shown(extent) for extent in buffer.shape]
    strides = [shown(stride) for stride in buffer.strides]
    may_be_written = not written.isdisjoint([handle(buffer.data), handle(variable)])
    return Parameter(
        str(buffer.name), str(buffer.dtype), shape, torch_dtype, strides, may_be_written
    )


def _launch(func: Any) -> Launch:
    extents = {str(name): shown(value) for name, value in func.attrs["thread_extent"].items()}
    dynamic = func.attrs.get("dyn_shared_memory_buf", 0)
    static = _static_shared_bytes(Tree(func).allocations)
    return Launch(
        name=str(func.attrs["global_symbol"]),
        grid=[extents.get(f"blockIdx.{axis}", "1") for axis in "xyz"],
        block=[extents.get(f"threadIdx.{axis}", "1") for axis in "xyz"],
        shared_bytes=static + (int(dynamic) if isinstance(dynamic, int | tirx.IntImm) else 0),
        static_shared_bytes=static,
        cluster=[int(extent) for extent in func.attrs.get("cluster_dims", [])],
    )


def _static_shared_bytes(buffers: list[Any]) -> int:
    """Returns what ptxas counts: static buffers, mbarriers, and the padding before dynamic ones."""
    sizes = [size_in_bytes(one) or 0 for one in buffers if one.scope() in _STATIC_SCOPES]
    total = sum(size + -size % _STATIC_ALIGNMENT for size in sizes)
    if any(buffer.scope() == "shared.dyn" for buffer in buffers):
        total += -total % _DYNAMIC_ALIGNMENT
    return total
