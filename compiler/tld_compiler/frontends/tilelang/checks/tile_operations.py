"""Checks tile operations for faults that cannot be seen once they are lowered."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tvm import tirx

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.ir.tree import (
    WRITE,
    Access,
    Node,
    Tree,
    callee,
    constant,
    handle,
    stated_threads,
)
from tld_compiler.frontends.tilelang.lower.attempt import Attempt

_COPIES = ("tl.tileop.copy", "tl.tileop.async_copy", "tl.tileop.tma_copy")
# The accumulator types that PTX allows for each type of operand.
_ACCUMULATORS = {
    "float16": ("float32", "float16"),
    "bfloat16": ("float32",),
    "int8": ("int32",),
    "int4": ("int32",),
}
_WARP_GROUP, _LEAST_WGMMA_ROWS = 128, 64
_WHY_NO_TCGEN05 = ("its accumulator is a fragment", "accumulate in `T.alloc_tmem`")


class _Gemm(NamedTuple):
    """The buffers and the leading options of a `T.gemm`."""

    a: Any
    b: Any
    c: Any
    a_is_transposed: bool
    b_is_transposed: bool
    rows: int

    @classmethod
    def of(cls, node: Node) -> "_Gemm":
        a, b, c, a_is_transposed, b_is_transposed, rows, *_ = node.stmt.value.args
        a, b, c = (region.args[0].buffer for region in (a, b, c))
        return cls(a, b, c, bool(int(a_is_transposed)), bool(int(b_is_transposed)), int(rows))


def uneven_copies(written: Tree) -> Iterator[Finding]:
    """Yields a warning for each copy whose two regions differ in shape.

    TileLang uses the extents of the side that is on the chip, whatever the other side says.
    """
    for node in _operations(written, _COPIES):
        regions = [access for access in node.accesses if access.extents]
        if len(regions) != 2:
            continue
        source, target = sorted(regions, key=lambda access: access.mode & WRITE)
        extents = [_long_extents(region) for region in (source, target)]
        if extents[0] and len(extents[0]) == len(extents[1]) and _differ(*extents):
            shapes = [" × ".join(map(str, one)) for one in extents]
            on_chip = [one.buffer for one in (source, target) if one.buffer.scope() != "global"]
            yield Finding(
                "copy-extents",
                f"the extents of this copy differ: {shapes[0]} of `{source.buffer.name}`, "
                f"{shapes[1]} of `{target.buffer.name}`",
                "warning",
                node.site,
                related=[
                    RelatedSite(f"`{b.name}` is allocated here", sites.site_of(b))
                    for b in on_chip[:1]
                ],
                notes=["help: TileLang follows one side and ignores the other; slice both alike"],
            )


def impossible_gemms(attempt: Attempt) -> Iterator[Finding]:
    """Yields an error for each gemm whose accumulator type the tensor cores do not support.

    The device compiler would say only "unsupported configuration".
    """
    for node in _mma_gemms(attempt):
        if message := _misfit_accumulator(node):
            accumulator = _Gemm.of(node).c
            yield Finding(
                "lowering",
                message,
                site=node.site,
                related=[
                    RelatedSite(
                        f"`{accumulator.name}` is allocated here", sites.site_of(accumulator)
                    )
                ],
                exception="builtins:RuntimeError",
            )


def _misfit_accumulator(gemm: Node) -> str:
    """Returns why a gemm's accumulator cannot have its type, or an empty string if it can."""
    a, c = _Gemm.of(gemm).a, _Gemm.of(gemm).c
    allowed = _ACCUMULATORS.get(str(a.dtype))
    if allowed is None or str(c.dtype) in allowed:
        return ""
    return (
        f"tensor cores sum {a.dtype} only into {' or '.join(allowed)}, "
        f"and the accumulator `{c.name}` is {c.dtype}"
    )


def _mma_gemms(attempt: Attempt) -> list[Node]:
    """Returns the gemms that were lowered to `mma.sync`."""
    gemms = list(_operations(attempt.written, ("tl.tileop.gemm",)))
    lowered = [node for tree in attempt.furthest for node in tree.actions] if gemms else []
    with_mma = {node.site for node in lowered if "tirx.ptx_mma" in node.callees}
    return [gemm for gemm in gemms if gemm.site in with_mma]


