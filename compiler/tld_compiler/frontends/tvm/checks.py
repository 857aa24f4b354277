"""Finds mistakes that TVM builds in silence, or reports without a place."""

from collections.abc import Iterator
from typing import Any

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.frontends.tvm import nodes, sites

_GPU_AXES = ("blockIdx", "threadIdx")


def out_of_bounds(module: Any) -> Iterator[Finding]:
    """Yields an error for each constant index that is outside its buffer."""
    for statement, _ in nodes.all_statements(module):
        for buffer, indices in nodes.accesses(statement):
            yield from _bad_indices(buffer, indices, sites.site_of(statement))


def unbound(module: Any, name: str, callers: tuple[str, ...] = ()) -> Iterator[Finding]:
    """Yields an error for each outermost statement in which the host would touch GPU memory."""
    reported: set[int] = set()
    for statement, around in nodes.statements(module[name].body):
        enclosing = [*around, statement]
        if any(map(_runs_on_gpu, enclosing)):
            continue
        for callee in nodes.callees(statement):
            if callee not in (*callers, name):
                yield from unbound(module, callee, (*callers, name))
        outermost = next(
            (ancestor for ancestor in around if nodes.kind(ancestor) == "For"), statement
        )
        touched = [access for access, _ in nodes.accesses(statement) if access.scope() != "local"]
        if touched and id(outermost) not in reported:
            reported.add(id(outermost))
            yield Finding(
                "unbound-gpu-code",
                f"`{touched[0].name}` is GPU memory, but this statement is outside every thread "
                "binding, so the host would run it",
                site=sites.site_of(statement),
                notes=[
                    "help: put it under T.thread_binding, or write the whole function with "
                    "T.sblock and no bindings to get the default schedule"
                ],
            )


def uneven_bindings(module: Any) -> Iterator[Finding]:
    """Yields a warning where one kernel binds a thread axis with two extents.

    TVM launches a kernel with one extent for each axis, and guards no loop that states less.
    """
    for func in nodes.functions(module).values():
        firsts: dict[tuple[int, str], Any] = {}  # by kernel and axis
        for statement, around in nodes.statements(func.body):
            axis, extent = nodes.binding(statement) or ("", None)
            count = nodes.constant(extent)
            if not axis.startswith("threadIdx") or count is None:
                continue
            kernel = next(outer for outer in (*around, statement) if _runs_on_gpu(outer))
            key = kernel.__chandle__(), axis
            first_statement, first_count = firsts.setdefault(key, (statement, count))
            if first_count != count:
                yield Finding(
                    "thread-extents",
                    f"`{axis}` has the extent {count} here and {first_count} before, "
                    "but the same threads run both loops",
                    "warning",
                    sites.site_of(statement),
                    related=[RelatedSite("the other binding", sites.site_of(first_statement))],
                    notes=["help: give both one extent, and guard the shorter loop with an `if`"],
                )


def bound_on_cpu(module: Any, name: str) -> Iterator[Finding]:
    """Yields an error if a function for the CPU binds GPU threads."""
    for statement, _ in nodes.statements(module[name].body):
        if _runs_on_gpu(statement):
            message = f"`{name}` binds GPU threads, so it cannot be built for the target c"
            yield Finding("lowering", message, site=sites.site_of(statement))
            return


def _runs_on_gpu(statement: Any) -> bool:
    bound = nodes.binding(statement)
    return bound is not None and bound[0].startswith(_GPU_AXES)


def _bad_indices(buffer: Any, indices: list[Any], site: int) -> Iterator[Finding]:
    for axis, (index, extent) in enumerate(zip(indices, buffer.shape, strict=False)):
        size = nodes.constant(extent)
        for value in _constant_ends(index):
            if value < 0 or (size is not None and value >= size):
                related = []
                if declared := sites.site_of(buffer):
                    related.append(RelatedSite(f"`{buffer.name}` is declared here", declared))
                yield Finding(
                    "out-of-bounds",
                    f"index {value} is outside axis {axis} of `{buffer.name}`, "
                    f"whose extent is {nodes.text(extent)}",
                    severity="error",  # unlike TileLang, TVM does not guard the access
                    site=site,
                    related=related,
                )
                break


def _constant_ends(index: Any) -> list[int]:
    """Returns the first and the last element that a constant index or slice selects."""
    parts = (index.base, index.stride, index.lanes) if nodes.kind(index) == "Ramp" else (index,)
    match [nodes.constant(part) for part in parts]:
        case [int(value)]:
            return [value]
        case [int(base), int(stride), int(lanes)]:
            return [base, base + stride * (lanes - 1)]
    return []
