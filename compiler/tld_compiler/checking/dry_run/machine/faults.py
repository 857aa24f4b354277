"""Turns memory faults into findings, with the threads, element and loop trips that show them."""

from collections.abc import Iterator
from typing import NamedTuple

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine.clocks import THREAD_MASK, WARP
from tld_compiler.checking.dry_run.machine.observations import (
    Access,
    UnwrittenRead,
    block_name,
    when,
)
from tld_compiler.checking.dry_run.machine.warp_sets import WarpSet
from tld_compiler.checking.dry_run.program import Function
from tld_compiler.checking.dry_run.values import Dependence, Value

_FIXES = {
    "cp.async": "wait for the copy, then call `T.sync_threads()`",
    "TMA load": "wait for the copy's mbarrier, and free the stage only after its last use",
    "TMA store": "wait for the store, then call `T.sync_threads()`",
    "WGMMA": "call `T.wait_wgmma` first, and then sync if other threads go on to write",
}


class ThreadAccess(NamedTuple):
    """One thread's part in an access."""

    access: Access
    stamp: int  # for the access under way, only the thread's number

    @property
    def thread(self) -> int:
        return self.stamp & THREAD_MASK

    @property
    def warp(self) -> int:
        return self.thread // WARP

    def who(self, with_block: bool) -> str:
        who = f"thread {self.thread}"
        if self.access.engine:
            who = f"the {self.access.engine} of {who}"
        return f"{who} of {block_name(self.access.block)}" if with_block else who

    @property
    def does(self) -> str:
        return "updates" if self.access.is_atomic else "writes" if self.access.is_store else "reads"

    @property
    def done(self) -> str:
        return {"updates": "updated", "writes": "written", "reads": "read"}[self.does]


def race(warp_set: WarpSet, earlier: ThreadAccess, later: ThreadAccess, element: str) -> None:
    """Reports two accesses that nothing orders, unless real data might keep them apart."""
    first, second, block = earlier.access, later.access, warp_set.block
    key = ("data-race", *sorted((first.site, second.site)))
    if not (block.clocks.are_reliable and _is_certain(first, second)):
        return
    if not block.observations.wants(key):
        return
    across = first.block != second.block
    if first.engine and not across and block.clocks.have_seen(later.warp, earlier.stamp):
        message = f"`{second.name}` is {later.done} while a {first.engine} still {earlier.does} it"
    else:
        parties = "blocks" if across else "threads"
        message = f"{parties} race on `{second.name}`: one {later.does} what another {earlier.does}"
        message += " too" if later.does == earlier.does else ", with no sync between them"
    other = "it" if first.name == second.name else f"the same bytes, as `{first.name}`"
    finding = Finding(
        "data-race",
        message,
        "warning",
        second.site,
        related=[RelatedSite("the other access", first.site)] if first.site != second.site else [],
        notes=[
            f"{later.who(across)} {later.does} {element}{when(second.trips)}",
            f"{earlier.who(across)} {earlier.does} {other}{when(first.trips)}",
            *_causes(block.kernel.function, earlier, later),
            f"help: {_fix_for_race(first, second)}",
        ],
    )
    block.observations.fault(key, finding)


def _is_certain(first: Access, second: Access) -> bool:
    """Returns whether real data would lead to both accesses, as far as that can be told."""
    if first.block != second.block:
        allowed = Dependence.NONE
    elif first.is_store and second.is_store:
        allowed = Dependence.UNIFORM
    else:
        allowed = Dependence.PER_THREAD
    return max(first.dependence, second.dependence) <= allowed


def _causes(function: Function, earlier: ThreadAccess, later: ThreadAccess) -> Iterator[str]:
    """Yields a note on each construct that makes the source mean something other than it seems."""
    first, second = earlier.access, later.access
    is_grouped = not function.grouped_sites.isdisjoint((first.site, second.site))
    if is_grouped and first.block == second.block and earlier.warp // 4 != later.warp // 4:
        yield "inside `T.ws`, the syncs that TileLang adds cover only that warp group"


def _layout_note(function: Function, name: str) -> list[str]:
    if name not in function.annotated_layouts:
        return []
    return [
        f"`T.annotate_layout` has moved the elements of `{name}`, "
        "and what is copied through a pointer lands in a row, whatever the layout"
    ]


def _fix_for_race(first: Access, second: Access) -> str:
    if first.block != second.block and first.is_store and first.is_atomic != second.is_atomic:
        return "blocks run in any order, so clear the tensor before the launch"
    if first.block != second.block:
        return "give each block elements of its own, or use an atomic"
    if first.engine == "TMA store" and first.is_store:
        return "call `T.tma_store_wait(0, read=False)`, which waits for the writes too, then sync"
    if engine := first.engine or (second.is_store and second.engine):
        return _FIXES[engine]
    is_one_store = first.is_store and second.is_store and first.site == second.site
    if is_one_store and (first.name, first.trips) == (second.name, second.trips):
        return "let one thread store it, or use a reduction or `T.atomic_add`"
    return "put `T.sync_threads()` between the two, where every thread reaches it"


def invalid_operand(warp_set: WarpSet, message: str, fix: str) -> None:
    """Reports that the current statement has an operand that PTX does not allow."""
    site = warp_set.site
    if warp_set.dependence != Dependence.UNKNOWN:
        finding = Finding("invalid-operand", message, "warning", site, notes=[f"help: {fix}"])
        warp_set.block.observations.fault(("invalid-operand", site), finding)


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
    reads = observations.unwritten_reads
    read = reads[number] if 0 <= number < len(reads) else None
    if read is None or warp_set.dependence != Dependence.NONE:
        return
    access, element, thread, is_output, is_accumulator = read
    name, site = access.name, access.site or warp_set.site
    message = f"`{name}` is read before anything writes it"
    fix = f"call `T.clear({name})` first, or write every element that is read"
    if is_output:
        message = f"the output `{name}` is {'added to' if access.is_atomic else 'read'} while empty"
        fix = "`out_idx` and `T.empty` leave it uninitialized; pass in a tensor of zeros"
    elif is_accumulator:
        fix = f"`T.gemm` adds to `{name}`; call `T.clear({name})` first"
    declared = warp_set.block.site_of(name)
    related = [RelatedSite(f"`{name}` is declared here", declared)] if declared else []
    if warp_set.site != site:
        related.append(RelatedSite(f"the garbage reaches `{tensor}` here", warp_set.site))
    finding = Finding(
        "uninitialized",
        message,
        "warning",
        site,
        related=related,
        notes=[
            f"thread {thread} reads {element}{when(access.trips)}",
            *_layout_note(warp_set.block.kernel.function, name),
            f"help: {fix}",
        ],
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
