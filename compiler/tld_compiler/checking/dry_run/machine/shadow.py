"""Detects races, by keeping the last write and the last reads of each cell of a memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine import faults
from tld_compiler.checking.dry_run.machine.clocks import OTHER_BLOCKS, WARP
from tld_compiler.checking.dry_run.machine.faults import ThreadAccess
from tld_compiler.checking.dry_run.machine.observations import Access
from tld_compiler.checking.dry_run.machine.warp_sets import WarpSet
from tld_compiler.checking.dry_run.values import Value, has_any


class SlotAccess(NamedTuple):
    """An access by many threads, resolved to slots. The arrays broadcast against each other."""

    warp_set: WarpSet
    access: Access
    slots: Value
    threads: Value
    agents: Value
    element: Callable[[int], str]  # names the one at a position in the flattened slots


class ShadowMemory:
    """The stamps of each slot's last write, and of its last read by each agent."""

    def __init__(self, size: int, reading_agents: int) -> None:
        self._written = numpy.zeros(size, numpy.int32)  # stamps
        self._writer = numpy.zeros(size, numpy.int16)  # agents
        self._read: Value = None  # stamps, with a row for each agent
        self._last_read = numpy.zeros(reading_agents, numpy.int32)
        # For each slot that atomics have updated: the latest of them, and the store before them.
        self._updated: Value = None
        self._stored: Value = None

    def grow(self, extra: int) -> None:
        self._written = numpy.pad(self._written, (0, extra))
        self._writer = numpy.pad(self._writer, (0, extra))
        if self._updated is not None:
            self._updated = numpy.pad(self._updated, (0, extra))
            self._stored = numpy.pad(self._stored, (0, extra))
        if self._read is not None:
            self._read = numpy.pad(self._read, ((0, 0), (0, extra)))

    def end_block(self, is_ordered: bool) -> None:
        """Hands this block's accesses to the agent that later blocks never synchronize with.

        If blocks may wait for each other, the accesses are forgotten instead.
        """
        self._writer[:] = OTHER_BLOCKS
        if is_ordered:
            self._written[:], self._read, self._last_read[:] = 0, None, 0
        elif self._read is not None:
            for stamps in (self._read, self._last_read):
                stamps[OTHER_BLOCKS] = stamps.max(axis=0)
                stamps[OTHER_BLOCKS + 1 :] = 0

    def forget(self, slots: Value) -> None:
        self._written[slots] = 0

    def note_read(self, request: SlotAccess) -> None:
        """Records a read, and reports a write that is not ordered before it."""
        clocks = request.warp_set.block.clocks
        written = self._written[request.slots]
        unordered = clocks.seen[request.threads // WARP, self._writer[request.slots]] < written
        if has_any(unordered):
            self._report(request, unordered, written)
        if self._read is None:
            self._read = numpy.zeros((len(self._last_read), len(self._written)), numpy.int32)
        self._read[request.agents, request.slots] = clocks.stamps(request.access, request.threads)
        self._last_read[request.agents] = clocks.now

    def note_write(
        self, request: SlotAccess, old: Value, new: Value, kept: Value, adds: bool
    ) -> None:
        """Records a write, and reports reads and writes that are not ordered before it.

        `old` and `kept` are what the cells hold before and after, and `new` is what each thread
        stores. Storing the value that is already there is harmless.
        """
        clocks, slots, warps = request.warp_set.block.clocks, request.slots, request.threads // WARP
        written, writer = self._written[slots], self._writer[slots]
        changes = (old != new) | request.access.is_atomic
        unordered = clocks.seen[warps, writer] < written
        if is_contested := has_any(unordered):
            changes = ~values.agree(old, new) | request.access.is_atomic
            self._report(request, unordered & changes, written, values.differ(old, new))
        seen = clocks.seen[warps, : len(self._last_read)]
        least_seen = seen.reshape(-1, len(self._last_read)).min(axis=0)
        for agent in numpy.flatnonzero(self._last_read > least_seen):
            read = self._read[agent][slots]
            if has_any(late := read > seen[..., agent]):
                self._report(request, late & changes & ~values.agree(old, new), read)
        stamps = clocks.stamps(request.access, request.threads)
        self._written[slots], self._writer[slots] = stamps, request.agents
        last = self._written[slots]
        if request.access.is_atomic:
            self._note_update(request, written, writer == OTHER_BLOCKS)
        if has_any(overwritten := last != stamps) and not request.access.is_atomic:
            self._report(request, overwritten & (values.differ(new, kept) | adds), last)
            self._written[slots[overwritten]] = 0  # each may read what it wrote itself
        if not changes.all():
            same = ~changes
            self._written[slots[same]], self._writer[slots[same]] = written[same], writer[same]
        if is_contested and not request.access.is_atomic:
            self._written[slots[unordered]] = 0

    def _note_update(self, request: SlotAccess, previous: Value, is_foreign: Value) -> None:
        """Reports an atomic update that races with another block's store, such as a clear.

        That block's own updates hide its store from `note_write`, which sees only the last write.
        """
        slots = request.slots
        if self._updated is None:
            self._updated, self._stored = numpy.zeros((2, len(self._written)), numpy.int32)
        follows_update = (previous == self._updated[slots]) & (previous > 0)
        stored = numpy.where(follows_update, self._stored[slots], previous)
        if has_any(racing := is_foreign & follows_update & (stored > 0)):
            self._report(request, racing, stored)
        self._updated[slots], self._stored[slots] = self._written[slots], stored

    def _report(
        self, request: SlotAccess, flags: Value, stamps: Value, differs: Value = True
    ) -> None:
        """Reports the first and the last of the flagged conflicts, if they are races.

        A statement races with itself, and a block with another, only where `differs` holds.
        """
        positions = numpy.flatnonzero(flags)
        for position in dict.fromkeys([*positions[:1], *positions[-1:]]):

            def pick(array: Value, position: int = position) -> int:
                return int(numpy.broadcast_to(array, flags.shape).flat[position])

            stamp, clocks = pick(stamps), request.warp_set.block.clocks
            other = clocks.access_at(stamp)
            # TileLang waits only for a TMA store's reads, and then lets the next store follow it.
            are_stores = other.engine == request.access.engine == "TMA store"
            is_same_block = other.block == request.access.block
            if (
                are_stores
                and is_same_block
                and clocks.have_seen(pick(request.threads) // WARP, stamp)
            ):
                continue
            is_repeat = other.site == request.access.site or not is_same_block
            if other.is_atomic and request.access.is_atomic:
                continue
            has_atomic = other.is_atomic or request.access.is_atomic
            if is_repeat and not has_atomic and not pick(differs):
                continue
            faults.race(
                request.warp_set,
                ThreadAccess(other, stamp),
                ThreadAccess(request.access, pick(request.threads)),
                request.element(
                    pick(numpy.arange(request.slots.size).reshape(request.slots.shape))
                ),
            )
