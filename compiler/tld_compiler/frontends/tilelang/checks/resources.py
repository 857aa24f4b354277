"""Checks each launch against the target's limits, and says which buffers take up the room."""

import math
from collections.abc import Iterator

from tld._protocol.model import Finding, Launch, RelatedSite
from tld_compiler.checking import limits
from tld_compiler.frontends.tilelang.ir import layouts, sites
from tld_compiler.frontends.tilelang.ir.tree import (
    Node,
    allocated_by,
    handle,
    size_in_bytes,
    stated_threads,
)
from tld_compiler.frontends.tilelang.lower import signatures
from tld_compiler.frontends.tilelang.lower.attempt import Attempt

_MOST_LISTED = 4
_REGISTER_BYTES = 4


def launches(attempt: Attempt) -> list[Launch]:
    """Returns the launches, each with the site of its `T.Kernel`.

    TileLang numbers a function's launches in program order.
    """
    assert attempt.result is not None
    found, kernels = signatures.launches(attempt.result.device_ir), attempt.written.kernels
    if len(found) != len(kernels):
        return found
    return [
        launch._replace(site=kernel.site) for launch, kernel in zip(found, kernels, strict=True)
    ]


def exceeded(attempt: Attempt, all_launches: list[Launch]) -> Iterator[Finding]:
    """Yields an error for each limit that a launch exceeds, with what contributes to it."""
    for launch in all_launches:
        kernel = attempt.written.by_site.get(launch.site)
        for finding in limits.of_launch(launch, attempt.unit.target, attempt.unit.name):
            if kernel and finding.code == "shared-memory-limit":
                notes = [*_overhead(attempt, kernel, launch), *finding.notes]
                yield finding._replace(related=_shared_memory(attempt, kernel), notes=notes)
            elif kernel and finding.code == "thread-limit":
                yield finding._replace(notes=_added_threads(kernel, launch))
            else:
                yield finding


def register_users(attempt: Attempt, all_launches: list[Launch]) -> dict[str, list[RelatedSite]]:
    """Returns each launch's largest fragments, to be listed if it spills registers."""
    found = {}
    for launch in all_launches:
        if kernel := attempt.written.by_site.get(launch.site):
            sized = [
                (buffer.bytes_per_thread, buffer.buffer) for buffer in _buffers(attempt, kernel)
            ]
            sized.sort(key=lambda pair: -pair[0])
            found[launch.name] = [
                RelatedSite(f"{buffer.name}: {count} registers a thread", sites.site_of(buffer))
                for size, buffer in sized[:_MOST_LISTED]
                if (count := size // _REGISTER_BYTES) >= 8
            ]
    return found


def _buffers(attempt: Attempt, kernel: Node) -> list[layouts.Placed]:
    own = {handle(buffer) for node in kernel.walk() for buffer in allocated_by(node.stmt)}
    placed = layouts.placed(attempt.written, attempt.laid_out)
    return [placed_buffer for placed_buffer in placed if handle(placed_buffer.buffer) in own]


def _shared_memory(attempt: Attempt, kernel: Node) -> list[RelatedSite]:
    """Returns the size and the site of each of a launch's largest shared buffers."""
    shared = [
        (size_in_bytes(buffer.buffer) or 0, buffer)
        for buffer in _buffers(attempt, kernel)
        if buffer.buffer.scope() in ("shared", "shared.dyn")
    ]
    shared.sort(key=lambda pair: -pair[0] * pair[1].stages)
    return [
        RelatedSite(
            f"{laid.buffer.name}: {limits.size(size)}"
            + (f" × {laid.stages} stages" if laid.stages > 1 else ""),
            sites.site_of(laid.buffer),
        )
        for size, laid in shared[:_MOST_LISTED]
    ]


def _overhead(attempt: Attempt, kernel: Node, launch: Launch) -> list[str]:
    """Returns a note on the shared memory that is in none of the kernel's buffers, if any is."""
    static = (one.buffer for one in _buffers(attempt, kernel) if one.buffer.scope() == "shared")
    extra = launch.static_shared_bytes - sum(size_in_bytes(buffer) or 0 for buffer in static)
    return [f"mbarriers and alignment take {limits.size(extra)}"] if extra > 0 else []


def _added_threads(kernel: Node, launch: Launch) -> list[str]:
    """Returns a note on the threads that warp specialization has added, if it has."""
    asked = stated_threads(kernel) or 0
    added = math.prod(int(extent) for extent in launch.block if extent.isdecimal()) - asked
    if not asked or added <= 0:
        return []
    return [f"warp specialization adds {added} to the {asked} asked for"]
