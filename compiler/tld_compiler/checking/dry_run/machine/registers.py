"""Models local buffers and fragments, which live in registers."""

from typing import Any, NamedTuple

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine import faults
from tld_compiler.checking.dry_run.machine.clocks import WARP, Engine
from tld_compiler.checking.dry_run.machine.observations import UnwrittenRead
from tld_compiler.checking.dry_run.machine.warp_sets import Pointer, WarpSet
from tld_compiler.checking.dry_run.tir import DataType, Node
from tld_compiler.checking.dry_run.values import UNKNOWN, Dependence, Value


class _WgmmaUse(NamedTuple):
    """Registers that a WGMMA reads or writes until its group has been waited for."""

    cells: range
    warps: tuple[int, ...]
    is_store: bool


class Registers:
    """A local buffer. Each cell holds one element's value in every thread of a warp set."""

    is_shared = False

    def __init__(self, buffer: Node, size: int) -> None:
        self.name, self.bits = buffer.name, buffer.data_type.bits
        self.cells: list[Any] = [None] * (size * buffer.data_type.lanes)
        self._is_uncertain = False
        self._in_flight: dict[_WgmmaUse, int] = {}  # with the stamp of the latest such WGMMA

    def mark_uncertain(self, name: str = "") -> None:
        """Records that other data might have written other elements, or other values."""
        self._is_uncertain = True

    def forget(self) -> None:
        self.cells = [UNKNOWN] * len(self.cells)

    def read(self, warp_set: WarpSet, at: Pointer, data_type: DataType, count: int) -> Value:
        if count == 1 and data_type.bits == self.bits and type(at.offset) is int:
            return self.cell(warp_set, at.offset // self.bits)
        return values.vector_of(self.read_rows(warp_set, at, data_type.bits, count))

    def read_rows(self, warp_set: WarpSet, at: Pointer, bits: int, count: int) -> list[Value]:
        """Reads `count` consecutive values of `bits` each, whatever the buffer's own type."""
        if bits * count % self.bits:
            return [UNKNOWN] * count
        rows: list[Any] = [None] * (bits * count // self.bits)
        for first, threads in self._starts(warp_set, at.offset):
            for lane, row in enumerate(rows):
                held = self.cell(warp_set, first + lane)
                rows[lane] = held if row is None else numpy.where(threads, held, row)
        if not values.is_exact(at.offset):
            rows = [values.with_uncertainty_of(row, row, at.offset) for row in rows]
        return values.regrouped(rows, count)

    def write(
        self, warp_set: WarpSet, at: Pointer, data_type: DataType, count: int, value: Value
    ) -> None:
        self.write_rows(warp_set, at, data_type.bits, values.rows_of(value, count))

    def write_rows(
        self,
        warp_set: WarpSet,
        at: Pointer,
        bits: int,
        rows: list[Value],
        is_accumulator: bool = False,
    ) -> None:
        """Writes consecutive values of `bits` each, in the active threads."""
        if not values.is_exact(at.offset):
            self.mark_uncertain()
        if bits != self.bits:
            whole, part = divmod(bits * len(rows), self.bits)
            rows = [UNKNOWN] * (whole + 1) if part else values.regrouped(rows, whole)
        for first, threads in self._starts(warp_set, at.offset):
            for index, row in enumerate(rows, first):
                if not self._check_bounds(warp_set, index, is_store=True):
                    continue
                if self._in_flight and not is_accumulator:
                    self._check_in_flight(warp_set, index, is_store=True)
                # A first exact value goes to inactive threads too, so that the cell stays exact.
                is_first_index = self.cells[index] is None and values.is_exact(row)
                if threads is not None and not is_first_index:
                    row = numpy.where(threads, row, self._kept(warp_set, index))
                self.cells[index] = row

    def cell(self, warp_set: WarpSet, index: int, is_accumulator: bool = False) -> Value:
        """Returns one element, or garbage if nothing has written it."""
        if not self._check_bounds(warp_set, index, is_store=False):
            return UNKNOWN
        if self._in_flight and not is_accumulator:
            self._check_in_flight(warp_set, index, is_store=False)
        held = self.cells[index]
        if held is None:
            return self._garbage(warp_set, index, warp_set.site, is_accumulator)
        return values.as_data(held) if self._is_uncertain else held

    def note_wgmma(self, warp_set: WarpSet, at: Pointer, bits: int, is_store: bool) -> None:
        """Records that a WGMMA has begun to use `bits` of this buffer.

        Until it is waited for, only further matrix instructions may accumulate into them.
        """
        if type(at.offset) is int:
            cells = range(at.offset // self.bits, (at.offset + bits) // self.bits)
            use = _WgmmaUse(cells, tuple(warp_set.active_warps()), is_store)
            access = warp_set.access(self.name, is_store, engine="WGMMA")
            self._in_flight[use] = warp_set.block.clocks.stamps(access, 0)

    def _check_in_flight(self, warp_set: WarpSet, index: int, is_store: bool) -> None:
        """Reports an access to a register that a WGMMA may still be using."""
        clocks, active = warp_set.block.clocks, warp_set.active_warps()
        for use, stamp in list(self._in_flight.items()):
            if index not in use.cells or not (is_store or use.is_store):
                continue
            pending = [
                warp
                for warp in use.warps
                if not clocks.have_seen(warp, stamp | warp * WARP, Engine.WGMMA)
            ]
            threads = [warp * WARP for warp in pending if warp in active]
            if threads:
                wgmma = faults.ThreadAccess(clocks.access_at(stamp), stamp | threads[0])
                this = faults.ThreadAccess(warp_set.access(self.name, is_store), threads[0])
                faults.race(warp_set, wgmma, this, f"its register {index}")
            if threads or not pending:
                del self._in_flight[use]

    def _kept(self, warp_set: WarpSet, index: int) -> Value:
        """Returns what an element holds in the threads that a store leaves out."""
        if self.cells[index] is not None:
            return self.cells[index]
        return (
            UNKNOWN
            if warp_set.dependence != Dependence.NONE
            else self._garbage(warp_set, index, site=0)
        )

    def _garbage(
        self, warp_set: WarpSet, index: int, site: int, is_accumulator: bool = False
    ) -> Value:
        if self._is_uncertain:
            return UNKNOWN
        readers = (
            warp_set.active_threads()
            if site or warp_set.mask is None
            else warp_set.threads[~warp_set.mask]
        )
        access, element = warp_set.access(self.name)._replace(site=site), f"its register {index}"
        read = UnwrittenRead(access, element, int(readers[0]), is_accumulator=is_accumulator)
        return faults.garbage_from(warp_set, read)

    def _check_bounds(self, warp_set: WarpSet, index: int, is_store: bool) -> bool:
        """Returns whether an index is in bounds, and reports it otherwise."""
        if 0 <= index < len(self.cells):
            return True
        if not self._is_uncertain:
            access, thread = warp_set.access(self.name, is_store), int(warp_set.active_threads()[0])
            faults.out_of_bounds(warp_set, access, thread, index, len(self.cells))
        return False

    def _starts(self, warp_set: WarpSet, offset: Value) -> list[tuple[int, Value]]:
        """Returns each index that some active thread uses, with the mask of those threads."""
        if type(offset) is int:
            return [(offset // self.bits, warp_set.mask)]
        indices = values.as_integers(offset) // self.bits
        if not values.is_exact(offset):
            indices = indices % len(self.cells)
        used = sorted(set(warp_set.of_active(indices).tolist()))
        if len(used) == 1:
            return [(used[0], warp_set.mask)]
        active = True if warp_set.mask is None else warp_set.mask
        return [(index, (indices == index) & active) for index in used]
