"""Reads what layout inference decided about each buffer: its stages, layout and threads."""

import math
from typing import Any, NamedTuple

import numpy
from tilelang.layout import Fragment
from tvm import tirx

from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.ir.index_eval import CannotEvaluate, Values, evaluate
from tld_compiler.frontends.tilelang.ir.tree import Tree, constant, handle, size_in_bytes

_MAP_ROWS, _MAP_COLUMNS = 16, 16


class Placed(NamedTuple):
    """Holds a buffer as it was written, with its pipeline stages and its layout."""

    buffer: Any
    stages: int = 1
    layout: Any = None

    @property
    def bytes_per_thread(self) -> int:
        if isinstance(self.layout, Fragment):
            return size_in_bytes(self.buffer, self.layout.get_output_shape()) or 0
        return (size_in_bytes(self.buffer) or 0) if self.buffer.scope() == "local" else 0


def placed(written: Tree, laid_out: Tree | None) -> list[Placed]:
    """Pairs each buffer of the written function with what layout inference made of it."""
    later: dict[int, Any] = {}
    maps: dict[int, Any] = {}
    if laid_out:
        later = {handle(buffer.data): buffer for buffer in laid_out.allocations}
        later |= {sites.site_of(buffer): buffer for buffer in laid_out.allocations}
        for node in laid_out.nodes:
            if isinstance(node.stmt, tirx.SBlock) and not maps:
                found = node.stmt.annotations.get("layout_map") or {}
                maps = {handle(key): layout for key, layout in found.items()}
    result = []
    for buffer in written.buffers:
        now = later.get(handle(buffer.data), later.get(sites.site_of(buffer) or -1, buffer))
        added = list(now.shape)[: max(len(now.shape) - len(buffer.shape), 0)]
        stages = math.prod(constant(extent) or 1 for extent in added)
        result.append(Placed(buffer, stages, maps.get(handle(now))))
    return result


def thread_of(fragment: Any, indices: list[Values]) -> Values:
    """Returns the first of the threads that hold an element. Raises CannotEvaluate."""
    if len(fragment.get_input_shape()) != len(indices):
        raise CannotEvaluate
    variables = list(fragment.get_forward_vars())[-len(indices) :]
    given = dict(zip(map(handle, variables), indices, strict=True))
    return evaluate(fragment.thread, lambda variable: given.get(handle(variable), 0))


def thread_map(layout: Any) -> list[list[int]]:
    """Returns the thread of each element in the top left corner of a fragment's last two axes."""
    if not isinstance(layout, Fragment):
        return []
    *outer, columns = (constant(extent) or 1 for extent in layout.get_input_shape())
    rows = min(outer[-1], _MAP_ROWS) if outer else 1
    row, column = numpy.indices((rows, min(columns, _MAP_COLUMNS)))
    indices = [*(0 for _ in outer[:-1]), row, column] if outer else [column]
    try:
        threads = thread_of(layout, indices)
    except CannotEvaluate:
        return []
    return [[int(thread) for thread in line] for line in numpy.broadcast_to(threads, row.shape)]


def describe(layout: Any) -> str:
    """Returns a layout's formula as an editor shows it."""
    if layout is None:
        return ""
    inputs = list(layout.get_forward_vars())[-len(layout.get_input_shape()) :]
    element = f"({', '.join(str(tensor.name) for tensor in inputs)})"
    index = ", ".join(map(str, layout.get_forward_index()))
    if isinstance(layout, Fragment):
        count = math.prod(constant(extent) or 1 for extent in layout.get_output_shape())
        copies = constant(layout.replicate_size) or 1
        text = (
            f"{count} per thread over {layout.get_thread_size()} threads"
            + (f", each element in {copies} of them" if copies > 1 else "")
            + f"\n{element} -> thread {layout.thread}, index {index}"
        )
    else:
        text = f"{element} -> ({index})"
    return text.replace("_", "")
