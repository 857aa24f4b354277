"""Collects what a run finds: faults, memory traffic, and what it could not follow."""

from typing import Any, NamedTuple

from tld._protocol.dry_runs import Gap, Traffic
from tld._protocol.model import Finding
from tld_compiler.checking.dry_run.values import Dependence

Trips = tuple[Any, ...]  # the enclosing loops: (the outer ones, a variable's name, its value)
_MOST_FAULTS = 16


class Access(NamedTuple):
    """One execution of a statement that touches memory."""

    site: int
    name: str  # the buffer's
    trips: Trips
    block: tuple[int, ...]
    dependence: Dependence
    is_store: bool = False
    is_atomic: bool = False
    engine: str = ""  # the name of the asynchronous unit that performs it, if one does


class UnwrittenRead(NamedTuple):
    """A read of memory that nothing has written."""

    access: Access
    element: str
    thread: int
    is_output: bool = False
    is_accumulator: bool = False


class Checkpoint(NamedTuple):
    """How many faults and unwritten reads a run had found at some point."""

    faults: int
    unwritten_reads: int


class Observations:
    """The results of one run of a launch. Each fault has a key, so that it is reported once."""

    def __init__(self) -> None:
        self.faults: dict[tuple[object, ...], Finding] = {}
        self.unconfirmed: set[tuple[object, ...]] = set()  # found after trips were left out
        self.has_skipped = False
        self.traffic: dict[object, Traffic] = {}
        self.gaps: dict[str, Gap] = {}  # by their text
        self.unwritten_reads: list[UnwrittenRead | None] = []  # None once it is retracted
        self.unwritten_read_numbers: dict[tuple[int, str], int] = {}
        self.steps = 0

    def wants(self, key: tuple[object, ...]) -> bool:
        return key not in self.faults and len(self.faults) < _MOST_FAULTS

    def fault(self, key: tuple[object, ...], finding: Finding) -> None:
        if self.wants(key):
            self.faults[key] = finding
            if self.has_skipped:
                self.unconfirmed.add(key)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(len(self.faults), len(self.unwritten_reads))

    def retract_since(self, checkpoint: Checkpoint) -> None:
        """Takes back what was found since a checkpoint, after which the run took a false order."""
        self.faults = dict(list(self.faults.items())[: checkpoint.faults])
        self.unconfirmed &= self.faults.keys()
        for number in range(checkpoint.unwritten_reads, len(self.unwritten_reads)):
            self.unwritten_reads[number] = None

    def gap(self, what: str, site: int = 0, gave_up: bool = False) -> None:
        """Records something that the run did not cover."""
        self.gaps.setdefault(what, Gap(what, site, gave_up))


def when(trips: Trips) -> str:
    """Formats the values of the enclosing loops' variables, as in ` when k=1, i=0`.

    Where nested loops share a name, the outermost is the one that the user wrote.
    """
    values: dict[str, object] = {}
    while trips:
        trips, name, value = trips
        values[name] = value
    listed = ", ".join(f"{name}={value}" for name, value in reversed(values.items()))
    return f" when {listed}" if listed else ""


def block_name(index: tuple[int, ...]) -> str:
    return f"block {index[0]}" if len(index) == 1 else f"block {index}"
