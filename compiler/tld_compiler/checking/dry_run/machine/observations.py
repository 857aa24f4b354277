"""What a run has come across: faults, traffic, and what it could not follow."""

from typing import Any, NamedTuple

from tld._protocol.dry_runs import Traffic
from tld._protocol.model import Finding
from tld_compiler.checking.dry_run.values import Doubt

Trips = tuple[Any, ...]  # the enclosing loops: (the outer ones, a variable's name, its value)
_MOST_FAULTS = 16


class Visit(NamedTuple):
    """One execution of a statement that touches memory."""

    site: int
    name: str  # the buffer's
    trips: Trips
    block: tuple[int, ...]
    doubt: Doubt
    is_store: bool = False
    is_atomic: bool = False
    engine: str = ""  # what does it in the background, as TMA does


class UnwrittenRead(NamedTuple):
    """A read of memory that nothing wrote."""

    visit: Visit
    element: str
    thread: int
    is_output: bool = False
    is_accumulator: bool = False


class Observations:
    def __init__(self) -> None:
        self.faults: dict[tuple[object, ...], Finding] = {}
        self.unconfirmed: set[tuple[object, ...]] = set()  # found after trips were left out
        self.has_skipped = False
        self.traffic: dict[object, Traffic] = {}
        self.gaps: dict[str, None] = {}
        self.origins: list[UnwrittenRead] = []
        self.origin_numbers: dict[tuple[int, str], int] = {}
        self.steps = 0

    def wants(self, key: tuple[object, ...]) -> bool:
        return key not in self.faults and len(self.faults) < _MOST_FAULTS

    def fault(self, key: tuple[object, ...], finding: Finding) -> None:
        if self.wants(key):
            self.faults[key] = finding
            if self.has_skipped:
                self.unconfirmed.add(key)

    def gap(self, what: str) -> None:
        self.gaps[what] = None


def when(trips: Trips) -> str:
    """As ` when k=1, i=0`. Of loops with one name, the outermost is the one that was written."""
    values: dict[str, object] = {}
    while trips:
        trips, name, value = trips
        values[name] = value
    listed = ", ".join(f"{name}={value}" for name, value in reversed(values.items()))
    return f" when {listed}" if listed else ""


def block_name(index: tuple[int, ...]) -> str:
    return f"block {index[0]}" if len(index) == 1 else f"block {index}"
