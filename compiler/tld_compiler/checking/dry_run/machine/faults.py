"""Turns memory faults into findings, with the threads, element and loop trips that show them."""

from typing import NamedTuple

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine.observations import (
    Access,
    UnwrittenRead,
    block_name,
    when,
)
from tld_compiler.checking.dry_run.machine.warp_sets import WarpSet
from tld_compiler.checking.dry_run.values import Dependence, Value

_FIXES = {
    "cp.async": "wait for the copy, then call `T.sync_threads()`",
    "TMA load": "wait for the copy's mbarrier, and free the stage only after its last use",
    "TMA store": "wait for the store, then call `T.sync_threads()`",
    "WGMMA": "wait for the gemm before its operands are overwritten, and for them before it",
}


class ThreadAccess(NamedTuple):
    """One thread's part in an access."""

    access: Access
    thread: int

    def who(self, with_block: bool) -> str:
        who = f"thread {self.thread}"
        if self.access.engine:
            who = f"the {self.access.engine} of {who}"
        return f"{who} of {block_name(self.access.block)}" if with_block else who

    @property
    def does(self) -> str:
        return "updates" if self.access.is_atomic else "writes" if self.access.is_store else "reads"


def race(warp_set: WarpSet, earlier: ThreadAccess, later: ThreadAccess, element: str) -> None:
    """Reports two accesses that nothing orders, unless real data might keep them apart."""
    first, second = earlier.access, later.access
    across, both_store = first.block != second.block, first.is_store and second.is_store
    allowed = (
        Dependence.NONE if across else Dependence.UNIFORM if both_store else Dependence.PER_THREAD
    )
    key = ("data-race", *sorted((first.site, second.site)))
    is_sure = (
        max(first.dependence, second.dependence) <= allowed and warp_set.block.clocks.are_reliable
    )
    if not is_sure or not warp_set.block.observations.wants(key):
        return
    parties = "blocks" if across else "threads"
    if across:
        fix = "give each block elements of its own, or use an atomic"
    elif engine := first.engine or second.engine:
        fix = _FIXES[engine]
    elif both_store and (first.site, first.name, first.trips) == (
        second.site,
        second.name,
        second.trips,
    ):
        fix = "let one thread store it, or use a reduction or `T.atomic_add`"
    else:
        fix = "put `T.sync_threads()` between the two, where every thread reaches it"
    other = "it" if first.name == second.name else f"the same bytes, as `{first.name}`"
    finding = Finding(
        "data-race",
        f"{parties} race on `{second.name}`: one {later.does} what another {earlier.does}"
        + (" too" if later.does == earlier.does else ", with no sync between them"),
        "warning",
        second.site,
        related=[RelatedSite("the other access", first.site)] if first.site != second.site else [],
        notes=[
            f"{later.who(across)} {later.does} {element}{when(second.trips)}",
            f"{earlier.who(across)} {earlier.does} {other}{when(first.trips)}",
            f"help: {fix}",
        ],
    )
    warp_set.block.observations.fault(key, finding)


def garbage_from(warp_set: WarpSet, read: UnwrittenRead) -> Value:
    """Returns the value that a read of unwritten memory gives.

    The read is no fault yet: a kernel may mask the value off, or never store what it computes from
    it.
    """
    observations, place = warp_set.block.observations, (read.access.site, read.access.name)
    if read.access.dependence == Dependence.UNKNOWN or not warp_set.block.clocks.are_reliable:
        return values.UNKNOWN
    if place not in observations.unwritten_read_numbers:
        observations.unwritten_read_numbers[place] = len(observations.unwritten_reads)
        observations.unwritten_reads.append(read)
    return values.garbage(observations.unwritten_read_numbers[place])


def garbage_stored(warp_set: WarpSet, stored: Value, tensor: str) -> None:
    """Reports the read of unwritten memory from which a value stored to a tensor comes, if any."""
    observations = warp_set.block.observations
    number = int(values.garbage_sources(stored).max())
    if (
        not 0 <= number < len(observations.unwritten_reads)
        or warp_set.dependence != Dependence.NONE
    ):
        return
    access, element, thread, is_output, is_accumulator = observations.unwritten_reads[number]
    name, site = access.name, access.site or warp_set.site
    message = f"`{name}` is read before anything writes it"
    fix = f"call `T.clear({name})` first, or write every element that is read"
    if is_output:
        message = f"the output `{name}` is {'added to' if access.is_atomic else 'read'} while empty"
        fix = "`out_idx` and `T.empty` leave it uninitialized; pass in a tensor of zeros"
    elif is_accumulator:
        fix = f"`T.gemm` adds to `{name}`; call `T.clear({name})` first"
    declared = warp_set.block.site_of(name)
    remarks = [RelatedSite(f"`{name}` is declared here", declared)] if declared else []
    if warp_set.site != site:
        remarks.append(RelatedSite(f"the garbage reaches `{tensor}` here", warp_set.site))
    finding = Finding(
        "uninitialized",
        message,
        "warning",
        site,
        related=remarks,
        notes=[f"thread {thread} reads {element}{when(access.trips)}", f"help: {fix}"],
    )
    observations.fault(("uninitialized", name), finding)


def out_of_bounds(warp_set: WarpSet, access: Access, thread: int, index: int, size: int) -> None:
    verb = "written" if access.is_store else "read"
    finding = Finding(
        "out-of-bounds",
        f"`{access.name}` is {verb} out of bounds, at element {index} of its {size}",
        "warning",
        access.site,
        notes=[f"by thread {thread} of {block_name(access.block)}{when(access.trips)}"],
    )
    if warp_set.is_sure():
        warp_set.block.observations.fault(("out-of-bounds", access.site), finding)


def overflow(warp_set: WarpSet, name: str, size: int) -> None:
    finding = Finding(
        "index-overflow",
        f"the index into `{name}` overflows int32; the tensor has {size:,} elements",
        "warning",
        warp_set.site,
        notes=[
            f"in {block_name(warp_set.block.index)}{when(warp_set.trips)}",
            "help: make the index or the tensor's extents `T.int64`",
        ],
    )
    if warp_set.is_sure():
        warp_set.block.observations.fault(("index-overflow", warp_set.site), finding)
