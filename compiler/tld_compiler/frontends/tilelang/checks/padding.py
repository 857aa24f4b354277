"""Finds maxima and minima that take in the zeros with which a copy pads a tile."""

from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.frontends.tilelang.ir.tree import (
    WRITE,
    Access,
    Node,
    Tree,
    callee,
    constant,
    handle,
)


class _Padding(NamedTuple):
    """The zeros at the end of one axis of a tile, where the tile hangs over its tensor."""

    site: int  # of the copy
    tensor: str
    size: int  # the tensor's extent along that axis
    extent: int  # the tile's


def padded_reductions(written: Tree) -> Iterator[Finding]:
    """Yields a warning for each such reduction. Any write but a whole copy counts as a mask."""
    blocks = (node.stmt for node in written.nodes if isinstance(node.stmt, tirx.SBlock))
    own_padding = {
        handle(data) for block in blocks for data in block.annotations.get("safe_value_map", {})
    }
    padded: dict[int, dict[int, _Padding]] = {}  # by the tile's data, and then by its axis
    for node in written.actions:
        name = callee(node.stmt.value) if isinstance(node.stmt, tirx.Evaluate) else ""
        regions = [access for access in node.accesses if access.extents]
        copied: dict[int, _Padding] = {}
        if name == "tl.tileop.reduce":
            yield from _check_reduction(node, padded.get(handle(regions[0].buffer.data), {}))
        elif name == "tl.tileop.copy" and len(regions) == 2 and _is_whole(regions[1]):
            source, target = regions
            if source.buffer.scope() != "global":
                is_alike = _is_whole(source) and len(source.indices) == len(target.indices)
                copied = padded.get(handle(source.buffer.data), {}) if is_alike else {}
            elif handle(source.buffer.data) not in own_padding:
                copied = _overhangs(node, source, target)
        for access in node.accesses:
            if access.mode & WRITE:
                padded[handle(access.buffer.data)] = copied


def _is_whole(region: Access) -> bool:
    extents = [constant(extent) for extent in region.extents or []]
    return None not in extents and extents == [constant(one) for one in region.buffer.shape]


def _overhangs(copy: Node, source: Access, tile: Access) -> dict[int, _Padding]:
    """Returns the tile's axes along which some block's copy must run past the tensor's end."""
    extents = [constant(extent) for extent in source.extents or []]
    source_axes = [axis for axis, extent in enumerate(extents) if extent != 1]
    tile_axes = [axis for axis, extent in enumerate(tile.buffer.shape) if constant(extent) != 1]
    found = {}
    for axis, tile_axis in zip(source_axes, tile_axes, strict=False):
        size, extent, start = (
            constant(source.buffer.shape[axis]),
            extents[axis],
            source.indices[axis],
        )
        if size and extent and _last_end(copy, start, extent) > size:
            found[tile_axis] = _Padding(copy.site, str(source.buffer.name), size, extent)
    return found


def _last_end(copy: Node, start: object, extent: int) -> int:
    """Returns where the last tile ends, if tiles start at a constant or at `i * step`, else 0."""
    if any(isinstance(outer.stmt, tirx.IfThenElse) for outer in copy.ancestors()):
        return 0
    if (first := constant(start)) is not None:
        return first + extent
    if isinstance(start, tirx.Mul) and (step := constant(start.b)):
        for loop in (one.stmt for one in copy.ancestors() if isinstance(one.stmt, tirx.For)):
            if loop.loop_var.same_as(start.a) and (trips := constant(loop.extent)):
                return ((constant(loop.min) or 0) + trips - 1) * step + extent
    return 0


def _check_reduction(node: Node, padded: dict[int, _Padding]) -> Iterator[Finding]:
    _source, _target, kind, axis, *_ = node.stmt.value.args
    if kind.value in ("max", "min") and (padding := padded.get(int(axis))):
        side = "negative" if kind.value == "max" else "positive"
        yield Finding(
            "padded-reduction",
            f"this {kind.value} takes in the zeros that pad the tile, so it is 0 where all the "
            f"values are {side}",
            "warning",
            node.site,
            related=[RelatedSite("the tile is padded here", padding.site)],
            notes=[
                f"`{padding.tensor}` has {padding.size} elements along that axis, "
                f"and the tile has {padding.extent}",
                "help: mask the tail with an infinity, or set one with `T.annotate_safe_value`",
            ],
        )
