"""Finds kernels whose timing means nothing with the inputs that the autotuner makes up."""

from typing import Any

from tvm import tirx

from tld_compiler.frontends.tilelang.checks.dataflow import Flow
from tld_compiler.frontends.tilelang.ir.tree import Tree


def input_that_sets_a_trip_count(func: Any, outputs: list[int]) -> str:
    """Returns the name of an integer input on which the length of a loop depends, or ""."""
    inputs = (one for index, one in enumerate(func.params) if index not in outputs)
    buffers = (func.buffer_map[one] for one in inputs if one in func.buffer_map)
    sources = [buffer.data for buffer in buffers if "int" in str(buffer.dtype)]
    if not sources:
        return ""
    written = Tree(func)
    flow = Flow(written, sources, _yields_integers)
    lengths = [node.stmt.extent for node in written.nodes if node.is_loop()]
    lengths += [node.stmt.condition for node in written.nodes if isinstance(node.stmt, tirx.While)]
    return next(filter(None, map(flow.source_of, lengths)), "")


def _yields_integers(node: Any) -> bool:
    return isinstance(node.stmt, tirx.Bind) or all(
        "int" in str(access.buffer.dtype) for access in node.accesses
    )
