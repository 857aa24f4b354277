"""Models cp.async, TMA, and loads and stores of a stated width."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, pointer, run_where, uniform_int
from tld_compiler.checking.dry_run.machine import faults
from tld_compiler.checking.dry_run.machine.clocks import WARP, Engine
from tld_compiler.checking.dry_run.machine.memories import Memory, SharedMemory
from tld_compiler.checking.dry_run.machine.warp_sets import Pointer, WarpSet
from tld_compiler.checking.dry_run.models.registry import models
from tld_compiler.checking.dry_run.models.synchronization import mbarriers
from tld_compiler.checking.dry_run.tir import Node, float_type
from tld_compiler.checking.dry_run.values import UNKNOWN, Value

_WIDTHS = (32, 64, 128, 256)
_BOX_ALIGNMENT, _SPAN_ALIGNMENT = 128, 16  # bytes, for a TMA copy with a tensor map and without


class TensorMap(NamedTuple):
    """A TMA tensor map. Its axes are listed innermost first."""

    tensor: Pointer
    bits: int  # of an element
    extents: list[int]
    pitches: list[int]  # in bytes
    box: list[int]
    swizzle: int  # how many bits of a shared address are swizzled
    is_tiled: bool

    def cells(self, corner: list[Value]) -> tuple[Value, Value]:
        """Returns the tensor's cell for each element of a box, and whether it is in bounds."""
        offsets, inside = 0, True
        for axis, (start, length) in enumerate(zip(corner, self.box, strict=True)):
            along = numpy.arange(length).reshape(length, *[1] * axis) + start
            offsets = offsets + along * (self.pitches[axis] * 8 if axis else self.bits)
            inside = inside & (along >= 0) & (along < self.extents[axis])
        return offsets // self.tensor.memory.cell_bits, inside


def swizzled(addresses: Value, mode: int) -> Value:
    """Swizzles byte addresses: XORs `mode` bits of the 128-byte row into the 16-byte chunk."""
    return addresses ^ (addresses >> 7 & (1 << mode) - 1) << 4


