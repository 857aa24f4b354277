"""Who last wrote and read each cell of a memory, from which races follow."""

from collections.abc import Callable
from typing import NamedTuple

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine import witnesses
from tld_compiler.checking.dry_run.machine.barriers import WARP
from tld_compiler.checking.dry_run.machine.clocks import OTHER_BLOCKS, THREAD_MASK
from tld_compiler.checking.dry_run.machine.crews import Crew
from tld_compiler.checking.dry_run.machine.observations import Visit
from tld_compiler.checking.dry_run.machine.witnesses import Party
from tld_compiler.checking.dry_run.values import Value, has_any


class Touch(NamedTuple):
    """An access by many threads. The arrays broadcast against each other."""

    crew: Crew
    visit: Visit
    slots: Value
    threads: Value
    agents: Value
    element: Callable[[int], str]  # names the one at a position in the flattened slots


class Shadow:
    def __init__(self, size: int, reading_agents: int) -> None:
        self._written = numpy.zeros(size, numpy.int32)  # stamps
        self._writer = numpy.zeros(size, numpy.int16)  # agents
        self._read: Value = None  # stamps, with a row for each agent
        self._last_read = numpy.zeros(reading_agents, numpy.int32)

    def grow(self, extra: int) -> None:
        self._written = numpy.pad(self._written, (0, extra))
        self._writer = numpy.pad(self._writer, (0, extra))
        if self._read is not None:
            self._read = numpy.pad(self._read, ((0, 0), (0, extra)))

    def end_block(self, is_ordered: bool) -> None:
        """What this block did is ordered with no other, unless blocks may wait for each other."""
        self._writer[:] = OTHER_BLOCKS
        if is_ordered:
            self._written[:], self._read, self._last_read[:] = 0, None, 0
        elif self._read is not None:
            for stamps in (self._read, self._last_read):
                stamps[OTHER_BLOCKS] = stamps.max(axis=0)
                stamps[OTHER_BLOCKS + 1 :] = 0

    def forget(self, slots: Value) -> None:
        self._written[slots] = 0

    def note_read(self, touch: Touch) -> None:
        clocks = touch.crew.block.clocks
        written = self._written[touch.slots]
        unordered = clocks.seen[touch.threads // WARP, self._writer[touch.slots]] < written
        if has_any(unordered):
            self._report(touch, unordered, written)
        if self._read is None:
            self._read = numpy.zeros((len(self._last_read), len(self._written)), numpy.int32)
        self._read[touch.agents, touch.slots] = clocks.stamps(touch.visit, touch.threads)
        self._last_read[touch.agents] = clocks.now

    def note_write(self, touch: Touch, old: Value, new: Value, kept: Value, adds: bool) -> None:
        """`kept` is what the cells hold afterwards. Storing what is there already is harmless."""
        clocks, slots, warps = touch.crew.block.clocks, touch.slots, touch.threads // WARP
        written, writer = self._written[slots], self._writer[slots]
        changes = (old != new) | touch.visit.is_atomic
        unordered = clocks.seen[warps, writer] < written
        if is_contested := has_any(unordered):
            changes = ~values.agree(old, new) | touch.visit.is_atomic
            self._report(touch, unordered & changes, written, values.differ(old, new))
        seen = clocks.seen[warps, : len(self._last_read)]
        least_seen = seen.reshape(-1, len(self._last_read)).min(axis=0)
        for agent in numpy.flatnonzero(self._last_read > least_seen):
            read = self._read[agent][slots]
            if has_any(late := read > seen[..., agent]):
                self._report(touch, late & changes & ~values.agree(old, new), read)
        stamps = clocks.stamps(touch.visit, touch.threads)
        self._written[slots], self._writer[slots] = stamps, touch.agents
        last = self._written[slots]
        if has_any(overwritten := last != stamps) and not touch.visit.is_atomic:
            self._report(touch, overwritten & (values.differ(new, kept) | adds), last)
            self._written[slots[overwritten]] = 0  # each may read what it wrote itself
        if not changes.all():
            same = ~changes
            self._written[slots[same]], self._writer[slots[same]] = written[same], writer[same]
        if is_contested and not touch.visit.is_atomic:
            self._written[slots[unordered]] = 0

    def _report(self, touch: Touch, flags: Value, stamps: Value, differs: Value = True) -> None:
        """Tries the first and the last conflict. `differs` is for one statement against itself."""
        positions = numpy.flatnonzero(flags)
        for position in dict.fromkeys([*positions[:1], *positions[-1:]]):

            def pick(array: Value, position: int = position) -> int:
                return int(numpy.broadcast_to(array, flags.shape).flat[position])

            stamp = pick(stamps)
            other = touch.crew.block.clocks.visit_at(stamp)
            is_repeat = other.site == touch.visit.site or other.block != touch.visit.block
            if (other.is_atomic and touch.visit.is_atomic) or (is_repeat and not pick(differs)):
                continue
            witnesses.race(
                touch.crew,
                Party(other, stamp & THREAD_MASK),
                Party(touch.visit, pick(touch.threads)),
                touch.element(pick(numpy.arange(touch.slots.size).reshape(touch.slots.shape))),
            )
