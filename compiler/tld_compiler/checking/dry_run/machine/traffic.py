"""Measures one warp's request, in sectors of global memory or passes through the banks."""

from collections import Counter

from tld._protocol.dry_runs import Traffic
from tld_compiler.checking.dry_run.machine.clocks import WARP
from tld_compiler.checking.dry_run.machine.observations import Access
from tld_compiler.checking.dry_run.machine.warp_sets import WarpSet
from tld_compiler.checking.dry_run.values import Value

_SECTOR_BYTES, _BANK_BYTES, _BANKS = 32, 4, 32
_WIDEST_BYTES = 16


def note(warp_set: WarpSet, access: Access, is_shared: bool, offsets: Value, bits: int) -> None:
    """Measures a statement's first request of each width.

    Offsets are in bits, or None if they depend on data.
    """
    key = (access.site, access.name, access.is_store, bits, offsets is None)
    traffic = warp_set.block.observations.traffic
    if key not in traffic:
        cost, ideal = (0, 0) if offsets is None else _cost(warp_set, is_shared, offsets, bits)
        traffic[key] = Traffic(
            access.site, access.name, is_shared, access.is_store, cost, ideal, access.is_atomic
        )


def _cost(warp_set: WarpSet, is_shared: bool, offsets: Value, bits: int) -> tuple[int, int]:
    threads, width = warp_set.active_threads()[:WARP], min(max(bits // 8, 1), _WIDEST_BYTES)
    addresses = {
        thread % WARP: offset // 8
        for thread, offset in zip(threads.tolist(), offsets[:WARP].tolist(), strict=False)
        if thread // WARP == threads[0] // WARP
    }
    return (passes if is_shared else sectors)(addresses, width)


def sectors(addresses: dict[int, int], width: int) -> tuple[int, int]:
    """Returns how many sectors a request touches, and the fewest that would hold its bytes.

    `addresses` maps each lane to its byte address.
    """
    touched = {address + byte for address in addresses.values() for byte in range(width)}
    return len({byte // _SECTOR_BYTES for byte in touched}), -(-len(touched) // _SECTOR_BYTES)


def passes(addresses: dict[int, int], width: int) -> tuple[int, int]:
    """Returns how many passes through the banks a request takes, and the fewest possible.

    Wide accesses are served a half or a quarter of a warp at a time.
    """
    words = max(width // _BANK_BYTES, 1)
    groups: dict[int, set[int]] = {}
    for lane, address in addresses.items():
        first = address // _BANK_BYTES
        groups.setdefault(lane * words // WARP, set()).update(range(first, first + words))
    ways = [max(Counter(word % _BANKS for word in group).values()) for group in groups.values()]
    return sum(ways), len(ways)
