"""What one warp's request costs: sectors of global memory, or passes through the banks."""

from collections import Counter

from tld._protocol.dry_runs import Traffic
from tld_compiler.checking.dry_run.machine.barriers import WARP
from tld_compiler.checking.dry_run.machine.crews import Crew
from tld_compiler.checking.dry_run.machine.observations import Visit
from tld_compiler.checking.dry_run.values import Value

_SECTOR_BYTES, _BANK_BYTES, _BANKS = 32, 4, 32
_WIDEST_BYTES = 16


def note(crew: Crew, visit: Visit, is_shared: bool, offsets: Value, bits: int) -> None:
    """Only a statement's first request of each width is measured. Offsets are in bits."""
    key, found = (visit.site, visit.name, visit.is_store, bits), crew.block.found
    if key in found.traffic:
        return
    threads, width = crew.active_threads()[:WARP], min(max(bits // 8, 1), _WIDEST_BYTES)
    addresses = {
        thread % WARP: offset // 8
        for thread, offset in zip(threads.tolist(), offsets[:WARP].tolist(), strict=False)
        if thread // WARP == threads[0] // WARP
    }
    cost, ideal = (passes if is_shared else sectors)(addresses, width)
    found.traffic[key] = Traffic(visit.site, visit.name, is_shared, visit.is_store, cost, ideal)


def sectors(addresses: dict[int, int], width: int) -> tuple[int, int]:
    """How many a request touches, and the fewest that hold its bytes. Addresses are by lane."""
    touched = {address + byte for address in addresses.values() for byte in range(width)}
    return len({byte // _SECTOR_BYTES for byte in touched}), -(-len(touched) // _SECTOR_BYTES)


def passes(addresses: dict[int, int], width: int) -> tuple[int, int]:
    """Wide accesses are served a half or a quarter of a warp at a time."""
    words = max(width // _BANK_BYTES, 1)
    groups: dict[int, set[int]] = {}
    for lane, address in addresses.items():
        first = address // _BANK_BYTES
        groups.setdefault(lane * words // WARP, set()).update(range(first, first + words))
    ways = [max(Counter(word % _BANKS for word in group).values()) for group in groups.values()]
    return sum(ways), len(ways)
