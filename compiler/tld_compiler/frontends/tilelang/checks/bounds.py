"""Finds constant indices outside their buffers, and buffers, loops and grids of size zero."""

from collections.abc import Iterator

from tvm import tirx

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.ir.tree import WRITE, Access, Node, Tree, constant, shape_of

_ROUNDING = "help: `//` rounds down; `T.ceildiv` rounds up"


def zero_extents(written: Tree) -> list[tuple[Finding, set[int]]]:
    """Returns a warning for each empty buffer, loop or grid, with the sites that it affects."""
    found = []
    for buffer in written.allocations:
        if any(_is_empty(extent) for extent in buffer.shape):
            name, site = str(buffer.name), sites.site_of(buffer)
            users = {node.site for node in written.actions if name in node.buffer_names}
            if users:
                found.append(
                    (_empty(f"`{name}` has the shape {shape_of(buffer)}", site), {site, *users})
                )
    for node in written.nodes:
        inside = {inner.site for inner in node.walk()} if _has_no_trips(node) else set()
        if inside and not any(inside & affected for _, affected in found):
            if node.is_loop():
                what = f"the loop over `{node.stmt.loop_var.name}` never runs"
            else:
                what = f"the grid has no blocks along {node.stmt.thread_binding.thread_tag[-1]}"
            found.append((_empty(what, node.site), inside))
    return found


def out_of_bounds(written: Tree) -> Iterator[Finding]:
    """Yields a warning for each constant index or region that leaves its buffer.

    Lowering folds these away, or drops them behind a guard, so the dry run never sees them.
    """
    for node in written.nodes:
        is_guarded = any(isinstance(up.stmt, tirx.IfThenElse) for up in node.ancestors())
        if (node.is_action or isinstance(node.stmt, tirx.Bind)) and not is_guarded:
            faults = (
                _outside(node, access, axis)
                for access in node.accesses
                if access.certain and len(access.indices) == len(access.buffer.shape)
                for axis in range(len(access.indices))
            )
            if fault := next(filter(None, faults), None):
                yield fault


def _is_empty(extent: object) -> bool:
    return (count := constant(extent)) is not None and count <= 0


def _has_no_trips(node: Node) -> bool:
    """Returns whether a node is an empty grid, parallel loop or pipelined loop.

    An empty serial loop is how generic code leaves out a tail, and is no mistake.
    """
    if not isinstance(node.stmt, tirx.For) or not _is_empty(node.stmt.extent):
        return False
    spread = node.stmt.kind in (tirx.ForKind.PARALLEL, tirx.ForKind.THREAD_BINDING)
    return spread or "num_stages" in node.stmt.annotations


def _empty(what: str, site: int) -> Finding:
    return Finding("zero-extent", f"zero extent: {what}", "warning", site, notes=[_ROUNDING])


def _outside(node: Node, access: Access, axis: int) -> Finding | None:
    """Returns a warning if an access leaves its buffer along one axis."""
    size, start = constant(access.buffer.shape[axis]), constant(access.indices[axis])
    extents = access.extents or []
    length = constant(extents[axis]) if len(extents) == len(access.indices) else 1
    if not size or not length or start is None:
        return None
    # A negative index counts from the end. A tile may hang over a tensor that is smaller than it.
    if -size <= start <= size - length or (start == 0 and access.buffer.scope() == "global"):
        return None
    span = f"indices {start} to {start + length - 1}" if length > 1 else f"index {start}"
    return _describe(node, access, axis, span)


def _describe(node: Node, access: Access, axis: int, span: str) -> Finding:
    buffer = access.buffer
    verb = "written" if access.mode & WRITE else "read"
    where = f" of axis {axis}" if len(buffer.shape) > 1 else ""
    notes = []
    if buffer.scope() == "global":
        notes.append("outside a global buffer, reads give zero and writes are dropped")
    shape = shape_of(buffer)
    return Finding(
        "out-of-bounds",
        f"`{buffer.name}` is {verb} out of bounds, at {span}{where}; its shape is {shape}",
        "warning",
        node.site,
        related=[RelatedSite(f"`{buffer.name}` is declared here", sites.site_of(buffer))],
        notes=notes,
    )
