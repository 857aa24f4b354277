"""Finds a loaded index, such as a page number, that is multiplied by its stride in 32 bits.

TileLang widens the arithmetic that is written inside a subscript, but not that of a variable. Such
a product overflows only for large indices, which the made-up ones are not, so this reads the text.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.checking.dry_run.calls import HostCall
from tld_compiler.checking.dry_run.program import DeviceFunction
from tld_compiler.checking.dry_run.tir import Node

_INT32 = 1 << 31


class _Term(NamedTuple):
    """One summand of an index."""

    node: Node
    factor: int = 1  # all that it is multiplied by
    wide_factor: int = 1  # the part of that which is applied in 64 bits


def findings(call: HostCall, kernel: DeviceFunction) -> Iterator[Finding]:
    """Yields a warning for each such access to a tensor that int32 cannot span."""
    function = call.function
    large = {name: one for name, one in function.tensors.items() if call.size_of(one) > _INT32}
    for statement in kernel.statements if large else []:
        for pointer, index in _accesses(statement):
            for name in large.keys() & map(function.tensor_name, kernel.roots(pointer)):
                terms = list(_terms(call, kernel, _Term(index)))
                if load := _overflowing_load(call, large[name], terms):
                    yield _warning(call, kernel, large[name], load, statement.site)


def _accesses(statement: Node) -> Iterator[tuple[Node, Node]]:
    """Yields the pointer and the index of each access in a statement."""
    for part in (statement, *statement.expressions):
        if part.kind in ("BufferLoad", "BufferStore"):
            yield part.buffer.data, part.indices[-1]
        elif part.callee == "tvm_access_ptr":
            _type, base, offset, *_ = part.args
            yield base, offset


def _terms(call: HostCall, kernel: DeviceFunction, term: _Term) -> Iterator[_Term]:
    node = term.node
    parts = []
    if definition := kernel.definitions.get(node):
        parts = [term._replace(node=definition)]
    elif node.kind in ("Add", "Sub", "Cast"):
        parts = [term._replace(node=operand) for operand in node.operands]
    elif node.kind == "Ramp":
        parts = [term._replace(node=node.base)]
    elif node.kind == "Mul":
        scaled, scale = (node.a, node.b) if call.depends_only_on_sizes(node.b) else (node.b, node.a)
        if call.depends_only_on_sizes(scale):
            factor = abs(call.count(scale))
            wide_factor = factor if node.data_type.bits == 64 else 1
            parts = [_Term(scaled, term.factor * factor, term.wide_factor * wide_factor)]
    if not parts:
        yield term
    for part in parts:
        yield from _terms(call, kernel, part)


def _overflowing_load(call: HostCall, tensor: Node, terms: list[_Term]) -> Node | None:
    """Returns a load whose 32-bit product must reach further than it can."""
    shape = call.shape_of(tensor)
    steps = [math.prod(shape[axis:]) for axis in range(len(shape))]
    steps += [call.size_of(tensor), *(term.factor for term in terms)]
    for node, factor, wide_factor in terms:
        # A summand ranges up to the step of the next coarser axis or summand.
        span = min((step for step in steps if step > factor), default=0)
        is_loaded = node.kind == "BufferLoad" and node.data_type.is_integer
        if is_loaded and factor > wide_factor > 0 and span // wide_factor > _INT32:
            return node
    return None


def _warning(
    call: HostCall, kernel: DeviceFunction, tensor: Node, load: Node, site: int
) -> Finding:
    product = next(one.site for one in kernel.statements if load in one.expressions)
    return Finding(
        "index-overflow",
        f"the index into `{tensor.name}` can overflow int32; "
        f"the tensor has {call.size_of(tensor):,} elements",
        "warning",
        site,
        related=[RelatedSite("the product is here", product)] if product not in (0, site) else [],
        notes=[
            f"a value from `{load.buffer.name}` is multiplied by a stride in 32 bits",
            'help: cast it first, as in `T.cast(page, "int64") * stride`',
        ],
    )
