"""Copies: cp.async, TMA, and loads and stores of a stated width."""

import math
from functools import cache
from typing import NamedTuple

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, number, pointer, under
from tld_compiler.checking.dry_run.machine.barriers import WARP
from tld_compiler.checking.dry_run.machine.clocks import Engine
from tld_compiler.checking.dry_run.machine.crews import Crew, Pointer
from tld_compiler.checking.dry_run.machine.memories import Memory, SharedMemory
from tld_compiler.checking.dry_run.models.registry import models
from tld_compiler.checking.dry_run.models.synchronization import mbarriers
from tld_compiler.checking.dry_run.terms import Element, Term
from tld_compiler.checking.dry_run.values import OPAQUE, Value

_WIDTHS = (32, 64, 128, 256)


class BoxMap(NamedTuple):
    """A tensor map. Its axes are listed innermost first."""

    tensor: Pointer
    bits: int  # of an element
    extents: list[int]
    pitches: list[int]  # in bytes
    box: list[int]
    swizzle: int  # how many bits of an address in shared memory are mixed
    is_tiled: bool

    def cells(self, corner: list[Value]) -> tuple[Value, Value]:
        """The tensor's cell for each element of a box, and whether it is inside the tensor."""
        offsets, inside = 0, True
        for axis, (start, length) in enumerate(zip(corner, self.box, strict=True)):
            along = numpy.arange(length).reshape(length, *[1] * axis) + start
            offsets = offsets + along * (self.pitches[axis] * 8 if axis else self.bits)
            inside = inside & (along >= 0) & (along < self.extents[axis])
        return offsets // self.tensor.memory.cell_bits, inside


def swizzled(addresses: Value, mode: int) -> Value:
    """The hardware mixes the number of a 128-byte row into that of a 16-byte chunk."""
    return addresses ^ (addresses >> 7 & (1 << mode) - 1) << 4


