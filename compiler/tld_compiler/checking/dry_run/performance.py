"""Reports bank conflicts and uncoalesced accesses that cost several times the ideal."""

from collections.abc import Iterable, Iterator

from tld._protocol.dry_runs import Traffic
from tld._protocol.model import Finding

_WASTE = 4  # times the ideal
_LEAST_SECTORS = 16
_LEAST_BYTES = 128 << 10  # a smaller tensor stays in the L1 cache


def worst_of(measured: Iterable[Traffic]) -> list[Traffic]:
    """Keeps the costliest request for each statement, buffer and direction.

    A request that could not be measured is kept too, since it may be worse.
    """
    in_order = sorted(measured, key=lambda one: (one.cost / max(one.ideal, 1), one.cost))
    worst = {(one.site, one.buffer, one.is_store, bool(one.cost)): one for one in in_order}
    return sorted(one for one in worst.values() if one.site)


def findings(traffic: list[Traffic], tensor_bytes: dict[str, int]) -> Iterator[Finding]:
    """Yields a note for each access that is wasteful enough to matter."""
    for one in traffic:
        access = f"this {'store to' if one.is_store else 'load from'} `{one.buffer}`"
        if one.is_atomic or not one.cost or one.cost < _WASTE * one.ideal:
            continue
        if one.is_shared:
            yield Finding(
                "bank-conflict",
                f"{access} has a {one.cost // one.ideal}-way bank conflict",
                "info",
                one.site,
                notes=["help: pad each row by one element, or give the buffer a swizzled layout"],
            )
        elif one.cost >= _LEAST_SECTORS and tensor_bytes.get(one.buffer, 0) >= _LEAST_BYTES:
            yield Finding(
                "uncoalesced",
                f"{access} is not coalesced: a warp's request touches {one.cost} sectors, "
                f"where {one.ideal} would hold its bytes",
                "info",
                one.site,
                notes=["help: let neighbouring threads take neighbouring elements, with no stride"],
            )
