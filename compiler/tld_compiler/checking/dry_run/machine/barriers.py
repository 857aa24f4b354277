"""Models a block's hardware barriers and mbarriers, and the pool that `setmaxnreg` waits on."""

from dataclasses import dataclass, field

import numpy

from tld._rendering import counted
from tld_compiler.checking.dry_run.machine.clocks import WARP, Clocks
from tld_compiler.checking.dry_run.values import Value

CLUSTER_BARRIER = -1  # stands where the number of a block's barrier does
_REGISTER_FILE = 65536
_MOST_REGISTERS = 256


@dataclass(eq=False)
class BarrierPhase:
    """One use of a hardware barrier, from the first arrival until it releases its warps."""

    number: int
    threads: int | None  # how many it waits for; None for the whole block
    arrived: list[int] = field(default_factory=list)  # warps
    waiting: list[int] = field(default_factory=list)
    clock: Value = 0
    sites: dict[int, int] = field(default_factory=dict)  # by warp
    is_over: bool = False

    def shortfall(self) -> str:
        """Describes what the barrier is still waiting for."""
        names = {0: "the block's barrier", CLUSTER_BARRIER: "the cluster's barrier"}
        name = names.get(self.number, f"barrier {self.number}")
        wanted = "every thread" if self.threads is None else f"{self.threads} threads"
        return f"{name} waits for {wanted}, and {len(self.arrived) * WARP} arrive"


class HardwareBarriers:
    """The numbered barriers of one block, which `bar.sync` and `bar.arrive` use."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self.open: dict[int, BarrierPhase] = {}
        self.live = set(range(clocks.warps))  # the warps that have not ended
        self.first_mismatch: dict[int, int] = {}  # each warp's site, the first time they differed
        self._cluster_phases: dict[int, BarrierPhase] = {}  # where each warp last arrived

    def arrive(
        self, number: int, threads: int | None, warps: list[int], waits: bool, site: int
    ) -> list[BarrierPhase]:
        """Lets warps arrive at a barrier, and returns the phases that they joined.

        Warps beyond the barrier's count start its next phase.
        """
        joined = []
        while warps:
            phase = self.open.setdefault(number, BarrierPhase(number, threads))
            room = max(self._wanted(phase) - len(phase.arrived), 1)
            coming, warps = warps[:room], warps[room:]
            phase.arrived += coming
            phase.sites |= dict.fromkeys(coming, site)
            phase.waiting += coming if waits else []
            phase.clock = numpy.maximum(phase.clock, self._clocks.release(coming))
            joined.append(phase)
            self._settle(phase)
        return joined

    def arrive_at_cluster(self, warps: list[int], releases: bool) -> None:
        """Lets warps arrive at the cluster's barrier. Other blocks are taken to arrive in time."""
        phase = self._open_cluster_phase()
        phase.arrived += warps
        if releases:
            phase.clock = numpy.maximum(phase.clock, self._clocks.release(warps))
        self._cluster_phases |= dict.fromkeys(warps, phase)
        self._settle(phase)

    def cluster_phase_of(self, warp: int) -> BarrierPhase:
        """Returns the phase of the cluster's barrier that a warp's wait is for."""
        return self._cluster_phases.get(warp) or self._open_cluster_phase()

    def _open_cluster_phase(self) -> BarrierPhase:
        return self.open.setdefault(CLUSTER_BARRIER, BarrierPhase(CLUSTER_BARRIER, None))

    def leave(self, warps: list[int]) -> None:
        """Records that warps have ended, so that the block's barrier no longer waits for them."""
        self.live.difference_update(warps)
        for phase in list(self.open.values()):
            self._settle(phase)

    def _wanted(self, phase: BarrierPhase) -> int:
        return len(self.live) if phase.threads is None else -(-phase.threads // WARP)

    def _settle(self, phase: BarrierPhase) -> None:
        if phase.number == CLUSTER_BARRIER:  # a warp may arrive and then end
            is_complete = self.live.issubset(phase.arrived)
        else:
            is_complete = len(phase.arrived) >= self._wanted(phase)
        if is_complete:
            phase.is_over = True
            if phase.threads is None and len(set(phase.sites.values())) > 1:
                self.first_mismatch = self.first_mismatch or phase.sites
            del self.open[phase.number]
            self._clocks.acquire(phase.waiting, phase.clock)


@dataclass(eq=False)
class MBarrier:
    """An mbarrier, whose phase completes once all its arrivals and expected bytes have come."""

    name: str
    site: int  # of its allocation
    expected: int
    agent: int  # of the copies that signal it
    clocks: Clocks
    set_up: int  # the stamp of its initialization
    arrivals: int = 0
    bytes_due: int = 0  # bytes that are expected and have not come
    phases: int = 0  # how many are complete
    gathered: Value = 0  # the joined clocks of the arrivals so far
    published: Value = 0  # the clock of the last complete phase

    def arrive(self, count: int, clock: Value) -> None:
        """Counts arrivals, and adds what the arriving warp has seen to the phase's clock."""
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
        """Describes what the current phase is still waiting for."""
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


class RegisterPool:
    """The registers that a block gets at its launch, which `setmaxnreg` moves between warps."""

    def __init__(self, live: set[int], blocks_per_sm: int) -> None:
        # The most that the launch bounds allow. If ptxas takes fewer, the pool is only smaller.
        threads = len(live) * WARP
        each = min(_REGISTER_FILE // (threads * blocks_per_sm) // 8 * 8, _MOST_REGISTERS)
        self.total = each * threads
        self.counts = dict.fromkeys(live, each)  # per thread, by warp
        self.live = live  # the barriers' set, from which warps leave as they end


@dataclass(eq=False)
class RegisterRequest:
    """A `setmaxnreg` that asks for `count` registers for each thread of some warps."""

    pool: RegisterPool
    warps: list[int]
    count: int

    def fits(self) -> bool:
        return self._needed() <= self.pool.total

    def grant(self) -> None:
        self.pool.counts |= dict.fromkeys(self.warps, self.count)

    def shortfall(self) -> str:
        """Describes why the request cannot be granted."""
        return (
            f"with {self.count} registers for each of these threads, the block needs "
            f"{self._needed():,}, and it has {self.pool.total:,}"
        )

    def _needed(self) -> int:
        others = self.pool.live.difference(self.warps)
        return WARP * (self.count * len(self.warps) + sum(self.pool.counts[one] for one in others))
