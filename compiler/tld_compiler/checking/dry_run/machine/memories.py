"""Shared and global memory, as arrays of cells. No access is narrower than a cell."""

import math
import zlib
from typing import Any

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine import traffic, witnesses
from tld_compiler.checking.dry_run.machine.barriers import WARP
from tld_compiler.checking.dry_run.machine.crews import Crew, Pointer
from tld_compiler.checking.dry_run.machine.observations import UnwrittenRead, Visit
from tld_compiler.checking.dry_run.machine.shadow import Shadow, Touch
from tld_compiler.checking.dry_run.terms import Element
from tld_compiler.checking.dry_run.values import OPAQUE, Doubt, Value, has_any

_PAGE_BITS = 5
_MOST_PAGES = 1 << 24
_MOST_SLOTS = 1 << 21


class Memory:
    """What threads share. A slot is where the state of a cell is kept."""

    is_shared = False
    is_output = False
    is_followed = True  # whether the values and accesses of its cells are kept
    shadow: Shadow

    def __init__(self, name: str, cell_bits: int, size: int, slots: int) -> None:
        self.name, self.cell_bits, self.size = name, cell_bits, size
        self.values = numpy.full(slots, OPAQUE)
        self.owners = numpy.zeros(slots, numpy.int16)  # which buffer wrote it, from 1
        self.exact_bits = numpy.zeros(slots, numpy.int8)  # the width of a true integer in it
        self._buffers: dict[str, int] = {}
        self.doubted: set[str] = set()  # buffers that other data might have had written otherwise
        self.is_doubtful = False  # all of them

    def doubt(self, name: str = "") -> None:
        self.doubted.add(name)
        self.is_doubtful |= not name

    def forget(self) -> None:
        self.doubt()
        self.values[:], self.exact_bits[:] = OPAQUE, 0
        self.shadow.forget(slice(None))

    def slots_of(self, crew: Crew, cells: Value) -> Value:
        return cells

    def element_name(self, at: Pointer, cell: int) -> str:
        return f"element {(cell * self.cell_bits - at.start) // at.bits} of `{at.name}`"

    def read(self, crew: Crew, at: Pointer, element: Element, count: int, **how: Any) -> Value:
        """`count` elements in a row, from each active thread's offset or offsets."""
        visit = crew.visit(at.name, engine=how.get("engine", ""))
        cells = self.locate(crew, visit, at, element.bits, count, how.get("is_request", True))
        if cells is None:
            return OPAQUE
        threads, is_sure = crew.active_threads(), values.is_known(at.offset)
        agents = crew.block.clocks.agent(threads // WARP)
        held, exact = self.load(crew, visit, at, cells, threads, agents if is_sure else None)
        if (parts := element.bits // self.cell_bits) > 1:
            held = held.reshape(-1, parts, held.shape[-1]).sum(axis=1)
        is_exact = element.is_integer and is_sure and not has_any(exact != element.bits)
        if is_exact and not self.is_doubted(at.name):
            held = held.astype(numpy.int64)
        elif not is_sure:
            held = values.no_surer_than(held, held, crew.of_active(at.offset))
        held = held[:, :1] if values.is_uniform(at.offset) else crew.to_all(held)
        return values.rows_of(held, 1)[0] if len(held) == 1 else held

    def write(
        self, crew: Crew, at: Pointer, element: Element, count: int, value: Value, **how: Any
    ) -> None:
        engine, is_atomic = how.get("engine", ""), how.get("is_atomic", False)
        visit = crew.visit(at.name, True, engine=engine, is_atomic=is_atomic)
        cells = self.locate(crew, visit, at, element.bits, count, how.get("is_request", True))
        is_sure = cells is not None and values.is_known(at.offset)
        if not is_sure:
            self.doubt(at.name)
        if cells is None:
            return
        threads, parts = crew.active_threads(), element.bits // self.cell_bits
        new = numpy.broadcast_to(crew.of_active(value), (len(cells) // parts, len(threads)))
        new = numpy.repeat(new / parts, parts, axis=0)
        agents = crew.block.clocks.agent(
            threads // WARP, how.get("agent", 0) if self.is_shared else 0
        )
        is_exact = values.is_known(value) and is_sure and crew.doubt == Doubt.NONE
        exact = element.bits if is_exact and not is_atomic else 0
        agents = agents if is_sure else None
        self.store(crew, visit, at, cells, threads, agents, new, exact, how.get("adds", False))

    def locate(
        self, crew: Crew, visit: Visit, at: Pointer, bits: int, count: int, is_request: bool
    ) -> Value:
        """The cells, with a column for each active thread. None if they cannot be followed."""
        if bits % self.cell_bits:
            return None
        is_sure = values.is_known(at.offset)
        offsets = numpy.atleast_2d(crew.of_active(values.as_integers(at.offset)))
        end = at.end or self.size * self.cell_bits
        if offsets.min() < at.start or offsets.max() + bits * count > end:
            if is_sure:
                outside = (offsets < at.start) | (offsets + bits * count > end)
                row, column = numpy.argwhere(outside)[0]
                index = (int(offsets[row, column]) - at.start) // bits
                size, thread = (end - at.start) // bits, int(crew.active_threads()[column])
                index = index if index < 0 else max(index, size)
                witnesses.out_of_bounds(crew, visit, thread, index, size)
            return None
        if is_sure and is_request and not visit.is_atomic:
            traffic.note(crew, visit, self.is_shared, offsets[0], bits * count)
        steps = numpy.arange(bits * count // self.cell_bits)[:, None]
        return ((offsets // self.cell_bits)[:, None] + steps).reshape(-1, offsets.shape[1])

    def load(
        self, crew: Crew, visit: Visit, at: Pointer, cells: Value, threads: Value, agents: Value
    ) -> tuple[Value, Value]:
        """The cells' values and `exact_bits`. Without agents, the cells are only a guess."""
        slots = self.slots_of(crew, cells) if self.is_followed else None
        if slots is None:
            return self._unfollowed(cells), 0
        if agents is not None:
            self.shadow.note_read(self._touch(crew, visit, at, cells, slots, threads, agents))
        held, exact = self.values[slots], self.exact_bits[slots]
        if has_any(unwritten := self.owners[slots] != self._number(at.name)):
            first = int(numpy.flatnonzero(unwritten)[0])
            thread = numpy.broadcast_to(threads, numpy.broadcast(cells, threads).shape).flat[first]
            initial = self._initial(crew, visit, at, cells, first, int(thread))
            held, exact = numpy.where(unwritten, initial, held), 0
        return held, exact

    def store(
        self,
        crew: Crew,
        visit: Visit,
        at: Pointer,
        cells: Value,
        threads: Value,
        agents: Value,
        new: Value,
        exact_bits: int = 0,
        adds: bool = False,
    ) -> None:
        slots = self.slots_of(crew, cells)
        if slots is None:
            return
        if visit.is_atomic:
            new = new + self.load(crew, visit, at, cells, threads, None)[0]
        if not self.is_shared and agents is not None and has_any(new != new):
            witnesses.garbage_stored(crew, new, at.name)
        old = self.values[slots]
        self.values[slots], self.exact_bits[slots] = new, exact_bits
        self.owners[slots] = self._number(at.name)
        if agents is None:
            self.shadow.forget(slots)
        else:
            touch = self._touch(crew, visit, at, cells, slots, threads, agents)
            self.shadow.note_write(touch, old, new, self.values[slots], adds)

    def is_doubted(self, name: str) -> bool:
        return self.is_doubtful or name in self.doubted

    def _touch(self, crew: Crew, visit: Visit, at: Pointer, cells: Value, *where: Value) -> Touch:
        slots, threads, agents = where

        def element(position: int) -> str:
            return self.element_name(at, int(cells.flat[position]))

        return Touch(crew, visit, slots, threads, agents, element)

    def _number(self, name: str) -> int:
        return self._buffers.setdefault(name, len(self._buffers) + 1)

    def _unfollowed(self, cells: Value) -> Value:
        raise NotImplementedError

    def _initial(
        self, crew: Crew, visit: Visit, at: Pointer, cells: Value, first: int, thread: int
    ) -> Value:
        if self.is_doubted(at.name):
            return OPAQUE
        element = self.element_name(at, int(cells.flat[first]))
        return witnesses.garbage_from(crew, UnwrittenRead(visit, element, thread, self.is_output))


class SharedMemory(Memory):
    is_shared = True

    def __init__(self, crew: Crew, name: str, bits: int) -> None:
        cell_bits = crew.block.kernel.shared_cell_bits
        size = -(-bits // cell_bits)
        super().__init__(name, cell_bits, size, size)
        self.shadow = Shadow(size, crew.block.clocks.readers)

    def forget_span(self, at: Pointer, bits: int) -> None:
        if type(at.offset) is not int:
            self.forget()
            return
        cells = slice(at.offset // self.cell_bits, (at.offset + bits) // self.cell_bits)
        self.values[cells], self.exact_bits[cells] = OPAQUE, 0
        self.owners[cells] = self._number(at.name)
        self.shadow.forget(cells)


class GlobalMemory(Memory):
    """A tensor. It gets slots a page at a time, since the sampled blocks touch little of it."""

    def __init__(self, name: str, element: Element, shape: list[int], size: int, warps: int):
        super().__init__(name, element.bits, size * element.lanes, 0)
        self.shape = shape
        self._element = element
        self._page_bits = max(_PAGE_BITS, math.ceil(math.log2(max(self.size, 1) / _MOST_PAGES)))
        self._pages: Value = None  # the number of each page's slots, from 1
        self._used = 0
        self._is_full = False
        self.shadow = Shadow(0, 1 + warps)

    def slots_of(self, crew: Crew, cells: Value) -> Value:
        if self._pages is None:
            self._pages = numpy.zeros((self.size >> self._page_bits) + 1, numpy.int32)
        pages = cells >> self._page_bits
        numbers = self._pages[pages]
        if not numbers.all():
            fresh = numpy.unique(pages[numbers == 0])
            if not self._make_room((self._used + len(fresh)) << self._page_bits):
                crew.block.found.gap(f"accesses to `{self.name}` after the first two million")
                self.doubt()
                return None
            self._pages[fresh] = numpy.arange(len(fresh)) + self._used + 1
            self._used += len(fresh)
            numbers = self._pages[pages]
        return (numbers - 1 << self._page_bits) + (cells & (1 << self._page_bits) - 1)

    def _make_room(self, slots: int) -> bool:
        self._is_full |= slots > _MOST_SLOTS
        if slots > len(self.values) and not self._is_full:
            extra = 2 * slots - len(self.values)
            self.values = numpy.pad(self.values, (0, extra), constant_values=OPAQUE)
            self.owners = numpy.pad(self.owners, (0, extra))
            self.exact_bits = numpy.pad(self.exact_bits, (0, extra))
            self.shadow.grow(extra)
        return not self._is_full

    def has_written(self, cell: int) -> bool:
        number = 0 if self._pages is None else int(self._pages[cell >> self._page_bits])
        slot = (number - 1 << self._page_bits) + cell % (1 << self._page_bits)
        return bool(number and self.owners[slot])

    def element_name(self, at: Pointer, cell: int) -> str:
        if math.prod(self.shape) != self.size:
            return super().element_name(at, cell)
        return f"`{self.name}[{', '.join(map(str, numpy.unravel_index(cell, self.shape)))}]`"

    def _number(self, name: str) -> int:
        return 1

    def _initial(
        self, crew: Crew, visit: Visit, at: Pointer, cells: Value, first: int, thread: int
    ) -> Value:
        if self.is_output:
            return super()._initial(crew, visit, at, cells, first, thread)
        return self._made_up(cells)

    def _unfollowed(self, cells: Value) -> Value:
        return numpy.full(cells.shape, OPAQUE) if self._is_full else self._made_up(cells)

    def _made_up(self, cells: Value) -> Value:
        """Wide integers are positive and rise, as lengths and offsets do. The rest is noise."""
        if self._element.is_integer and self._element.bits >= 32:
            return (cells % 1024 + 1) * 100.0
        noise = ((cells + zlib.crc32(self.name.encode())) * 0x9E3779B1 >> 8) % 65521
        return noise % 100 + 1.0 if self._element.is_integer else noise / 65521 + 0.1
