"""A block's hardware barriers and mbarriers."""

from dataclasses import dataclass, field

import numpy

from tld._rendering import counted
from tld_compiler.checking.dry_run.machine.clocks import Clocks
from tld_compiler.checking.dry_run.values import Value

WARP = 32


@dataclass(eq=False)
class Gathering:
    """One use of a hardware barrier."""

    number: int
    threads: int | None  # that it waits for; None for the whole block
    arrived: list[int] = field(default_factory=list)  # warps
    waiting: list[int] = field(default_factory=list)
    clock: Value = 0
    sites: dict[int, int] = field(default_factory=dict)  # by warp
    is_over: bool = False

    def shortfall(self) -> str:
        name = "the block's barrier" if self.number == 0 else f"barrier {self.number}"
        wanted = "every thread" if self.threads is None else f"{self.threads} threads"
        return f"{name} waits for {wanted}, and {len(self.arrived) * WARP} arrive"


class HardwareBarriers:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self.open: dict[int, Gathering] = {}
        self.live = set(range(clocks.warps))  # the warps that have not ended
        self.first_mismatch: dict[int, int] = {}  # where each warp was, when they first differed

    def arrive(
        self, number: int, threads: int | None, warps: list[int], waits: bool, site: int
    ) -> list[Gathering]:
        joined = []
        while warps:
            gathering = self.open.setdefault(number, Gathering(number, threads))
            room = max(self._wanted(gathering) - len(gathering.arrived), 1)
            coming, warps = warps[:room], warps[room:]
            gathering.arrived += coming
            gathering.sites |= dict.fromkeys(coming, site)
            gathering.waiting += coming if waits else []
            gathering.clock = numpy.maximum(gathering.clock, self._clocks.release(coming))
            joined.append(gathering)
            self._settle(gathering)
        return joined

    def leave(self, warps: list[int]) -> None:
        """The block's barrier waits for no thread that has ended."""
        self.live.difference_update(warps)
        for gathering in list(self.open.values()):
            self._settle(gathering)

    def _wanted(self, gathering: Gathering) -> int:
        return len(self.live) if gathering.threads is None else -(-gathering.threads // WARP)

    def _settle(self, gathering: Gathering) -> None:
        if len(gathering.arrived) >= self._wanted(gathering):
            gathering.is_over = True
            if gathering.threads is None and len(set(gathering.sites.values())) > 1:
                self.first_mismatch = self.first_mismatch or gathering.sites
            del self.open[gathering.number]
            self._clocks.acquire(gathering.waiting, gathering.clock)


@dataclass(eq=False)
class MBarrier:
    name: str
    site: int  # of its allocation
    expected: int
    agent: int  # of the copies that signal it
    clocks: Clocks
    set_up: int  # the stamp of its initialization
    arrivals: int = 0
    bytes_due: int = 0  # announced, less those that have come
    phases: int = 0  # that are complete
    gathered: Value = 0
    published: Value = 0  # the clock of the last complete phase

    def arrive(self, count: int, clock: Value) -> None:
        while count:
            room = self.expected - self.arrivals
            coming = min(count, room) if room > 0 else count
            self.arrivals, count = self.arrivals + coming, count - coming
            self.gathered = numpy.maximum(self.gathered, clock)
            self._settle()

    def add_bytes(self, count: int) -> None:
        self.bytes_due += count
        self._settle()

    def has_passed(self, parity: int) -> bool:
        return self.phases % 2 != parity % 2

    def shortfall(self) -> str:
        if self.arrivals >= self.expected and self.bytes_due:
            amount = "more" if self.bytes_due > 0 else "fewer"
            return f"`{self.name}` expects {abs(self.bytes_due)} {amount} bytes than are copied"
        count = counted(self.expected, "arrival")
        return f"phase {self.phases} of `{self.name}` needs {count}, and gets {self.arrivals}"

    def _settle(self) -> None:
        if self.arrivals >= self.expected and self.bytes_due == 0:
            self.published = numpy.array(self.gathered)
            self.published[self.agent] = self.clocks.now
            self.arrivals, self.phases = 0, self.phases + 1
