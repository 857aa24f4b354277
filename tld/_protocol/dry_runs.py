"""Defines the `DryRun` job, which looks for faults in a kernel that compiles."""

from typing import NamedTuple

from tld._protocol.model import Finding
from tld._protocol.wire import message


@message
class Listing(NamedTuple):
    """A lowered function, as the dry run reads it. It is the last result of a `Lower` job.

    `graph` is TVM's JSON, compressed, of three lists: the function's buffers and scalars, its
    device functions in the order of launch, and the host's tensor maps with the values they use.
    """

    graph: bytes = b""  # empty if nothing runs on a GPU
    outputs: list[int] = []  # the parameters that a call allocates and leaves uninitialized
    has_plain_host: bool = True  # the host launches each device function exactly once
    allocations: dict[str, int] = {}  # the site of each buffer, by name, since lowering loses it
    grouped_sites: list[int] = []  # the statements that `T.ws` gives to some warp groups
    annotated_layouts: list[str] = []  # the buffers that have a layout from `T.annotate_layout`


@message
class DryRun(NamedTuple):
    """Asks for a dry run. It is answered by a `DryRunReport`, unless the dry run fails."""

    listing: Listing
    sizes: dict[str, int]  # of a real call, by the name of a dynamic size or a scalar
    integers: dict[str, list[int]] = {}  # the same call's small integer tensors, flattened, by name
    tries_odd_size: bool = False  # whether to run again with one of those sizes made odd


class Traffic(NamedTuple):
    """The cost of one warp's request: sectors of global memory, or passes through the banks."""

    site: int
    buffer: str
    is_shared: bool
    is_store: bool
    cost: int  # 0 if it cannot be measured, since the addresses depend on data
    ideal: int
    is_atomic: bool = False

    def in_words(self) -> str:
        verb = (
            "atomic update of" if self.is_atomic else "store to" if self.is_store else "load from"
        )
        access = f"{verb} {self.buffer}"
        if not self.cost:
            return f"{access}, not measured since its addresses depend on data"
        if not self.is_shared:
            sectors = "1 sector" if self.cost == 1 else f"{self.cost} sectors"
            return f"{access}, {sectors} a request (ideal {self.ideal})"
        ways = round(self.cost / self.ideal, 1)
        return f"{access}, {f'{ways:g}-way' if ways > 1 else 'no'} bank conflict"


class Gap(NamedTuple):
    """Something that a dry run did not cover."""

    what: str  # completes "not covered: ", and says why
    site: int = 0  # the statement at which the gap begins, if there is one
    # The dry run stopped looking for races and deadlocks, so a clean result says little. Other gaps
    # concern one buffer or one value, as where an address depends on data.
    gave_up: bool = False


@message
class DryRunReport(NamedTuple):
    """What a dry run found, and how much of the kernel it covered."""

    findings: list[Finding] = []
    traffic: list[Traffic] = []
    covered: str = ""  # what was run, in words
    gaps: list[Gap] = []
