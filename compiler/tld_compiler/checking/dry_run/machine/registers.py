"""A local buffer: a value for each of its elements, which holds that of every thread of a crew."""

from typing import Any

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.machine import witnesses
from tld_compiler.checking.dry_run.machine.crews import Crew, Pointer
from tld_compiler.checking.dry_run.machine.observations import UnwrittenRead
from tld_compiler.checking.dry_run.terms import Element, Term
from tld_compiler.checking.dry_run.values import OPAQUE, Doubt, Value


class Registers:
    is_shared = False

    def __init__(self, buffer: Term, size: int) -> None:
        self.name, self.bits = buffer.name, buffer.element.bits
        self.cells: list[Any] = [None] * (size * buffer.element.lanes)
        self._is_doubtful = False

    def doubt(self, name: str = "") -> None:
        """With other data, other elements might have been written, or other values."""
        self._is_doubtful = True

    def forget(self) -> None:
        self.cells = [OPAQUE] * len(self.cells)

    def read(self, crew: Crew, at: Pointer, element: Element, count: int) -> Value:
        if count == 1 and element.bits == self.bits and type(at.offset) is int:
            return self.cell(crew, at.offset // self.bits)
        return values.vector_of(self.read_rows(crew, at, element.bits, count))

    def read_rows(self, crew: Crew, at: Pointer, bits: int, count: int) -> list[Value]:
        if bits * count % self.bits:
            return [OPAQUE] * count
        rows: list[Any] = [None] * (bits * count // self.bits)
        for first, threads in self._starts(crew, at.offset):
            for lane, row in enumerate(rows):
                held = self.cell(crew, first + lane)
                rows[lane] = held if row is None else numpy.where(threads, held, row)
        if not values.is_known(at.offset):
            rows = [values.no_surer_than(row, row, at.offset) for row in rows]
        return values.regrouped(rows, count)

    def write(self, crew: Crew, at: Pointer, element: Element, count: int, value: Value) -> None:
        self.write_rows(crew, at, element.bits, values.rows_of(value, count))

    def write_rows(self, crew: Crew, at: Pointer, bits: int, rows: list[Value]) -> None:
        if not values.is_known(at.offset):
            self.doubt()
        if bits != self.bits:
            whole, part = divmod(bits * len(rows), self.bits)
            rows = [OPAQUE] * (whole + 1) if part else values.regrouped(rows, whole)
        for first, threads in self._starts(crew, at.offset):
            for index, row in enumerate(rows, first):
                if not self._holds(crew, index, is_store=True):
                    continue
                # Threads that are left out may share a first index, which then stays a true one.
                is_first_index = self.cells[index] is None and values.is_known(row)
                if threads is not None and not is_first_index:
                    row = numpy.where(threads, row, self._kept(crew, index))
                self.cells[index] = row

    def cell(self, crew: Crew, index: int, is_accumulator: bool = False) -> Value:
        if not self._holds(crew, index, is_store=False):
            return OPAQUE
        held = self.cells[index]
        if held is None:
            return self._garbage(crew, index, crew.site, is_accumulator)
        return values.as_data(held) if self._is_doubtful else held

    def _kept(self, crew: Crew, index: int) -> Value:
        """What the threads have that a store leaves out."""
        if self.cells[index] is not None:
            return self.cells[index]
        return OPAQUE if crew.doubt != Doubt.NONE else self._garbage(crew, index, 0, False)

    def _garbage(self, crew: Crew, index: int, site: int, is_accumulator: bool) -> Value:
        if self._is_doubtful:
            return OPAQUE
        readers = crew.active_threads() if site or crew.mask is None else crew.threads[~crew.mask]
        visit, element = crew.visit(self.name)._replace(site=site), f"its register {index}"
        origin = UnwrittenRead(visit, element, int(readers[0]), is_accumulator=is_accumulator)
        return witnesses.garbage_from(crew, origin)

    def _holds(self, crew: Crew, index: int, is_store: bool) -> bool:
        if 0 <= index < len(self.cells):
            return True
        if not self._is_doubtful:
            visit, thread = crew.visit(self.name, is_store), int(crew.active_threads()[0])
            witnesses.out_of_bounds(crew, visit, thread, index, len(self.cells))
        return False

    def _starts(self, crew: Crew, offset: Value) -> list[tuple[int, Value]]:
        """Each index that some thread uses, with those threads."""
        if type(offset) is int:
            return [(offset // self.bits, crew.mask)]
        indices = values.as_integers(offset) // self.bits
        if not values.is_known(offset):
            indices = indices % len(self.cells)
        used = sorted(set(crew.of_active(indices).tolist()))
        if len(used) == 1:
            return [(used[0], crew.mask)]
        active = True if crew.mask is None else crew.mask
        return [(index, (indices == index) & active) for index in used]
