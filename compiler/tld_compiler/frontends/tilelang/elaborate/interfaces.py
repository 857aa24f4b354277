"""Describes what a kernel asks of the code that launches it."""

from typing import Any, NamedTuple

from tvm import tirx

from tld._protocol import fingerprints
from tld_compiler.frontends.tilelang.ir.tree import Node, Tree, callee, handle

_SCALAR_ADDS = ("tl.atomic_add_elem_op", "tl.atomic_add_ret_elem_op")
_VECTOR_ADDS = ("tl.atomic_addx2_elem_op", "tl.atomic_addx4_elem_op")
_TILE_ADD = "tl.tileop.atomicadd"  # it has its destination second, and the others have it first


class Interface(NamedTuple):
    """Holds what a rehearsal needs, beside a kernel's signature, to judge a launch."""

    digest: str  # of the signature and of `accumulated`
    accumulated: list[str]  # the parameters that the kernel only ever adds to, atomically
    has_namesakes: bool  # two of its dynamic sizes have one name, so a signature confuses them


def of(func: Any, outputs: list[int], script: str) -> Interface:
    """Returns the interface of a prim_func, whose printed text is `script`."""
    buffers = [func.buffer_map.get(parameter) for parameter in func.params]
    layouts = [
        str(parameter.dtype if one is None else [one.name, one.dtype, one.shape, one.strides])
        for parameter, one in zip(func.params, buffers, strict=True)
    ]
    tensors = [one for one in buffers if one is not None]
    accumulated = _only_added_to(func, tensors) if "atomic" in script else []
    sizes = [size for one in tensors for size in one.shape if isinstance(size, tirx.Var)]
    has_namesakes = len({handle(size) for size in sizes}) > len({size.name for size in sizes})
    digest = fingerprints.key_of(layouts, sorted(outputs), accumulated)
    return Interface(digest, accumulated, has_namesakes)


def _only_added_to(func: Any, tensors: list[Any]) -> list[str]:
    added, used_otherwise = set[int](), set[int]()
    for node in Tree(func).nodes:
        destinations = _destinations_of_adds(node)
        added |= destinations
        used_otherwise |= _data_used_by(node.parts) - destinations
    return [str(one.name) for one in tensors if handle(one.data) in added - used_otherwise]


def _destinations_of_adds(node: Node) -> set[int]:
    """Returns the data pointers of the buffers that a statement adds to atomically."""
    found = set()
    for call in node.calls:
        if callee(call) in (*_SCALAR_ADDS, *_VECTOR_ADDS, _TILE_ADD):
            pointer = call.args[1 if callee(call) == _TILE_ADD else 0]
            element = pointer.args[0] if isinstance(pointer, tirx.Call) else pointer
            if isinstance(element, tirx.BufferLoad):
                found.add(handle(element.buffer.data))
    return found


def _data_used_by(parts: list[Any]) -> set[int]:
    accesses = (part for part in parts if isinstance(part, tirx.BufferLoad | tirx.BufferStore))
    pointers = {handle(part) for part in parts if isinstance(part, tirx.Var)}
    return pointers | {handle(access.buffer.data) for access in accesses}