@cache
def _swizzled_order(count: int, cell_bits: int, mode: int) -> Value:
    bits = numpy.arange(count) * cell_bits
    return ((swizzled(bits >> 3, mode) << 3 | bits & 7) // cell_bits).clip(max=count - 1)


@models("ptx_cp_async")
def _copy_async(
    warp_set: WarpSet, call: Node, to: Node, source: Node, size: Node, *guard: Node
) -> None:
    target, source_at = pointer(warp_set, to), pointer(warp_set, source)
    bits = uniform_int(warp_set, size) * (target.bits if call.op.startswith("tl.") else 8)
    element, count, held = float_type(target.bits), bits // target.bits, UNKNOWN
    condition = evaluate(warp_set, guard[0]) if guard else True

    def read() -> Value:
        _check_alignment(warp_set, "cp.async", bits // 8, source_at)
        return source_at.memory.read(warp_set, source_at, element, count)

    _check_alignment(warp_set, "cp.async", bits // 8, target)
    if source_at.memory is not None:
        held = run_where(warp_set, condition, read)
        held = numpy.where(condition != 0, 0.0 if held is None else held, 0.0)[()]
    if target.memory is not None:
        held = values.with_uncertainty_of(held, condition)
        target.memory.write(warp_set, target, element, count, held, engine=Engine.CP_ASYNC)


@models(*(f"{name}{bits}" for name in ("ldg", "lds") for bits in _WIDTHS))
def _wide_load(warp_set: WarpSet, call: Node, source: Node, *guard: Node) -> Value:
    at, condition = pointer(warp_set, source), evaluate(warp_set, guard[0]) if guard else True
    if at.memory is None:
        return UNKNOWN
    held = run_where(
        warp_set,
        condition,
        lambda: at.memory.read(warp_set, at, float_type(32), call.data_type.lanes),
    )
    return numpy.where(condition != 0, 0.0 if held is None else held, 0.0)[()]


@models(*(f"{name}{bits}" for name in ("stg", "sts") for bits in _WIDTHS))
def _wide_store(warp_set: WarpSet, call: Node, to: Node, value: Node, *guard: Node) -> None:
    at, condition = pointer(warp_set, to), evaluate(warp_set, guard[0]) if guard else True

    def store() -> None:
        held = values.as_data(evaluate(warp_set, value))
        at.memory.write(warp_set, at, float_type(32), value.data_type.lanes, held)

    if at.memory is not None:
        run_where(warp_set, condition, store)
        if not values.is_exact(condition):
            at.memory.mark_uncertain(at.name)


@models("tma_load", "tma_load_im2col")
def _tma_load(warp_set: WarpSet, call: Node, *arguments: Node) -> None:
    _for_each_thread(
        warp_set, _load_box if _has_map(warp_set, arguments) else _load_span, arguments
    )


@models("tma_store")
def _tma_store(warp_set: WarpSet, call: Node, *arguments: Node) -> None:
    _for_each_thread(
        warp_set, _store_box if _has_map(warp_set, arguments) else _store_span, arguments
    )


def _has_map(warp_set: WarpSet, arguments: tuple[Node, ...]) -> bool:
    return arguments[0].kind == "Var" and isinstance(
        warp_set.variables.get(arguments[0]), TensorMap
    )


def _for_each_thread(
    warp_set: WarpSet, copy: Callable[..., None], arguments: tuple[Node, ...]
) -> None:
    """Runs a TMA copy once for each active thread, since each issues a copy of its own."""
    mask = warp_set.mask
    for thread in warp_set.active_threads():
        warp_set.set_mask(warp_set.threads == thread)
        warp_set.block.observations.steps += 20
        copy(warp_set, *arguments)
    warp_set.set_mask(mask)


def _load_box(warp_set: WarpSet, tensor_map: Node, barrier: Node, to: Node, *rest: Node) -> None:
    box: TensorMap = warp_set.variables[tensor_map]
    held, bits = numpy.full(math.prod(box.box), UNKNOWN), math.prod(box.box) * box.bits
    _check_alignment(warp_set, "TMA", _BOX_ALIGNMENT, pointer(warp_set, to))
    corner, is_sure = _corner(warp_set, rest[: len(box.box)])
    if box.is_tiled and box.tensor.memory is not None:
        cells, inside = box.cells(corner)
        held = numpy.zeros(cells.shape)
        if inside.any():
            held[inside] = _read_cells(warp_set, box.tensor, cells[inside], is_sure, "")
    _fill(warp_set, pointer(warp_set, to), barrier, held.ravel(), bits, box.swizzle)


def _load_span(
    warp_set: WarpSet, to: Node, source: Node, barrier: Node, size: Node, *_: Node
) -> None:
    at, bits = pointer(warp_set, source), uniform_int(warp_set, size) * 8
    _check_alignment(warp_set, "TMA", _SPAN_ALIGNMENT, at, pointer(warp_set, to))
    cells, held = _span(warp_set, at, bits, is_store=False), numpy.full(1, UNKNOWN)
    if cells is not None:
        held = _read_cells(warp_set, at, cells, values.is_exact(at.offset), "")
    _fill(warp_set, pointer(warp_set, to), barrier, held, bits, 0)


def _store_box(warp_set: WarpSet, tensor_map: Node, source: Node, *rest: Node) -> None:
    box: TensorMap = warp_set.variables[tensor_map]
    *coordinates, reduces, _eviction = rest
    count = math.prod(box.box)
    _check_alignment(warp_set, "TMA", _BOX_ALIGNMENT, pointer(warp_set, source))
    held = _drain(warp_set, pointer(warp_set, source), count * box.bits, count, box.swizzle)
    corner, is_sure = _corner(warp_set, coordinates[: len(box.box)])
    if box.tensor.memory is not None:
        cells, inside = box.cells(corner)
        if inside.any():
            stored = held.reshape(cells.shape)[inside]
            _write_cells(
                warp_set, box.tensor, cells[inside], stored, is_sure, uniform_int(warp_set, reduces)
            )


def _store_span(
    warp_set: WarpSet, to: Node, source: Node, size: Node, adds: Node, *_: Node
) -> None:
    at, bits = pointer(warp_set, to), uniform_int(warp_set, size) * 8
    _check_alignment(warp_set, "TMA", _SPAN_ALIGNMENT, at, pointer(warp_set, source))
    cells = _span(warp_set, at, bits, is_store=True)
    held = _drain(warp_set, pointer(warp_set, source), bits, 1 if cells is None else len(cells), 0)
    if cells is not None:
        _write_cells(
            warp_set, at, cells, held, values.is_exact(at.offset), uniform_int(warp_set, adds)
        )
    elif at.memory is not None:
        at.memory.mark_uncertain()


def _corner(warp_set: WarpSet, coordinates: Sequence[Node]) -> tuple[list[Value], bool]:
    """Returns the coordinates of a box's first element, and whether they are exact."""
    is_sure = all(values.is_exact(evaluate(warp_set, one)) for one in coordinates)
    return [uniform_int(warp_set, one) for one in coordinates], is_sure


def _span(warp_set: WarpSet, at: Pointer, bits: int, is_store: bool) -> Value:
    """Returns the cells of a contiguous span, or None if they cannot be worked out."""
    if not isinstance(at.memory, Memory) or bits <= 0:
        return None
    cells = at.memory.locate(
        warp_set, warp_set.access(at.name, is_store), at, bits, 1, is_request=False
    )
    return None if cells is None else cells[:, 0]


def _read_cells(warp_set: WarpSet, at: Pointer, cells: Value, is_sure: bool, engine: str) -> Value:
    thread = warp_set.active_threads()
    agent = warp_set.block.clocks.agent(thread // WARP, Engine.TMA_STORE if engine else 0)
    access = warp_set.access(at.name, engine=engine)
    return at.memory.load(warp_set, access, at, cells, thread, agent if is_sure else None)[0]


def _write_cells(
    warp_set: WarpSet, at: Pointer, cells: Value, new: Value, is_sure: bool, adds: int
) -> None:
    """Writes a TMA store's data to global memory."""
    thread = warp_set.active_threads()
    agent = warp_set.block.clocks.agent(thread // WARP, Engine.TMA_STORE_WRITES)
    if not is_sure:
        warp_set.gap(f"races on `{at.name}` where its addresses depend on data")
        at.memory.mark_uncertain()
    access = warp_set.access(at.name, True, is_atomic=bool(adds), engine="TMA store")
    at.memory.store(warp_set, access, at, cells, thread, agent if is_sure else None, new)


def _check_alignment(warp_set: WarpSet, instruction: str, alignment: int, *places: Pointer) -> None:
    """Reports an address that is no multiple of `alignment` bytes, on which a copy would trap."""
    for at in places:
        if at.memory is None or not values.is_exact(at.offset) or not warp_set.is_sure():
            continue
        offsets = warp_set.of_active(at.offset) // 8
        if values.has_any(misaligned := offsets % alignment):
            byte = offsets.flat[numpy.flatnonzero(misaligned)[0]] - at.start // 8
            message = (
                f"{instruction} needs an address that is a multiple of {alignment} bytes, "
                f"and gets byte {byte} of `{at.name}`"
            )
            faults.invalid_operand(warp_set, message, "pad the rows, or align the copy's start")


def _fill(
    warp_set: WarpSet, at: Pointer, barrier: Node, held: Value, bits: int, swizzle: int
) -> None:
    """Writes a TMA load's data to shared memory, and counts its bytes towards an mbarrier."""
    signalled = [mbarrier for mbarrier, _ in mbarriers(warp_set, barrier)]
    cells = _span(warp_set, at, bits, is_store=True)
    if cells is not None and isinstance(at.memory, SharedMemory):
        new = _regrouped(held, len(cells))[
            _swizzled_order(len(cells), at.memory.cell_bits, swizzle)
        ]
        agent = signalled[0].agent if signalled and values.is_exact(at.offset) else None
        access = warp_set.access(at.name, True, engine="TMA load")
        at.memory.store(warp_set, access, at, cells, warp_set.active_threads(), agent, new)
    if at.memory is not None and (cells is None or not values.is_exact(at.offset)):
        at.memory.mark_uncertain(at.name)
    for mbarrier in signalled:
        mbarrier.add_bytes(-bits // 8)


def _drain(warp_set: WarpSet, at: Pointer, bits: int, count: int, swizzle: int) -> Value:
    """Reads a TMA store's data from shared memory, as `count` values."""
    cells = _span(warp_set, at, bits, is_store=False)
    if cells is None:
        return numpy.full(count, UNKNOWN)
    held = _read_cells(warp_set, at, cells, values.is_exact(at.offset), "TMA store")
    return _regrouped(held[_swizzled_order(len(cells), at.memory.cell_bits, swizzle)], count)


def _regrouped(held: Value, count: int) -> Value:
    """Reinterprets an array as `count` elements with the same bytes, like `values.regrouped`."""
    if count % len(held) == 0:
        return numpy.repeat(held / (count // len(held)), count // len(held))
    if len(held) % count == 0:
        return held.reshape(count, -1).sum(axis=1)
    return numpy.full(count, UNKNOWN)