def slow_gemms(attempt: Attempt) -> Iterator[Finding]:
    """Yields a note for each gemm that misses the target's best instruction."""
    target = attempt.unit.target
    is_hopper, is_blackwell = target.startswith("sm_90"), target.startswith(("sm_100", "sm_103"))
    if not (is_hopper or is_blackwell) or attempt.configs.get("tl.disable_wgmma"):
        return
    for node in (gemm for gemm in _mma_gemms(attempt) if not _misfit_accumulator(gemm)):
        best = "WGMMA" if is_hopper else "tcgen05"
        why, fix = _why_no_wgmma(node) if is_hopper else _WHY_NO_TCGEN05
        message = f"this gemm falls back from {best} to the slower mma.sync: {why}"
        yield Finding("slow-gemm", message, "info", node.site, notes=[f"help: {fix}"])


def _why_no_wgmma(node: Node) -> tuple[str, str]:
    """Returns why a gemm cannot use WGMMA, and how to fix that."""
    a, b, c, a_is_transposed, b_is_transposed, rows = _Gemm.of(node)
    if not b.scope().startswith("shared"):
        return f"`{b.name}` is not in shared memory", f"allocate `{b.name}` with `T.alloc_shared`"
    if rows < _LEAST_WGMMA_ROWS:
        return (
            f"it has {rows} rows, and WGMMA takes 64",
            "use a tile of 64 rows, or swap the operands",
        )
    if a.dtype.bits != 16 and (a_is_transposed or not b_is_transposed):
        name = a.name if a_is_transposed else b.name
        fix = "store B as (N, K) and pass `transpose_B=True`, and leave A as (M, K)"
        return f"for {a.dtype} both operands must be K-major, and `{name}` is not", fix
    threads = stated_threads(node)
    if threads and threads % _WARP_GROUP:
        return f"its {threads} threads are no whole warp groups", "use a multiple of 128 threads"
    why = f"WGMMA has no form for {a.dtype} × {b.dtype} into {c.dtype} at this depth or width"
    return why, "use 16-bit or 8-bit operands, a depth of 32 bytes, and 128 threads to a group"


def sums_across_threads(written: Tree) -> Iterator[Finding]:
    """Yields a warning for each parallel loop whose trips all add to one element of a fragment.

    Each thread has its own copy of that element, so no memory shows the race after lowering.
    """
    blocks = (node.stmt for node in written.nodes if isinstance(node.stmt, tirx.SBlock))
    reducers = {
        handle(data) for block in blocks for data in block.annotations.get("reducer_info", {})
    }
    for node in written.actions:
        store = node.stmt
        if not isinstance(store, tirx.BufferStore) or store.buffer.scope() != "local.fragment":
            continue
        if handle(store.buffer.data) in reducers:
            continue
        summands = (store.value.a, store.value.b) if isinstance(store.value, tirx.Add) else ()
        if not any(
            isinstance(one, tirx.BufferLoad) and one.buffer.same_as(store.buffer)
            for one in summands
        ):
            continue
        around = list(node.ancestors())
        if any(isinstance(outer.stmt, tirx.IfThenElse | tirx.While) for outer in around):
            continue
        indices = {handle(index) for index in store.indices if constant(index) is None}
        loops = [outer.stmt for outer in around if outer.is_loop()]
        if not indices <= {handle(loop.loop_var) for loop in loops}:
            continue
        for loop in loops:
            is_spread = loop.kind == tirx.ForKind.PARALLEL and (constant(loop.extent) or 0) >= 32
            if is_spread and handle(loop.loop_var) not in indices:
                name, variable = store.buffer.name, loop.loop_var.name
                yield Finding(
                    "data-race",
                    f"threads race on `{name}`: every `{variable}` adds to one element",
                    "warning",
                    node.site,
                    notes=["help: use `T.reduce_sum`, or make that loop serial"],
                )


def _operations(written: Tree, names: tuple[str, ...]) -> Iterator[Node]:
    for node in written.actions:
        if isinstance(node.stmt, tirx.Evaluate) and callee(node.stmt.value) in names:
            yield node


def _long_extents(region: Access) -> list[int | None]:
    """Returns a region's extents other than 1, with None for each that is not constant."""
    return [size for extent in region.extents or [] if (size := constant(extent)) != 1]


def _differ(first: list[int | None], second: list[int | None]) -> bool:
    return None not in (*first, *second) and first != second
