"""Holds the state of a running block and of its warp sets.

A warp set is a number of whole warps that the dry run executes together, one statement at a time,
with a mask for the threads that are active. A block starts as one set, which is split only when its
warps wait for each other from different places.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy

from tld_compiler.checking.dry_run.machine.barriers import (
    BarrierPhase,
    HardwareBarriers,
    MBarrier,
    RegisterPool,
    RegisterRequest,
)
from tld_compiler.checking.dry_run.machine.clocks import WARP, Clocks
from tld_compiler.checking.dry_run.machine.observations import (
    Access,
    Checkpoint,
    Observations,
    Trips,
)
from tld_compiler.checking.dry_run.program import DeviceFunction
from tld_compiler.checking.dry_run.tir import Node
from tld_compiler.checking.dry_run.values import (
    Dependence,
    Value,
    dependence_of,
    is_exact,
    is_uniform,
)

CONTINUED, BROKEN, RETURNED = 1, 2, 3  # how far a thread has jumped out


class Pointer(NamedTuple):
    """An address for each thread, with the bounds of the buffer that it points into."""

    memory: Any  # None if it is not known where it points
    offset: Value  # in bits
    name: str  # of the buffer, of which several may share a memory
    bits: int  # of an element
    start: int = 0  # the buffer's offset
    end: int | None = None  # the buffer's end, if that is not the memory's

    def moved(self, bits: Value) -> "Pointer":
        return Pointer(self.memory, self.offset + bits, self.name, self.bits, self.start, self.end)


NOWHERE = Pointer(None, 0, "", 8)


class Wait(NamedTuple):
    """What a blocked warp set is waiting for."""

    is_over: Callable[[], bool]
    barrier: BarrierPhase | MBarrier | RegisterRequest


Waits = Iterator[Wait]


@dataclass(eq=False)
class Flag:
    """The releases and acquires that a block has made through one tensor."""

    released: Value = 0  # the joined clocks of the releases
    acquires: dict[int, int] = field(default_factory=dict)  # the stamp of each warp's latest
    before_acquires: Checkpoint | None = None


@dataclass(eq=False)
class Block:
    """The state that the warp sets of one block share."""

    kernel: DeviceFunction
    index: tuple[int, ...]
    threads: int
    clocks: Clocks
    observations: Observations
    has_real_sizes: bool
    most_steps: int
    may_skip: bool
    shared: dict[Node, Any] = field(default_factory=dict)
    mbarriers: dict[tuple[Any, int], MBarrier] = field(default_factory=dict)
    flags: dict[Any, Flag] = field(default_factory=dict)  # by memory
    waits_on_data: bool = False  # made-up data decided which threads wait, or how often

    def __post_init__(self) -> None:
        self.barriers = HardwareBarriers(self.clocks)
        self.registers = RegisterPool(self.barriers.live, self.kernel.blocks_per_sm)

    def site_of(self, buffer: str) -> int:
        """Returns the site at which a buffer is declared, or 0."""
        return self.kernel.function.allocations.get(buffer, 0)


class WarpSet:
    """Warps that are executed together, with their variables and their mask of active threads."""

    def __init__(self, block: Block, warps: list[int], variables: dict[Node, Value]) -> None:
        self.block = block
        everyone = numpy.arange(block.threads)
        self.threads = everyone[numpy.isin(everyone // WARP, warps)]
        self.warps = warps
        self.variables = variables
        self.invariants: dict[Node, Value] = {}
        self.mask: Value = None  # which threads run the present statement; None for all
        self.active: Value = slice(None)  # the same, as an index
        self.is_idle = False  # no thread is active
        self.exits: Value = None  # for each thread: 0, or how it has left a loop or the kernel
        self.dependence = Dependence.NONE
        self.site = 0
        self.trips: Trips = ()

    def set_mask(self, mask: Value) -> None:
        """Makes these threads active, except any that have left the loop or the kernel."""
        if self.exits is not None:
            mask = self.exits == 0 if mask is None else mask & (self.exits == 0)
        count = len(self.threads) if mask is None else numpy.count_nonzero(mask)
        self.is_idle = count == 0
        if count == len(self.threads):
            self.mask, self.active = None, slice(None)
        else:
            self.mask, self.active = mask, numpy.flatnonzero(mask)

    def narrow(self, outer: Value, truth: Value) -> None:
        """Makes those threads of the mask `outer` active for which `truth` holds."""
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
        """Returns whether some lanes of an active warp are elsewhere in the kernel."""
        if self.mask is None:
            return False
        elsewhere = ~self.mask if self.exits is None else ~self.mask & (self.exits != RETURNED)
        return not set((self.threads[elsewhere] // WARP).tolist()).isdisjoint(self.active_warps())

    def of_active(self, value: Value) -> Value:
        """Returns a value with one column for each active thread."""
        if is_uniform(value):
            return numpy.full(len(self.active_threads()), value)
        if value.shape[-1] != len(self.threads):
            value = numpy.broadcast_to(value, (*value.shape[:-1], len(self.threads)))
        return value[..., self.active]

    def dependence_of(self, value: Value) -> Dependence:
        """Returns how a branch of the active threads on this value depends on data."""
        if self.mask is None or is_uniform(value) or is_exact(value):
            return dependence_of(value)
        return dependence_of(self.of_active(value))

    def to_all(self, columns: Value) -> Value:
        """Spreads the active threads' columns over all threads. This undoes `of_active`."""
        if self.mask is None:
            return columns
        whole = numpy.zeros((*columns.shape[:-1], len(self.threads)), columns.dtype)
        whole[..., self.active] = columns
        return whole

    def access(self, name: str, is_store: bool = False, **details: Any) -> Access:
        """Describes an access to a buffer by the current statement."""
        block = self.block.index
        return Access(self.site, name, self.trips, block, self.dependence, is_store, **details)

    def gap(self, what: str) -> None:
        """Records that something about the current statement is not covered."""
        self.block.observations.gap(what, self.site)

    def give_up_ordering(self, why: str) -> None:
        """Stops reporting races and deadlocks in this block, and records why as a gap."""
        self.block.clocks.are_reliable = False
        self.block.observations.gap(f"races and deadlocks after {why}", self.site, gave_up=True)

    def is_sure(self) -> bool:
        """Returns whether the real call gets here in this state, whatever its data."""
        return self.dependence == Dependence.NONE and self.block.has_real_sizes
