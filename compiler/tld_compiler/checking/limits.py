"""Checks launches against the target's limits, which compilers leave to the driver."""

import math
from collections.abc import Iterator

from tld._protocol import targets
from tld._protocol.model import Finding, Launch

MAX_THREADS = 1024
_MAX_BLOCK = (1024, 1024, 64)
_MAX_GRID = (2**31 - 1, 65535, 65535)


def of_launch(launch: Launch, target: str, kernel: str) -> Iterator[Finding]:
    """Yields an error for each limit that a launch exceeds.

    An extent that is known only at run time passes.
    """
    arch = targets.architecture(target)
    if arch is None:
        return

    def exceeded(code: str, needed: str, allowed: object) -> Finding:
        return Finding(
            code, f"`{kernel}` needs {needed}; {arch} allows {allowed}", site=launch.site
        )

    if launch.shared_bytes > (allowed := shared_bytes_allowed(target)):
        needed = f"{size(launch.shared_bytes)} of shared memory"
        yield exceeded("shared-memory-limit", needed, size(allowed))
    block, grid = _constants(launch.block), _constants(launch.grid)
    if (threads := math.prod(block)) > MAX_THREADS:
        yield exceeded("thread-limit", f"{threads} threads in a block", MAX_THREADS)
    for axis, extent, most in zip("xyz", block, _MAX_BLOCK, strict=False):
        if extent > most and threads <= MAX_THREADS:
            yield exceeded("thread-limit", f"{extent} threads along {axis}", most)
    for axis, extent, most in zip("xyz", grid, _MAX_GRID, strict=False):
        if extent > most:
            advice = [f"help: put it on x, which allows {_MAX_GRID[0]}"] if axis != "x" else []
            found = exceeded("grid-limit", f"{extent} blocks along {axis}", most)
            yield found._replace(notes=advice)


def shared_bytes_allowed(target: str) -> int:
    return targets.usual_card(target).shared_per_block


def size(count: int) -> str:
    """Formats a number of bytes.

    It is rounded up, so that a size just over a limit does not read as equal to the limit.
    """
    if count < 1024:
        return f"{count} B"
    return f"{math.ceil(count / 1024 * 10) / 10:.1f}".removesuffix(".0") + " KiB"


def _constants(extents: list[str]) -> list[int]:
    """Returns the extents as numbers, with 1 for each that is known only at run time."""
    return [int(extent) if extent.isdecimal() else 1 for extent in extents]
