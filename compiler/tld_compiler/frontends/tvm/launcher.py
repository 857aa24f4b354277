"""Completes TVM's host code into a library that needs tvm-ffi and the CUDA driver alone.

Apache TVM's runtime cannot be loaded beside TileLang's, so `include/tld_launcher.h` supplies the
little that host code asks of it. This writes the part that depends on the kernel: a table of its
launches, and an entry that allocates the outputs.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

import tvm_ffi

from tld._protocol import targets
from tld._protocol.jobs import Unit
from tld._protocol.model import Parameter, Signature
from tld_compiler.frontends.tvm import nodes

HEADER = Path(__file__).parent / "include" / "tld_launcher.h"
# In the source, so that the key of a host object covers the header.
_INCLUDE = f"#include <{HEADER.name}>  // {hashlib.sha256(HEADER.read_bytes()).hexdigest()[:16]}\n"

_LOOKUP = re.compile(r'(?:GetFuncFromEnv|ModLookupFromImports)\(\w+, "([^"]+)"')
_DEVICE_ONLY_POINTEE = re.compile(r"\b(?:half\d*|(?:float|double|u?int\d+_t)\d+)\*")
_EXTENTS = [
    f"{scope}.{axis}" for scope in ("blockIdx", "threadIdx", "clusterCtaIdx") for axis in "xyz"
]
_EXTENTS += ["tirx.use_dyn_shared_memory"]
_OPTIONS = {
    "tirx.use_cooperative_launch": "tld::kCooperative",
    "tirx.use_programtic_dependent_launch": "tld::kDependent",
}
_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*"}
_FUNCTIONS = ("FloorDiv", "FloorMod", "Min", "Max")
_TORCH_DTYPES = re.compile(r"bool|b?float16|float(32|64)|u?int(8|16|32|64)|float8_e(4m3fn|5m2)")


class Unsupported(Exception):
    """Says that the launcher cannot be written for this kernel, with a diagnostic's code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def signature(unit: Unit, func: Any) -> Signature:
    """Returns how a client calls the kernel."""
    parameters = [_parameter(parameter) for parameter in nodes.parameters(func)]
    device_type = "cpu" if unit.target == targets.CPU else "cuda"
    return Signature(unit.name, "main", device_type, parameters, unit.out_idx)


def foreign_calls(tvm_source: str, kernels: dict[str, Any]) -> list[str]:
    """Returns the packed functions that the library needs its process to have registered."""
    return sorted(set(_LOOKUP.findall(tvm_source)) - {"__tvm_set_device", *kernels})


def adapted(tvm_source: str, on_cpu: bool) -> str:
    """Returns TVM's host code, changed within its lines so that it links beside the launcher."""
    source = tvm_source.replace("__tvm_ffi_", "tvm_entry_")
    source = source.replace("TVMFFIEnvModLookupFromImports", "TVMBackendGetFuncFromEnv")
    if not on_cpu:
        return _DEVICE_ONLY_POINTEE.sub("void*", source)
    # TVM prints these constants as C++ streams do. A variable of the same name is left alone.
    for name, constant in (("inf", "INFINITY"), ("nan", "NAN")):
        if not re.search(rf"[\w*] {name}f? *[=\[;,)]", source):
            source = re.sub(rf"\b{name}f?\b(?!\()", constant, source)
    first, _, rest = source.partition("\n")
    return f"typedef _Float16 half; {first}\n{rest}" if re.search(r"\bhalf\b", rest) else source


def source(unit: Unit, func: Any, kernels: dict[str, Any], tvm_source: str) -> str:
    """Returns the C++ of the launcher, which includes TVM's host code."""
    inner = f"tvm_entry_{unit.name}"
    rows = [_row(name, kernel) for name, kernel in kernels.items()]
    body = _with_outputs(unit, func, inner) if unit.out_idx else []
    lines = [
        _INCLUDE,
        tvm_source,
        "tld::Kernel tld::kernels[] = {",
        *(f"  {row}," for row in [*rows, "{}"]),
        "};\n",
        f'extern "C" int32_t {inner}(void*, void*, int32_t, void*);\n',
        'extern "C" int __tvm_ffi_main(void*, TVMFFIAny* args, int32_t count, TVMFFIAny* result) {',
        "  tld::ScratchScope scratch;",
        *(f"  {line}" for line in body or [f"return {inner}(nullptr, args, count, result);"]),
        "}\n",
    ]
    return "\n".join(lines)


