"""A block, and the crews that run it: sets of whole warps that go through the text together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy

from tld_compiler.checking.dry_run.machine.barriers import (
    WARP,
    Gathering,
    HardwareBarriers,
    MBarrier,
)
from tld_compiler.checking.dry_run.machine.clocks import Clocks
from tld_compiler.checking.dry_run.machine.observations import Observations, Trips, Visit
from tld_compiler.checking.dry_run.program import DeviceFunction
from tld_compiler.checking.dry_run.terms import Term
from tld_compiler.checking.dry_run.values import Doubt, Value, doubt_of, is_known, is_uniform

CONTINUED, BROKEN, RETURNED = 1, 2, 3


class Pointer(NamedTuple):
    memory: Any  # None if it is not known where it points
    offset: Value  # in bits
    name: str  # of the buffer, of which several may share a memory
    bits: int  # of an element
    start: int = 0  # the buffer's offset
    end: int | None = None  # the buffer's end, if that is not the memory's

    def moved(self, bits: Value) -> "Pointer":
        return Pointer(self.memory, self.offset + bits, *self[2:])


NOWHERE = Pointer(None, 0, "", 8)


class Wait(NamedTuple):
    is_over: Callable[[], bool]
    barrier: Gathering | MBarrier


Waits = Iterator[Wait]


@dataclass(eq=False)
class Block:
    kernel: DeviceFunction
    index: tuple[int, ...]
    threads: int
    clocks: Clocks
    found: Observations
    has_real_sizes: bool
    most_steps: int
    may_skip: bool
    shared: dict[Term, Any] = field(default_factory=dict)
    mbarriers: dict[tuple[Any, int], MBarrier] = field(default_factory=dict)
    waits_on_data: bool = False  # which threads wait, or how often, was made up

    def __post_init__(self) -> None:
        self.barriers = HardwareBarriers(self.clocks)

    def site_of(self, buffer: str) -> int:
        return self.kernel.function.allocations.get(buffer, 0)

    def lose_order(self, why: str) -> None:
        self.clocks.are_reliable = False
        self.found.gap(f"races and deadlocks after {why}")


class Crew:
    def __init__(self, block: Block, warps: list[int], variables: dict[Term, Value]) -> None:
        self.block = block
        everyone = numpy.arange(block.threads)
        self.threads = everyone[numpy.isin(everyone // WARP, warps)]
        self.warps = warps
        self.variables = variables
        self.invariants: dict[Term, Value] = {}
        self.mask: Value = None  # which threads run the present statement; None for all
        self.active: Value = slice(None)  # the same, as an index
        self.is_idle = False
        self.gone: Value = None  # for each thread: 0, or how it has left a loop or the kernel
        self.doubt = Doubt.NONE
        self.site = 0
        self.trips: Trips = ()

    def set_mask(self, mask: Value) -> None:
        if self.gone is not None:
            mask = self.gone == 0 if mask is None else mask & (self.gone == 0)
        count = len(self.threads) if mask is None else numpy.count_nonzero(mask)
        self.is_idle = count == 0
        if count == len(self.threads):
            self.mask, self.active = None, slice(None)
        else:
            self.mask, self.active = mask, numpy.flatnonzero(mask)

    def narrow(self, outer: Value, truth: Value) -> None:
        if is_uniform(truth):
            self.set_mask(outer if truth else numpy.zeros(len(self.threads), bool))
        else:
            self.set_mask(truth if outer is None else outer & truth)

    def active_threads(self) -> Value:
        return self.threads[self.active]

    def active_warps(self) -> list[int]:
        if self.mask is None:
            return self.warps
        return sorted(set((self.active_threads() // WARP).tolist()))

    def has_partial_warp(self) -> bool:
        """Whether some lanes of an active warp are elsewhere in the kernel."""
        if self.mask is None:
            return False
        elsewhere = ~self.mask if self.gone is None else ~self.mask & (self.gone != RETURNED)
        return not set((self.threads[elsewhere] // WARP).tolist()).isdisjoint(self.active_warps())

    def of_active(self, value: Value) -> Value:
        """One column for each active thread."""
        if is_uniform(value):
            return numpy.full(len(self.active_threads()), value)
        if value.shape[-1] != len(self.threads):
            value = numpy.broadcast_to(value, (*value.shape[:-1], len(self.threads)))
        return value[..., self.active]

    def doubt_about(self, value: Value) -> Doubt:
        if self.mask is None or is_uniform(value) or is_known(value):
            return doubt_of(value)
        return doubt_of(self.of_active(value))

    def to_all(self, columns: Value) -> Value:
        """Undoes `of_active`."""
        if self.mask is None:
            return columns
        whole = numpy.zeros((*columns.shape[:-1], len(self.threads)), columns.dtype)
        whole[..., self.active] = columns
        return whole

    def visit(self, name: str, is_store: bool = False, **details: Any) -> Visit:
        return Visit(self.site, name, self.trips, self.block.index, self.doubt, is_store, **details)

    def is_sure(self) -> bool:
        """Whether every call gets here like this."""
        return self.doubt == Doubt.NONE and self.block.has_real_sizes
