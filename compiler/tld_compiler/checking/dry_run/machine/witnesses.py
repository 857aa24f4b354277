"""Words a fault of memory, with the threads, the element and the trips that show it."""

from typing import NamedTuple

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine.crews import Crew
from tld_compiler.checking.dry_run.machine.observations import (
    UnwrittenRead,
    Visit,
    block_name,
    when,
)
from tld_compiler.checking.dry_run.values import Doubt, Value

_CURES = {
    "cp.async": "wait for the copy, then call `T.sync_threads()`",
    "TMA load": "wait for the copy's mbarrier, and free the stage only after its last use",
    "TMA store": "wait for the store, then call `T.sync_threads()`",
    "WGMMA": "wait for the gemm before its operands are overwritten, and for them before it",
}


class Party(NamedTuple):
    visit: Visit
    thread: int

    def who(self, with_block: bool) -> str:
        who = f"thread {self.thread}"
        if self.visit.engine:
            who = f"the {self.visit.engine} of {who}"
        return f"{who} of {block_name(self.visit.block)}" if with_block else who

    @property
    def does(self) -> str:
        return "updates" if self.visit.is_atomic else "writes" if self.visit.is_store else "reads"


def race(crew: Crew, earlier: Party, later: Party, element: str) -> None:
    first, second = earlier.visit, later.visit
    across, both_store = first.block != second.block, first.is_store and second.is_store
    allowed = Doubt.NONE if across else Doubt.SHARED_DATA if both_store else Doubt.OWN_DATA
    key = ("data-race", *sorted((first.site, second.site)))
    is_sure = max(first.doubt, second.doubt) <= allowed and crew.block.clocks.are_reliable
    if not is_sure or not crew.block.found.wants(key):
        return
    parties = "blocks" if across else "threads"
    if across:
        cure = "give each block elements of its own, or use an atomic"
    elif engine := first.engine or second.engine:
        cure = _CURES[engine]
    elif both_store and first[:3] == second[:3]:
        cure = "let one thread store it, or use a reduction or `T.atomic_add`"
    else:
        cure = "put `T.sync_threads()` between the two, where every thread reaches it"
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
            f"help: {cure}",
        ],
    )
    crew.block.found.fault(key, finding)


def garbage_from(crew: Crew, origin: UnwrittenRead) -> Value:
    """Reading it is no fault yet: a kernel may mask it off, or never store what it makes of it."""
    found, place = crew.block.found, (origin.visit.site, origin.visit.name)
    if origin.visit.doubt == Doubt.OPAQUE or not crew.block.clocks.are_reliable:
        return values.OPAQUE
    if place not in found.origin_numbers:
        found.origin_numbers[place] = len(found.origins)
        found.origins.append(origin)
    return values.garbage(found.origin_numbers[place])


def garbage_stored(crew: Crew, stored: Value, tensor: str) -> None:
    found = crew.block.found
    number = int(values.origins(stored).max())
    if not 0 <= number < len(found.origins) or crew.doubt != Doubt.NONE:
        return
    visit, element, thread, is_output, is_accumulator = found.origins[number]
    name, site = visit.name, visit.site or crew.site
    message = f"`{name}` is read before anything writes it"
    cure = f"call `T.clear({name})` first, or write every element that is read"
    if is_output:
        message = f"the output `{name}` is {'added to' if visit.is_atomic else 'read'} while empty"
        cure = "`out_idx` and `T.empty` leave it uninitialized; pass in a tensor of zeros"
    elif is_accumulator:
        cure = f"`T.gemm` adds to `{name}`; call `T.clear({name})` first"
    declared = crew.block.site_of(name)
    remarks = [RelatedSite(f"`{name}` is declared here", declared)] if declared else []
    if crew.site != site:
        remarks.append(RelatedSite(f"the garbage reaches `{tensor}` here", crew.site))
    finding = Finding(
        "uninitialized",
        message,
        "warning",
        site,
        related=remarks,
        notes=[f"thread {thread} reads {element}{when(visit.trips)}", f"help: {cure}"],
    )
    found.fault(("uninitialized", name), finding)


def out_of_bounds(crew: Crew, visit: Visit, thread: int, index: int, size: int) -> None:
    verb = "written" if visit.is_store else "read"
    finding = Finding(
        "out-of-bounds",
        f"`{visit.name}` is {verb} out of bounds, at element {index} of its {size}",
        "warning",
        visit.site,
        notes=[f"by thread {thread} of {block_name(visit.block)}{when(visit.trips)}"],
    )
    if crew.is_sure():
        crew.block.found.fault(("out-of-bounds", visit.site), finding)


def overflow(crew: Crew, name: str, size: int) -> None:
    finding = Finding(
        "index-overflow",
        f"the index into `{name}` overflows int32; the tensor has {size:,} elements",
        "warning",
        crew.site,
        notes=[
            f"in {block_name(crew.block.index)}{when(crew.trips)}",
            "help: make the index or the tensor's extents `T.int64`",
        ],
    )
    if crew.is_sure():
        crew.block.found.fault(("index-overflow", crew.site), finding)
