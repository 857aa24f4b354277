"""What `tld bench` and `tld profile` ask of the daemon. Kernels run in the client."""

from collections import Counter
from typing import NamedTuple

from tld._protocol.jobs import DeviceInput
from tld._protocol.model import Diagnostic, KernelReport, Position, Site
from tld._protocol.requests import Fetched, Selection
from tld._protocol.wire import message, stored_as


@message
class BuildCandidates(NamedTuple):
    """Builds each specialization. Answered by `BenchCandidate`s, then `CandidatesBuilt`."""

    selection: Selection
    with_sass: bool = False


@message
class Disassemble(NamedTuple):
    """A job, answered by `Sass`."""

    device: DeviceInput
    library: bytes


@message
@stored_as(row_sources="origins")
class Sass(NamedTuple):
    text: str
    row_sources: list[int]  # of each row: from a worker a line of the CUDA, from the daemon a site


@message
class BenchCandidate(NamedTuple):
    report: KernelReport
    line: int  # of the kernel's `def`
    fetched: Fetched
    sites: list[Site] = []
    sass: Sass | None = None


@message
class CandidatesBuilt(NamedTuple):
    diagnostics: list[Diagnostic]


class Cost(NamedTuple):
    """What the GPU has counted for the instructions of a site, or of a line."""

    samples: int = 0
    stalls: dict[str, int] = {}  # samples, by reason
    sectors: int = 0
    ideal_sectors: int = 0
    wavefronts: int = 0  # of shared memory
    ideal_wavefronts: int = 0

    def plus(self, other: "Cost") -> "Cost":
        stalls = dict(Counter(self.stalls) + Counter(other.stalls))
        counts = (ours + theirs for ours, theirs in zip(self[2:], other[2:], strict=True))
        return Cost(self.samples + other.samples, stalls, *counts)

    @property
    def main_stall(self) -> str:
        return max(self.stalls, key=self.stalls.__getitem__, default="")

    def bottlenecks(self) -> list[str]:
        found = [self.main_stall] if self.stalls else []
        if self.sectors > 1.05 * self.ideal_sectors > 0:
            found.append(f"{self.sectors / self.ideal_sectors:.2g}× the ideal sectors")
        if self.wavefronts > 1.05 * self.ideal_wavefronts > 0:
            found.append(f"{self.wavefronts / self.ideal_wavefronts:.2g}-way bank conflict")
        return found


class SiteCost(NamedTuple):
    site: int  # 0 for code that belongs to none
    cost: Cost


class Profile(NamedTuple):
    """Of one library, over all its launches."""

    device: str
    microseconds: float
    occupancy: float  # this and the next three are percentages
    bandwidth: float  # of the peak of the GPU's memory
    caches: float  # of the peak of the busiest part of the memory system
    tensor: float
    compute: float
    costs: list[SiteCost]

    @property
    def samples(self) -> int:
        return sum(cost.samples for _, cost in self.costs)


def costs_by_line(profile: Profile, sites: list[Site]) -> dict[Position, Cost]:
    """What a macro takes goes to its call."""
    found: dict[Position, Cost] = {}
    for site, cost in profile.costs:
        if site and (place := sites[site - 1].outermost).line:
            found[place] = found.get(place, Cost()).plus(cost)
    return found


@message
class KeepProfile(NamedTuple):
    """For editors to show. Answered by `Done`."""

    key: str
    file: str
    profile: Profile
