"""Defines the messages of `tld bench` and `tld profile`, whose kernels run in the client."""

from collections import Counter
from typing import NamedTuple

from tld._protocol.jobs import DeviceInput
from tld._protocol.model import Diagnostic, KernelReport, Position, Site
from tld._protocol.requests import Fetched, Selection
from tld._protocol.stored_names import stored_as
from tld._protocol.wire import message


@message
class BuildCandidates(NamedTuple):
    """Asks for every specialization of one kernel to be built.

    Answered by a `BenchCandidate` for each, then `CandidatesBuilt`.
    """

    selection: Selection
    with_sass: bool = False


@message
class Disassemble(NamedTuple):
    """Asks a worker for a library's machine code. Answered by `Sass`."""

    device: DeviceInput
    library: bytes


@message
@stored_as(row_sources="origins")
class Sass(NamedTuple):
    """A library's machine code as text, with the source of each row."""

    text: str
    row_sources: list[int]  # CUDA lines when a worker sends it, sites when the daemon does


@message
class BenchCandidate(NamedTuple):
    """One built specialization, ready to be timed or profiled."""

    report: KernelReport
    line: int  # of the kernel's `def`
    fetched: Fetched
    sites: list[Site] = []
    sass: Sass | None = None


@message
class CandidatesBuilt(NamedTuple):
    """Ends the answer to `BuildCandidates`."""

    diagnostics: list[Diagnostic]


class Cost(NamedTuple):
    """The GPU's counters for the instructions of one site or one line."""

    samples: int = 0
    stalls: dict[str, int] = {}  # samples, by reason
    sectors: int = 0
    ideal_sectors: int = 0
    wavefronts: int = 0  # of shared memory
    ideal_wavefronts: int = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(
            samples=self.samples + other.samples,
            stalls=dict(Counter(self.stalls) + Counter(other.stalls)),
            sectors=self.sectors + other.sectors,
            ideal_sectors=self.ideal_sectors + other.ideal_sectors,
            wavefronts=self.wavefronts + other.wavefronts,
            ideal_wavefronts=self.ideal_wavefronts + other.ideal_wavefronts,
        )

    @property
    def main_stall(self) -> str:
        return max(self.stalls, key=self.stalls.__getitem__, default="")

    def bottlenecks(self) -> list[str]:
        """Returns the main stall and any excess memory traffic, in words."""
        found = [self.main_stall] if self.stalls else []
        if self.sectors > 1.05 * self.ideal_sectors > 0:
            found.append(f"{self.sectors / self.ideal_sectors:.2g}× the ideal sectors")
        if self.wavefronts > 1.05 * self.ideal_wavefronts > 0:
            found.append(f"{self.wavefronts / self.ideal_wavefronts:.2g}-way bank conflict")
        return found


class SiteCost(NamedTuple):
    """The counters of one site."""

    site: int  # 0 for code that belongs to no site
    cost: Cost


class Profile(NamedTuple):
    """The profile of one library, summed over all its launches."""

    device: str
    microseconds: float
    occupancy: float  # this and the next four are percentages
    bandwidth: float  # of the peak of the GPU's memory
    caches: float  # of the peak of the busiest part of the memory system
    tensor: float
    compute: float
    costs: list[SiteCost]

    @property
    def samples(self) -> int:
        return sum(cost.samples for _, cost in self.costs)


def costs_by_line(profile: Profile, sites: list[Site]) -> dict[Position, Cost]:
    """Returns the cost of each source line. A macro's cost goes to the line that calls it."""
    found: dict[Position, Cost] = {}
    for site, cost in profile.costs:
        if site and (place := sites[site - 1].outermost).line:
            found[place] = found.get(place, Cost()).plus(cost)
    return found


@message
class KeepProfile(NamedTuple):
    """Asks the daemon to store a profile for editors to show. Answered by `Done`."""

    key: str
    file: str
    profile: Profile