def _parameter(node: Any) -> Parameter:
    dtype = nodes.dtype_of(node)
    if not nodes.is_buffer(node):
        return Parameter(str(node.name), dtype, None)
    torch_dtype = f"torch.{dtype}" if _TORCH_DTYPES.fullmatch(dtype) else ""
    return Parameter(
        str(node.name), dtype, [nodes.text(extent) for extent in node.shape], torch_dtype
    )


def _row(name: str, kernel: Any) -> str:
    """Returns a kernel's entry in the launcher's table."""
    tags = [str(tag) for tag in kernel.attrs["tirx.kernel_launch_params"]]
    if unknown := [tag for tag in tags if tag not in (*_EXTENTS, *_OPTIONS)]:
        raise Unsupported("lowering", f"tld cannot launch a kernel with `{unknown[0]}`")
    slots = ", ".join(str(_EXTENTS.index(tag)) for tag in tags if tag in _EXTENTS)
    options = " | ".join(_OPTIONS[tag] for tag in tags if tag in _OPTIONS) or "0"
    kinds = "".join(map(_argument_kind, kernel.params))
    return f'{{"{name}", "{kinds}", {{{slots}}}, {options}}}'


def _argument_kind(parameter: Any) -> str:
    """Returns the letter by which `tld_launcher.h` knows how to pass a parameter."""
    dtype = nodes.dtype_of(parameter)
    if dtype == "float32":
        return "f"
    if not re.fullmatch(r"handle|bool|float64|u?int(8|16|32|64)", dtype):
        raise Unsupported("lowering", f"TVM cannot pass the {dtype} `{parameter.name}` to a GPU")
    return "m" if "TensorMap" in repr(parameter.script()) else "v"


def _with_outputs(unit: Unit, func: Any, inner: str) -> list[str]:
    """Returns the body of an entry that allocates the outputs and then calls `inner`."""
    parameters = nodes.parameters(func)
    inputs = [index for index in range(len(parameters)) if index not in unit.out_idx]
    known = []  # each variable that the inputs give, with the C expression for it
    for index in inputs:
        if nodes.is_buffer(node := parameters[index]):
            known += [(n, f"call.extent({index}, {axis})") for axis, n in enumerate(node.shape)]
        else:
            known.append((node, f"call.integer({index})"))
    lines = [
        f"tld::Call<{len(parameters)}> call;",
        f"if (!call.take(args, count, {{{', '.join(map(str, inputs))}}})) return -1;",
    ]
    for index in unit.out_idx:
        if not nodes.is_buffer(output := parameters[index]):
            raise Unsupported("bad-option", f"out_idx names `{output.name}`, which is no buffer")
        dtype = tvm_ffi.dtype(nodes.dtype_of(output))
        code = f"{{{int(dtype.type_code)}, {dtype.bits}, {dtype.lanes}}}"
        shape = ", ".join(_in_c(extent, known, output) for extent in output.shape)
        lines.append(f"if (!call.allocate({index}, {code}, {{{shape}}})) return -1;")
    return [*lines, f"return call.finish({inner}, result);"]


def _in_c(extent: Any, known: list[tuple[Any, str]], output: Any) -> str:
    """Translates an output's extent into C, in terms of the inputs."""
    kind = nodes.kind(extent)
    if kind == "IntImm":
        return nodes.text(extent)
    for expression, code in known:
        if tvm_ffi.structural_equal(expression, extent):
            return code
    if kind == "Cast":
        return _in_c(extent.value, known, output)
    if kind in (*_OPERATORS, *_FUNCTIONS):
        a, b = (_in_c(operand, known, output) for operand in (extent.a, extent.b))
        return f"({a} {_OPERATORS[kind]} {b})" if kind in _OPERATORS else f"tld::{kind}({a}, {b})"
    raise Unsupported(
        "bad-option",
        f"out_idx names `{output.name}`, but no input gives its extent `{nodes.text(extent)}`",
    )
