"""Loads serialized TIR so that its layouts work on TileLang before 0.1.16.

There a layout does not own its index variables. All layouts share one set, `_i`, `_j` and so on,
which the passes recognise by identity. Loading makes new variables of those names, and they must be
exchanged for the shared ones.
"""

import functools
import json
from typing import Any

from tilelang.layout import Fragment, Layout
from tvm import tirx
from tvm_ffi.serialization import from_json_graph_str

from tld_compiler.frontends.tilelang.private import spans

_ARE_SHARED = "forward_vars" not in [field.name for field in Layout.__tvm_ffi_type_info__.fields]
_LAYOUT_TYPES = ("tl.Layout", "tl.Fragment")


def load(serialized: str) -> Any:
    """Returns the object of a JSON graph, as `tvm.ir.load_json` does, with usable layouts."""
    if not _ARE_SHARED or not any(f'"{name}"' in serialized for name in _LAYOUT_TYPES):
        return from_json_graph_str(serialized)
    # A layout can be anywhere in the graph, so a new root lists the old one and every layout.
    graph = json.loads(serialized)
    nodes = graph["nodes"]
    places = [place for place, node in enumerate(nodes) if node["type"] in _LAYOUT_TYPES]
    nodes.append({"type": "ffi.Array", "data": [graph["root_index"], *places]})
    root, *layouts = from_json_graph_str(json.dumps(graph | {"root_index": len(nodes) - 1}))
    for layout in layouts:
        _use_shared_variables(layout)
    return root


def _use_shared_variables(layout: Any) -> None:
    """Changes a layout's formulas in place."""
    shared = {one.name: one for one in (*layout.get_forward_vars(), _replication_variable())}

    def with_shared(formula: Any) -> Any:
        free = tirx.analysis.undefined_vars(formula)
        exchanges = {one: shared[one.name] for one in free if one.name in shared}
        return tirx.stmt_functor.substitute(formula, exchanges)

    index = spans.field_of(layout.__class__, "forward_index")
    index.setter(layout, [with_shared(formula) for formula in index.getter(layout)])
    if isinstance(layout, Fragment):
        thread = spans.field_of(layout.__class__, "forward_thread")
        thread.setter(layout, with_shared(thread.getter(layout)))


@functools.cache
def _replication_variable() -> Any:
    """Returns `_rep`, which only a replicated fragment lists among its variables."""
    fragment = Fragment([2], forward_thread_fn=lambda index, copy: copy, replicate=2)
    return fragment.get_forward_vars()[0]