@cache
def _swizzled_order(count: int, cell_bits: int, mode: int) -> Value:
    bits = numpy.arange(count) * cell_bits
    return ((swizzled(bits >> 3, mode) << 3 | bits & 7) // cell_bits).clip(max=count - 1)


def _as_floats(bits: int) -> Element:
    return Element(bits, 1, is_integer=False, is_unsigned=False)


@models("ptx_cp_async")
def _copy_async(crew: Crew, call: Term, to: Term, source: Term, size: Term, *guard: Term) -> None:
    target, origin = pointer(crew, to), pointer(crew, source)
    bits = number(crew, size) * (target.bits if call.op.startswith("tl.") else 8)
    element, count, held = _as_floats(target.bits), bits // target.bits, OPAQUE
    condition = evaluate(crew, guard[0]) if guard else True
    if origin.memory is not None:
        held = under(crew, condition, lambda: origin.memory.read(crew, origin, element, count))
        held = numpy.where(condition != 0, 0.0 if held is None else held, 0.0)[()]
    if target.memory is not None:
        held = values.no_surer_than(held, condition)
        how = {"engine": "cp.async", "agent": Engine.CP_ASYNC}
        target.memory.write(crew, target, element, count, held, **how)


@models(*(f"{name}{bits}" for name in ("ldg", "lds") for bits in _WIDTHS))
def _wide_load(crew: Crew, call: Term, source: Term, *guard: Term) -> Value:
    at, condition = pointer(crew, source), evaluate(crew, guard[0]) if guard else True
    if at.memory is None:
        return OPAQUE
    held = under(
        crew, condition, lambda: at.memory.read(crew, at, _as_floats(32), call.element.lanes)
    )
    return numpy.where(condition != 0, 0.0 if held is None else held, 0.0)[()]


@models(*(f"{name}{bits}" for name in ("stg", "sts") for bits in _WIDTHS))
def _wide_store(crew: Crew, call: Term, to: Term, value: Term, *guard: Term) -> None:
    at, condition = pointer(crew, to), evaluate(crew, guard[0]) if guard else True

    def store() -> None:
        held = values.as_data(evaluate(crew, value))
        at.memory.write(crew, at, _as_floats(32), value.element.lanes, held)

    if at.memory is not None:
        under(crew, condition, store)
        if not values.is_known(condition):
            at.memory.doubt(at.name)


@models("tma_load", "tma_load_im2col")
def _tma_load(crew: Crew, call: Term, *arguments: Term) -> None:
    _for_each_thread(crew, _load_box if _has_map(crew, arguments) else _load_span, arguments)


@models("tma_store")
def _tma_store(crew: Crew, call: Term, *arguments: Term) -> None:
    _for_each_thread(crew, _store_box if _has_map(crew, arguments) else _store_span, arguments)


def _has_map(crew: Crew, arguments: tuple[Term, ...]) -> bool:
    return arguments[0].kind == "Var" and isinstance(crew.variables.get(arguments[0]), BoxMap)


def _for_each_thread(crew: Crew, copy: "Value", arguments: tuple[Term, ...]) -> None:
    mask = crew.mask
    for thread in crew.active_threads():
        crew.set_mask(crew.threads == thread)
        crew.block.found.steps += 20
        copy(crew, *arguments)
    crew.set_mask(mask)


def _load_box(crew: Crew, tensor_map: Term, barrier: Term, to: Term, *rest: Term) -> None:
    box: BoxMap = crew.variables[tensor_map]
    held, bits = numpy.full(math.prod(box.box), OPAQUE), math.prod(box.box) * box.bits
    corner, is_sure = _corner(crew, rest[: len(box.box)])
    if box.is_tiled and box.tensor.memory is not None:
        cells, inside = box.cells(corner)
        held = numpy.zeros(cells.shape)
        if inside.any():
            held[inside] = _read_cells(crew, box.tensor, cells[inside], is_sure, "")
    _fill(crew, pointer(crew, to), barrier, held.ravel(), bits, box.swizzle)


def _load_span(crew: Crew, to: Term, source: Term, barrier: Term, size: Term, *_: Term) -> None:
    at, bits = pointer(crew, source), number(crew, size) * 8
    cells, held = _span(crew, at, bits, is_store=False), numpy.full(1, OPAQUE)
    if cells is not None:
        held = _read_cells(crew, at, cells, values.is_known(at.offset), "")
    _fill(crew, pointer(crew, to), barrier, held, bits, 0)


def _store_box(crew: Crew, tensor_map: Term, source: Term, *rest: Term) -> None:
    box: BoxMap = crew.variables[tensor_map]
    count = math.prod(box.box)
    held = _drain(crew, pointer(crew, source), count * box.bits, count, box.swizzle)
    corner, is_sure = _corner(crew, rest[: len(box.box)])
    if box.tensor.memory is not None:
        cells, inside = box.cells(corner)
        if inside.any():
            stored = held.reshape(cells.shape)[inside]
            _write_cells(crew, box.tensor, cells[inside], stored, is_sure, number(crew, rest[-2]))


def _store_span(crew: Crew, to: Term, source: Term, size: Term, adds: Term, *_: Term) -> None:
    at, bits = pointer(crew, to), number(crew, size) * 8
    cells = _span(crew, at, bits, is_store=True)
    held = _drain(crew, pointer(crew, source), bits, 1 if cells is None else len(cells), 0)
    if cells is not None:
        _write_cells(crew, at, cells, held, values.is_known(at.offset), number(crew, adds))
    elif at.memory is not None:
        at.memory.doubt()


def _corner(crew: Crew, coordinates: tuple[Term, ...]) -> tuple[list[Value], bool]:
    is_sure = all(values.is_known(evaluate(crew, one)) for one in coordinates)
    return [number(crew, one) for one in coordinates], is_sure


def _span(crew: Crew, at: Pointer, bits: int, is_store: bool) -> Value:
    if not isinstance(at.memory, Memory) or bits <= 0:
        return None
    cells = at.memory.locate(crew, crew.visit(at.name, is_store), at, bits, 1, is_request=False)
    return None if cells is None else cells[:, 0]


def _read_cells(crew: Crew, at: Pointer, cells: Value, is_sure: bool, engine: str) -> Value:
    thread = crew.active_threads()
    agent = crew.block.clocks.agent(thread // WARP, Engine.TMA_STORE if engine else 0)
    visit = crew.visit(at.name, engine=engine)
    return at.memory.load(crew, visit, at, cells, thread, agent if is_sure else None)[0]


def _write_cells(
    crew: Crew, at: Pointer, cells: Value, new: Value, is_sure: bool, adds: int
) -> None:
    thread = crew.active_threads()
    agent = crew.block.clocks.agent(thread // WARP) if is_sure else None
    if not is_sure:
        at.memory.doubt()
    at.memory.store(
        crew, crew.visit(at.name, True, is_atomic=bool(adds)), at, cells, thread, agent, new
    )


def _fill(crew: Crew, at: Pointer, barrier: Term, held: Value, bits: int, swizzle: int) -> None:
    """The copy lands in shared memory, and its bytes count towards an mbarrier."""
    signalled = [mbarrier for mbarrier, _ in mbarriers(crew, barrier)]
    cells = _span(crew, at, bits, is_store=True)
    if cells is not None and isinstance(at.memory, SharedMemory):
        new = _recut(held, len(cells))[_swizzled_order(len(cells), at.memory.cell_bits, swizzle)]
        agent = signalled[0].agent if signalled and values.is_known(at.offset) else None
        visit = crew.visit(at.name, True, engine="TMA load")
        at.memory.store(crew, visit, at, cells, crew.active_threads(), agent, new)
    if at.memory is not None and (cells is None or not values.is_known(at.offset)):
        at.memory.doubt(at.name)
    for mbarrier in signalled:
        mbarrier.add_bytes(-bits // 8)


def _drain(crew: Crew, at: Pointer, bits: int, count: int, swizzle: int) -> Value:
    cells = _span(crew, at, bits, is_store=False)
    if cells is None:
        return numpy.full(count, OPAQUE)
    held = _read_cells(crew, at, cells, values.is_known(at.offset), "TMA store")
    return _recut(held[_swizzled_order(len(cells), at.memory.cell_bits, swizzle)], count)


def _recut(held: Value, count: int) -> Value:
    """As `values.regrouped`, along one array."""
    if count % len(held) == 0:
        return numpy.repeat(held / (count // len(held)), count // len(held))
    if len(held) % count == 0:
        return held.reshape(count, -1).sum(axis=1)
    return numpy.full(count, OPAQUE)
