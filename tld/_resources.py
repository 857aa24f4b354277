"""Computes and describes a launch's occupancy, and the memory that a buffer takes."""

import math
from typing import NamedTuple

from tld._protocol import targets
from tld._protocol.jobs import BufferFacts
from tld._protocol.model import Launch

_WARP = 32
_PARTITIONS = 4  # of an SM, each with its own quarter of the registers
_REGISTERS_PER_PARTITION = 16384
_REGISTER_UNIT = 256  # a warp gets its registers in multiples of this
_SHARED_UNIT = 128
# By compute capability. Every other has 32.
_BLOCKS_PER_SM = {75: 16, 86: 16, 87: 16, 88: 16, 89: 24, 110: 24, 120: 24, 121: 24}


class Occupancy(NamedTuple):
    """How much of an SM a launch can fill."""

    blocks: int  # resident on one SM
    percent: int  # of the SM's warps
    limit: str  # the resource that runs out first


def threads(launch: Launch) -> int | None:
    """Returns the number of threads in a block, or None if it is dynamic."""
    return math.prod(map(int, launch.block)) if all(map(str.isdigit, launch.block)) else None


def occupancy(launch: Launch, target: str | None) -> Occupancy | None:
    """Returns the theoretical occupancy, or None until the registers have been counted."""
    count = threads(launch)
    if not count or not launch.registers or target in (None, targets.CPU):
        return None
    card = targets.usual_card(str(target))
    warps, warps_per_sm = math.ceil(count / _WARP), card.threads_per_sm // _WARP
    per_warp = _round_up(launch.registers * _WARP, _REGISTER_UNIT)
    limits = {
        "threads": warps_per_sm // warps,
        "blocks per SM": _BLOCKS_PER_SM.get(card.major * 10 + card.minor, 32),
        "registers": _REGISTERS_PER_PARTITION // per_warp * _PARTITIONS // warps,
    }
    if launch.shared_bytes:
        reserved = 1024 if card.major >= 8 else 0  # by the driver, for each block
        taken = _round_up(launch.shared_bytes + reserved, _SHARED_UNIT)
        limits["shared memory"] = card.shared_per_sm // taken
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(limits[limit], round(100 * limits[limit] * warps / warps_per_sm), limit)


def summary(launch: Launch, target: str | None) -> str:
    """Returns a launch's threads, shared memory, registers and occupancy on one line."""
    parts = [
        f"{threads(launch) or ' × '.join(launch.block)} threads",
        f"{size(launch.shared_bytes)} shared",
    ]
    if launch.registers is not None:
        parts.append(f"{launch.registers} registers")
    if launch.spill_bytes:
        parts.append(f"{size(launch.spill_bytes)} spilled")
    if found := occupancy(launch, target):
        parts.append(f"{found.percent}% occupancy")
    return " · ".join(parts)


def footprint(buffer: BufferFacts) -> str:
    """Returns a buffer's size in words, with its pipeline stages."""
    if buffer.size_bytes is None:
        return ""
    if buffer.stages <= 1:
        return size(buffer.size_bytes)
    total = size(buffer.size_bytes * buffer.stages)
    return f"{size(buffer.size_bytes)} × {buffer.stages} stages = {total}"


def size(count: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{round(count / scale, 1):g} {unit}"
    return f"{count} B"


def _round_up(value: int, unit: int) -> int:
    return math.ceil(value / unit) * unit
