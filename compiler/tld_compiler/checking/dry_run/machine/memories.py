"""Models shared and global memory as arrays of cells. No access is narrower than a cell."""

import math
import zlib
from collections.abc import Callable

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine import faults, traffic
from tld_compiler.checking.dry_run.machine.clocks import ENGINE_NAMES, WARP, Engine
from tld_compiler.checking.dry_run.machine.observations import Access, UnwrittenRead
from tld_compiler.checking.dry_run.machine.shadow import ShadowMemory, SlotAccess
from tld_compiler.checking.dry_run.machine.warp_sets import Pointer, WarpSet
from tld_compiler.checking.dry_run.tir import DataType
from tld_compiler.checking.dry_run.values import UNKNOWN, Dependence, Value, has_any

_PAGE_BITS = 5
_MOST_PAGES = 1 << 24
_MOST_SLOTS = 1 << 21
_LARGEST_EXACT = 2.0**48  # cells are floats, which round an integer that is much larger


Contents = Callable[[Value], Value]  # gives the true integer that each cell starts with


class Memory:
    """Memory that threads share.

    The state of each cell is kept in a slot. Shared memory has a slot for every cell, and a tensor
    only for the cells that are touched.
    """

    is_shared = False
    is_output = False  # it starts uninitialized
    is_followed = True  # whether the values and accesses of its cells are kept
    contents: Contents | None = None
    shadow: ShadowMemory

    def __init__(self, name: str, cell_bits: int, size: int, slots: int) -> None:
        self.name, self.cell_bits, self.size = name, cell_bits, size
        self.values = numpy.full(slots, UNKNOWN)
        self.owners = numpy.zeros(slots, numpy.int16)  # the number of the buffer that wrote it
        self.exact_bits = numpy.zeros(slots, numpy.int8)  # the width of an exact integer, else 0
        self._buffers: dict[str, int] = {}
        self._uncertain_buffers: set[str] = set()
        self._is_all_uncertain = False

    def mark_uncertain(self, name: str = "") -> None:
        """Records that other data might have written a buffer differently.

        Without a name, this applies to every buffer.
        """
        self._uncertain_buffers.add(name)
        self._is_all_uncertain |= not name

    def forget(self) -> None:
        """Makes all contents unknown, and drops the record of who wrote them."""
        self.mark_uncertain()
        self.values[:], self.exact_bits[:] = UNKNOWN, 0
        self.shadow.forget(slice(None))

    def slots_of(self, warp_set: WarpSet, cells: Value) -> Value:
        return cells

    def element_name(self, at: Pointer, cell: int) -> str:
        return f"element {(cell * self.cell_bits - at.start) // at.bits} of `{at.name}`"

    def read(
        self,
        warp_set: WarpSet,
        at: Pointer,
        data_type: DataType,
        count: int,
        is_request: bool = True,
        is_atomic: bool = False,
    ) -> Value:
        """Reads `count` consecutive elements from each active thread's offset or offsets.

        The read of an atomic update leaves it to the write to look for races.
        """
        access = warp_set.access(at.name)
        cells = self.locate(warp_set, access, at, data_type.bits, count, is_request)
        if cells is None:
            return UNKNOWN
        threads, is_sure = warp_set.active_threads(), values.is_exact(at.offset)
        agents = warp_set.block.clocks.agent(threads // WARP)
        agents = agents if is_sure and not is_atomic else None
        held, exact = self.load(warp_set, access, at, cells, threads, agents)
        if (parts := data_type.bits // self.cell_bits) > 1:
            held = held.reshape(-1, parts, held.shape[-1]).sum(axis=1)
        is_exact = data_type.is_integer and is_sure and not has_any(exact != data_type.bits)
        if is_exact and not self.is_uncertain(at.name):
            held = held.astype(numpy.int64)
        elif not is_sure:
            held = values.with_uncertainty_of(held, held, warp_set.of_active(at.offset))
        held = held[:, :1] if values.is_uniform(at.offset) else warp_set.to_all(held)
        return values.rows_of(held, 1)[0] if len(held) == 1 else held

    def write(
        self,
        warp_set: WarpSet,
        at: Pointer,
        data_type: DataType,
        count: int,
        value: Value,
        *,
        engine: Engine | None = None,
        is_atomic: bool = False,
        is_request: bool = True,
        adds: bool = False,
    ) -> None:
        """Writes `count` consecutive elements at each active thread's offset or offsets.

        An atomic write adds its value to what is there.
        """
        access = warp_set.access(
            at.name, True, engine=ENGINE_NAMES.get(engine, ""), is_atomic=is_atomic
        )
        cells = self.locate(warp_set, access, at, data_type.bits, count, is_request)
        is_sure = cells is not None and values.is_exact(at.offset)
        if not is_sure:
            self.mark_uncertain(at.name)
        if cells is None:
            return
        threads, parts = warp_set.active_threads(), data_type.bits // self.cell_bits
        new = numpy.broadcast_to(warp_set.of_active(value), (len(cells) // parts, len(threads)))
        new = numpy.repeat(new / parts, parts, axis=0)
        agents = warp_set.block.clocks.agent(
            threads // WARP, engine if engine and self.is_shared else 0
        )
        is_exact = values.is_exact(value) and is_sure and warp_set.dependence == Dependence.NONE
        is_exact = is_exact and (data_type.bits < 64 or not has_any(abs(new) > _LARGEST_EXACT))
        exact = data_type.bits if is_exact else 0
        agents = agents if is_sure else None
        self.store(warp_set, access, at, cells, threads, agents, new, exact, adds)

    def locate(
        self,
        warp_set: WarpSet,
        access: Access,
        at: Pointer,
        bits: int,
        count: int,
        is_request: bool,
    ) -> Value:
        """Returns the cells of an access, with a column for each active thread, and checks bounds.

        Returns None if the cells cannot be worked out or are out of bounds.
        """
        if bits % self.cell_bits:
            return None
        is_sure = values.is_exact(at.offset)
        if not is_sure and is_request:
            traffic.note(warp_set, access, self.is_shared, None, bits * count)
        if not is_sure and self.is_followed:
            warp_set.gap(f"races on `{at.name}` where its addresses depend on data")
        offsets = numpy.atleast_2d(warp_set.of_active(values.as_integers(at.offset)))
        end = at.end or self.size * self.cell_bits
        if offsets.min() < at.start or offsets.max() + bits * count > end:
            if is_sure:
                outside = (offsets < at.start) | (offsets + bits * count > end)
                row, column = numpy.argwhere(outside)[0]
                index = (int(offsets[row, column]) - at.start) // bits
                size, thread = (end - at.start) // bits, int(warp_set.active_threads()[column])
                index = index if index < 0 else max(index, size)
                faults.out_of_bounds(warp_set, access, thread, index, size)
            return None
        if is_sure and is_request:
            traffic.note(warp_set, access, self.is_shared, offsets[0], bits * count)
        steps = numpy.arange(bits * count // self.cell_bits)[:, None]
        return ((offsets // self.cell_bits)[:, None] + steps).reshape(-1, offsets.shape[1])

    def load(
        self,
        warp_set: WarpSet,
        access: Access,
        at: Pointer,
        cells: Value,
        threads: Value,
        agents: Value,
    ) -> tuple[Value, Value]:
        """Returns the cells' values and `exact_bits`.

        `agents` is None if the address depends on data; no race is then looked for.
        """
        slots = self.slots_of(warp_set, cells) if self.is_followed else None
        if slots is None:
            return self._unfollowed(cells), self._initial_exact_bits()
        if agents is not None:
            self.shadow.note_read(
                self._slot_access(warp_set, access, at, cells, slots, threads, agents)
            )
        held, exact = self.values[slots], self.exact_bits[slots]
        if has_any(unwritten := self.owners[slots] != self._number(at.name)):
            first = int(numpy.flatnonzero(unwritten)[0])
            thread = numpy.broadcast_to(threads, numpy.broadcast(cells, threads).shape).flat[first]
            initial = self._initial(warp_set, access, at, cells, first, int(thread))
            held = numpy.where(unwritten, initial, held)
            exact = numpy.where(unwritten, self._initial_exact_bits(), exact)
        return held, exact

    def store(
        self,
        warp_set: WarpSet,
        access: Access,
        at: Pointer,
        cells: Value,
        threads: Value,
        agents: Value,
        new: Value,
        exact_bits: int = 0,
        adds: bool = False,
    ) -> None:
        """Stores values in cells. `agents` is None if the address depends on data."""
        slots = self.slots_of(warp_set, cells)
        if slots is None:
            return
        if access.is_atomic:
            new = new + self.load(warp_set, access, at, cells, threads, None)[0]
        if not self.is_shared and agents is not None and has_any(new != new):
            faults.garbage_stored(warp_set, new, at.name)
        old = self.values[slots]
        self.values[slots], self.exact_bits[slots] = new, exact_bits
        self.owners[slots] = self._number(at.name)
        if agents is None:
            self.shadow.forget(slots)
        else:
            request = self._slot_access(warp_set, access, at, cells, slots, threads, agents)
            self.shadow.note_write(request, old, new, self.values[slots], adds)

    def is_uncertain(self, name: str) -> bool:
        return self._is_all_uncertain or name in self._uncertain_buffers

    def _slot_access(
        self,
        warp_set: WarpSet,
        access: Access,
        at: Pointer,
        cells: Value,
        slots: Value,
        threads: Value,
        agents: Value,
    ) -> SlotAccess:
        def element(position: int) -> str:
            return self.element_name(at, int(cells.flat[position]))

        return SlotAccess(warp_set, access, slots, threads, agents, element)

    def _initial_exact_bits(self) -> int:
        return self.cell_bits if self.contents else 0

    def _number(self, name: str) -> int:
        """Returns the number by which `owners` refers to a buffer."""
        return self._buffers.setdefault(name, len(self._buffers) + 1)

    def _unfollowed(self, cells: Value) -> Value:
        """Returns the values of cells that have no slots."""
        raise NotImplementedError

    def _initial(
        self, warp_set: WarpSet, access: Access, at: Pointer, cells: Value, first: int, thread: int
    ) -> Value:
        """Returns what cells hold before they are written.

        `first` is the position of one unwritten cell, and `thread` is its reader.
        """
        if self.is_uncertain(at.name):
            return UNKNOWN
        element = self.element_name(at, int(cells.flat[first]))
        return faults.garbage_from(warp_set, UnwrittenRead(access, element, thread, self.is_output))


class SharedMemory(Memory):
    """One allocation of shared memory, which may hold several buffers."""

    is_shared = True

    def __init__(self, warp_set: WarpSet, name: str, bits: int) -> None:
        cell_bits = warp_set.block.kernel.shared_cell_bits
        size = -(-bits // cell_bits)
        super().__init__(name, cell_bits, size, size)
        self.shadow = ShadowMemory(size, warp_set.block.clocks.readers)

    def forget_span(self, at: Pointer, bits: int) -> None:
        """Marks a span as written with unknown values."""
        if type(at.offset) is not int:
            self.forget()
            return
        cells = slice(at.offset // self.cell_bits, (at.offset + bits) // self.cell_bits)
        self.values[cells], self.exact_bits[cells] = UNKNOWN, 0
        self.owners[cells] = self._number(at.name)
        self.shadow.forget(cells)


class GlobalMemory(Memory):
    """A tensor. It gets slots a page at a time, since the sampled blocks touch little of it."""

    def __init__(self, name: str, data_type: DataType, shape: list[int], size: int, warps: int):
        super().__init__(name, data_type.bits, size * data_type.lanes, 0)
        self.shape = shape
        self._data_type = data_type
        self._page_bits = max(_PAGE_BITS, math.ceil(math.log2(max(self.size, 1) / _MOST_PAGES)))
        self._pages: Value = None  # the number of each page's slots, from 1
        self.highest_read = -1  # of a tensor that is not followed
        self._used = 0
        self._is_full = False
        self.shadow = ShadowMemory(0, 1 + warps)

    def slots_of(self, warp_set: WarpSet, cells: Value) -> Value:
        if self._pages is None:
            self._pages = numpy.zeros((self.size >> self._page_bits) + 1, numpy.int32)
        pages = cells >> self._page_bits
        numbers = self._pages[pages]
        if not numbers.all():
            fresh = numpy.unique(pages[numbers == 0])
            if not self._make_room((self._used + len(fresh)) << self._page_bits):
                warp_set.gap(f"accesses to `{self.name}` after the first two million")
                self.mark_uncertain()
                return None
            self._pages[fresh] = numpy.arange(len(fresh)) + self._used + 1
            self._used += len(fresh)
            numbers = self._pages[pages]
        return (numbers - 1 << self._page_bits) + (cells & (1 << self._page_bits) - 1)

    def _make_room(self, slots: int) -> bool:
        self._is_full |= slots > _MOST_SLOTS
        if slots > len(self.values) and not self._is_full:
            extra = 2 * slots - len(self.values)
            self.values = numpy.pad(self.values, (0, extra), constant_values=UNKNOWN)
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
        self, warp_set: WarpSet, access: Access, at: Pointer, cells: Value, first: int, thread: int
    ) -> Value:
        if self.is_output:
            return super()._initial(warp_set, access, at, cells, first, thread)
        return self._made_up(cells)

    def _unfollowed(self, cells: Value) -> Value:
        self.highest_read = max(self.highest_read, int(cells.max()))
        return numpy.full(cells.shape, UNKNOWN) if self._is_full else self._made_up(cells)

    def _made_up(self, cells: Value) -> Value:
        """Returns an input's values, which are made up unless the call has given them.

        Wide integers are positive and rising, as lengths and offsets are. Other types get noise.
        """
        if self.contents:
            return self.contents(cells)
        if self._data_type.is_integer and self._data_type.bits >= 32:
            return (cells % 1024 + 1) * 100.0
        noise = ((cells + zlib.crc32(self.name.encode())) * 0x9E3779B1 >> 8) % 65521
        return noise % 100 + 1.0 if self._data_type.is_integer else noise / 65521 + 0.1
