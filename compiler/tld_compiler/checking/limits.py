"""Checks launches against the target's limits, which compilers leave to the driver."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tld._protocol import targets
from tld._protocol.model import Finding, Launch

MAX_THREADS = 1024
_MAX_BLOCK = (1024, 1024, 64)
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_CLUSTER = 16  # TileLang opts in to the sizes above 8, which are not portable
_MAX_STATIC_SHARED = 48 << 10


class _Excess(NamedTuple):
    code: str
    needed: str
    allowed: object
    fix: str = ""


def of_launch(launch: Launch, target: str, kernel: str) -> Iterator[Finding]:
    """Yields an error for each limit that a launch exceeds.

    An extent that is known only at run time passes.
    """
    if (arch := targets.architecture(target)) is None:
        return
    for check in (_shared_memory, _threads, _grid, _cluster):
        for excess in check(launch, arch):
            message = f"`{kernel}` needs {excess.needed}; {arch} allows {excess.allowed}"
            notes = [f"help: {excess.fix}"] if excess.fix else []
            yield Finding(excess.code, message, site=launch.site, notes=notes)


def _shared_memory(launch: Launch, arch: str) -> Iterator[_Excess]:
    allowed = targets.usual_card(arch).shared_per_block
    has_extended_static = not arch[-1].isdigit()  # as sm_90a has, and sm_90 has not
    if launch.shared_bytes > allowed:
        needed = f"{size(launch.shared_bytes)} of shared memory"
        yield _Excess("shared-memory-limit", needed, size(allowed))
    elif launch.static_shared_bytes > _MAX_STATIC_SHARED and not has_extended_static:
        needed = f"{size(launch.static_shared_bytes)} of static shared memory"
        fix = f'scope="shared.dyn" allows {size(allowed)}'
        yield _Excess("shared-memory-limit", needed, size(_MAX_STATIC_SHARED), fix)


def _threads(launch: Launch, arch: str) -> Iterator[_Excess]:
    block = _constants(launch.block)
    if (threads := math.prod(block)) > MAX_THREADS:
        yield _Excess("thread-limit", f"{threads} threads in a block", MAX_THREADS)
        return
    for axis, extent, most in zip("xyz", block, _MAX_BLOCK, strict=False):
        if extent > most:
            yield _Excess("thread-limit", f"{extent} threads along {axis}", most)


def _grid(launch: Launch, arch: str) -> Iterator[_Excess]:
    for axis, extent, most in zip("xyz", _constants(launch.grid), _MAX_GRID, strict=False):
        if extent > most:
            fix = f"put it on x, which allows {_MAX_GRID[0]}" if axis != "x" else ""
            yield _Excess("grid-limit", f"{extent} blocks along {axis}", most, fix)


def _cluster(launch: Launch, arch: str) -> Iterator[_Excess]:
    blocks = math.prod(launch.cluster)
    most = _MAX_CLUSTER if targets.usual_card(arch).major >= 9 else 1
    if blocks > most:
        yield _Excess("cluster-limit", f"{blocks} blocks in a cluster", most)
        return
    for axis, extent, each in zip("xyz", launch.grid, launch.cluster, strict=False):
        if extent.isdecimal() and int(extent) % each:
            needed = f"{extent} blocks along {axis}, in clusters of {each}"
            fix = f"round the grid up to a multiple of {each}"
            yield _Excess("cluster-limit", needed, "only whole clusters", fix)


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
