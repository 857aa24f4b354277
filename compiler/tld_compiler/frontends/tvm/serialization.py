"""Carries a module from elaboration to lowering, as the JSON graph that `load_json` reads.

`save_json` would write it, but with tvm-ffi 0.1.16 that crashes on every expression.
"""

import json
import sys
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm_ffi.serialization import from_json_graph_str

from tld_compiler.frontends.tvm import nodes


def pack(module: Any) -> bytes:
    """Serializes a module without its positions, for `unpack`."""
    return _serialize(module, for_tvm=True)


def graph_of(root: Any) -> bytes:
    """Serializes nodes with their positions, for the dry run, which does not use TVM."""
    return _serialize(root, for_tvm=False)


def _serialize(root: Any, for_tvm: bool) -> bytes:
    graph: list[Any] = []
    indices: dict[int, tuple[int, Any]] = {}  # by address, with the object that holds it
    subnormals: list[Any] = []  # which the reader rejects: each constant, then its value as text

    def index_of(value: Any) -> int:
        address = value.__chandle__() if isinstance(value, tvm_ffi.Object) else None
        if address in indices:
            return indices[address][0]
        entry = describe(value)
        graph.append(entry)
        if address:
            indices[address] = (len(graph) - 1, value)
        return len(graph) - 1

    def describe(value: Any) -> Any:
        if value is None:
            return {"type": "None"}
        if type(value) in (bool, int, float):
            return {"type": type(value).__name__, "data": value}
        if isinstance(value, tvm_ffi.Array):
            return {"type": "ffi.Array", "data": [index_of(element) for element in value]}
        if isinstance(value, tvm_ffi.Map):
            pairs = [index_of(element) for pair in value.items() for element in pair]
            return {"type": "ffi.Map", "data": pairs}
        if not _is_made_of_fields(value.__class__):
            return json.loads(tvm.ir.save_json(value))["nodes"][-1]
        data: dict[str, Any] = {}
        for name, field in nodes.fields_of(value).items():
            held = None if name == "span" and for_tvm else field.getter(value)
            if isinstance(held, float) and 0 < abs(held) < sys.float_info.min:
                subnormals.extend([value, held.hex()])
                held = 0.0
            # TVM 0.27 keeps an integer's value apart, and other readers expect it in its node.
            is_value = not for_tvm and name == "value" and isinstance(held, int)
            is_inline = is_value or _is_inline(field.metadata["type_schema"])
            data[name] = held if is_inline else index_of(held)
        return {"type": value.__tvm_ffi_type_info__.type_key, "data": data}

    parts = [index_of(root), *map(index_of, subnormals)]
    if not for_tvm:
        return json.dumps({"root_index": parts[0], "nodes": graph}).encode()
    graph.append({"type": "ffi.Array", "data": parts})
    return json.dumps({"root_index": len(graph) - 1, "nodes": graph}).encode()


def unpack(tir: bytes) -> Any:
    """Returns the module that `pack` has serialized."""
    module, *subnormals = from_json_graph_str(tir.decode())
    for constant, text in zip(subnormals[::2], subnormals[1::2], strict=True):
        nodes.assign(constant, "value", float.fromhex(text))
    return module


@cache
def _is_inline(schema: str) -> bool:
    return json.loads(schema)["type"] in ("bool", "int", "float", "DataType")


@cache
def _is_made_of_fields(cls: type) -> bool:
    """Says whether a class is written by its fields, unlike strings, operators and targets."""
    info = getattr(cls, "__tvm_ffi_type_info__", None)
    return (
        info is not None
        and not info.type_key.startswith("ffi.")
        and tvm_ffi.core._lookup_type_attr(info.type_index, "__data_to_json__") is None
    )
