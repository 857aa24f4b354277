"""Serializes a lowered function for the dry run."""

import zlib
from typing import Any

import tvm
from tvm import tirx

from tld._protocol import targets
from tld._protocol.dry_runs import Listing
from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.ir.tree import Tree, callee
from tld_compiler.frontends.tilelang.lower.attempt import Attempt

_MAKES_A_MAP = "__tvm_tensormap_create_"


def listing_of(attempt: Attempt) -> Listing:
    """Returns the dry run's input: the parameters, the kernels in order, and their tensor maps."""
    result, func = attempt.result, attempt.func
    if result is None or attempt.unit.target == targets.CPU:
        return Listing()
    by_name = {str(one.attrs["global_symbol"]): one for one in result.device_ir.functions.values()}
    kernels, for_maps = [], []
    for host in result.host_ir.functions.values():
        for node in Tree(host).nodes:
            name = _packed_name(node.stmt)
            if name in by_name:
                kernels.append(by_name[name])
            elif name.startswith(_MAKES_A_MAP):
                for_maps.append(node.stmt.value)
            elif isinstance(node.stmt, tirx.Bind) and "int" in str(node.stmt.var.dtype):
                for_maps.append(node.stmt)
    parameters = [func.buffer_map.get(parameter, parameter) for parameter in func.params]
    graph = tvm.ir.save_json(tvm.runtime.convert([parameters, kernels, for_maps]))
    around = (outer for kernel in attempt.written.kernels for outer in kernel.ancestors())
    is_plain = not any(one.is_loop() or isinstance(one.stmt, tirx.IfThenElse) for one in around)
    allocations = {str(one.name): sites.site_of(one) for one in attempt.written.allocations}
    return Listing(
        zlib.compress(graph.encode(), 1),
        attempt.unit.out_idx,
        is_plain,
        allocations,
        _grouped_sites(attempt.written),
        _annotated_layouts(attempt.written),
    )


def _grouped_sites(written: Tree) -> list[int]:
    attributes = (node for node in written.nodes if isinstance(node.stmt, tirx.AttrStmt))
    groups = (node for node in attributes if node.stmt.attr_key == "warp_specialize")
    return [inner.site for group in groups for inner in group.walk()]


def _annotated_layouts(written: Tree) -> list[str]:
    blocks = (node.stmt for node in written.nodes if isinstance(node.stmt, tirx.SBlock))
    return sorted(
        str(data.name) for block in blocks for data in block.annotations.get("layout_map", {})
    )


def _packed_name(stmt: Any) -> str:
    is_packed = isinstance(stmt, tirx.Evaluate) and callee(stmt.value).endswith("call_packed")
    return str(stmt.value.args[0].value) if is_packed else ""
