"""Matrix instructions, and the loads and stores that go with them.

A product is not worked out. Its result only has to change with its operands, and to be garbage if
the accumulator or a whole operand is. Garbage in some rows may reach only unused results.
"""

import re
from functools import cache
from typing import NamedTuple

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, number, pointer
from tld_compiler.checking.dry_run.machine import traffic
from tld_compiler.checking.dry_run.machine.barriers import WARP
from tld_compiler.checking.dry_run.machine.clocks import Engine
from tld_compiler.checking.dry_run.machine.crews import Crew, Pointer
from tld_compiler.checking.dry_run.machine.memories import SharedMemory
from tld_compiler.checking.dry_run.machine.registers import Registers
from tld_compiler.checking.dry_run.models.copies import swizzled
from tld_compiler.checking.dry_run.models.registry import models
from tld_compiler.checking.dry_run.terms import Element, Term
from tld_compiler.checking.dry_run.values import OPAQUE, Value

_SWIZZLES = {0: 0, 1: 3, 2: 2, 3: 1}  # a descriptor's layout type: the bits that it mixes
_CHUNK = 16  # bytes


class Descriptor(NamedTuple):
    """Of an operand in shared memory. Steps are in bytes."""

    at: Pointer
    swizzle: int
    leading_step: int
    stride_step: int


@cache
def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


@cache
def _bits(dtype: str) -> int:
    """Of a type as PTX spells it."""
    if parts := re.fullmatch(r"(?:.*_)?e(\d)m(\d).*", dtype):
        return 1 + int(parts[1]) + int(parts[2])
    return int(re.findall(r"\d+", dtype)[0])


def _matrix_elements(
    crew: Crew, at: Pointer, is_store: bool, shape: tuple[int, int, int]
) -> Pointer:
    """The offsets of each thread's own elements. Lane `8 * m + r` names row r of matrix m."""
    is_transposed, count, bits = shape
    lanes = crew.threads % WARP
    first = numpy.arange(len(lanes)) - lanes
    rows = numpy.broadcast_to(at.offset, lanes.shape)
    if values.is_known(rows):
        visit = crew.visit(at.name, is_store)
        traffic.note(crew, visit, True, crew.of_active(rows)[: 8 * count], 8 * _CHUNK)
    matrix, part = numpy.divmod(numpy.arange(count * 32 // bits)[:, None], 32 // bits)
    along, across = lanes % 4 * (32 // bits) + part, lanes // 4
    row, column = (along, across) if is_transposed else (across, along)
    named = (first + 8 * matrix + row).clip(max=len(lanes) - 1)
    return at._replace(offset=rows[named] + column * bits)


@models("ptx_ldmatrix")
def _load_matrices(crew: Crew, call: Term, transposed: Term, count: Term, *places: Term) -> None:
    source, target = pointer(crew, places[-2]), pointer(crew, places[-1])
    if len(places) != 2 or not isinstance(target.memory, Registers):
        _lose_registers(crew, call)
        return
    bits, held = 16 if transposed.value else max(min(target.memory.bits, 32), 8), OPAQUE
    if isinstance(source.memory, SharedMemory):
        bits = max(bits, source.memory.cell_bits)
        at = _matrix_elements(crew, source, False, (transposed.value, count.value, bits))
        held = source.memory.read(crew, at, Element(bits, 1, False, False), 1, is_request=False)
    target.memory.write_rows(crew, target, bits, values.rows_of(held, count.value * 32 // bits))


@models("ptx_stmatrix")
def _store_matrices(
    crew: Crew, call: Term, transposed: Term, count: Term, to: Term, *words: Term
) -> None:
    target, halves = pointer(crew, to), []
    for word in words[: count.value]:
        if word.callee == "pack_b16":
            halves += [evaluate(crew, half) for half in word.args]
        else:
            halves += values.regrouped([evaluate(crew, word)], 2)
    if not isinstance(target.memory, SharedMemory):
        return
    if words[-1].kind == "StringImm" and words[-1].value != "m8n8":
        target.memory.forget()
        return
    at = _matrix_elements(crew, target, True, (transposed.value, count.value, 16))
    held = values.as_data(values.vector_of(halves))
    target.memory.write(crew, at, Element(16, 1, False, False), 1, held, is_request=False)


def _lose_registers(crew: Crew, call: Term) -> None:
    for argument in call.args:
        at = evaluate(crew, argument)
        if isinstance(at, Pointer) and isinstance(at.memory, Registers):
            at.memory.forget()


def _at(crew: Crew, base: Term, offset: Term) -> Pointer:
    at = pointer(crew, base)
    return at.moved(evaluate(crew, offset) * at.bits)


def _register_operand(crew: Crew, at: Pointer) -> Value:
    if not isinstance(at.memory, Registers):
        return OPAQUE
    return _unless_partly_garbage(
        values.as_data(at.memory.read_rows(crew, at, at.memory.bits, 1)[0])
    )


def _unless_partly_garbage(value: Value) -> Value:
    is_lost = value != value
    if values.is_uniform(value) or not values.has_any(is_lost) or is_lost.all():
        return value
    return numpy.where(is_lost, OPAQUE, value)


def _accumulate(crew: Crew, at: Pointer, bits: int, product: Value, keeps: Value) -> None:
    if not isinstance(at.memory, Registers):
        return
    if type(at.offset) is not int or not values.is_uniform(keeps):
        at.memory.forget()
        return
    first, sums = at.offset // at.memory.bits, dict[int, Value]()
    product = product / (1 + abs(product))
    rows = []
    for index in range(first, first + bits // at.memory.bits):
        held = at.memory.cell(crew, index, is_accumulator=True) if keeps else 0
        if not values.is_known(keeps) and values.has_any(held != held):
            held = OPAQUE
        if id(held) not in sums:  # most of them are one array
            sums[id(held)] = (held, held + product)
        rows.append(sums[id(held)][1])
    at.memory.write_rows(crew, at, at.memory.bits, rows)


@models("ptx_mma", "ptx_mma_sp", "ptx_mma_sm70", "ptx_mma_block_scale")
def _multiply(crew: Crew, call: Term, *arguments: Term) -> None:
    if call.callee != "ptx_mma" and call.callee != "ptx_mma_sp":
        _lose_registers(crew, call)
        return
    rows, columns, _ = _shape(arguments[0].value)
    a, b, c = (_at(crew, *arguments[first : first + 2]) for first in (6, 8, 10))
    product = _register_operand(crew, a) * _register_operand(crew, b)
    _accumulate(crew, c, rows * columns // WARP * _bits(arguments[5].value), product, True)


@models("initialize_wgmma_descriptor")
def _describe(crew: Crew, call: Term, descriptor: Term, start: Term, *fields: Term) -> None:
    layout, leading, stride = (number(crew, field) for field in fields)
    made = Descriptor(pointer(crew, start), _SWIZZLES[layout], leading * _CHUNK, stride * _CHUNK)
    pointer(crew, descriptor).memory.cells[0] = made


@models("increase_descriptor_offset")
def _advance(crew: Crew, call: Term, descriptor: Term, offset: Term) -> None:
    cells = pointer(crew, descriptor).memory.cells
    if isinstance(cells[0], Descriptor):
        cells[0] = cells[0]._replace(at=cells[0].at.moved(evaluate(crew, offset) * 8))


@cache
def _chunks(shape: tuple[int, int, int], is_k_major: bool, *layout: int) -> Value:
    """The byte offset of each 16-byte chunk of an operand, a row for each 8 along M or N."""
    (length, depth, bits), (swizzle, leading, stride) = shape, layout
    width = _CHUNK << swizzle
    if is_k_major:
        row, byte = numpy.arange(length)[:, None], numpy.arange(0, depth * bits // 8, _CHUNK)
        within = byte % width + byte // width * leading
        return (row // 8 * stride + row % 8 * width + within).reshape(length // 8, -1)
    byte, k = numpy.arange(0, length * bits // 8, _CHUNK)[:, None], numpy.arange(depth)
    outer, inner = (leading, stride) if swizzle else (stride, leading)
    return byte // width * outer + byte % width + k % 8 * width + k // 8 * inner


def _shared_operand(
    crew: Crew, place: tuple[Term, Term], shape: tuple[int, int, int], is_k_major: Term, is_a: bool
) -> Value:
    """Each warp reads all of B and its own quarter of A. One cell stands for each chunk."""
    descriptor = pointer(crew, place[0]).memory.cells[0]
    if not isinstance(descriptor, Descriptor) or not isinstance(descriptor.at.memory, SharedMemory):
        return OPAQUE
    at = descriptor.at.moved(evaluate(crew, place[1]) * (8 * _CHUNK))
    memory, threads = at.memory, crew.active_threads()[::WARP]
    chunks = _chunks(shape, bool(is_k_major.value), *descriptor[1:])
    chunks = chunks.reshape(4, -1)[threads // WARP % 4].T if is_a else chunks.reshape(-1, 1)
    starts = crew.of_active(values.as_integers(at.offset))[::WARP] // 8
    cells = swizzled(starts + chunks, descriptor.swizzle) * 8 // memory.cell_bits
    if cells.min() < 0 or cells.max() >= memory.size:
        return OPAQUE
    agents = crew.block.clocks.agent(threads // WARP, Engine.WGMMA)
    visit, is_sure = crew.visit(at.name, engine="WGMMA"), values.is_known(at.offset)
    held, _ = memory.load(crew, visit, at, cells, threads, agents if is_sure else None)
    means = _unless_partly_garbage(held).sum(axis=0) / len(held)
    return crew.to_all(numpy.repeat(means, WARP)[: len(crew.active_threads())])


@models("ptx_wgmma_ss", "ptx_wgmma_sp_ss")
def _multiply_shared(crew: Crew, call: Term, shape: Term, *arguments: Term) -> None:
    a_major, b_major, a_type, b_type, c_type, a, a_offset, *rest = arguments
    is_sparse = "_sp_" in call.callee
    rows, _, depth = _shape(shape.value)
    a_shape = (rows, depth // 2 if is_sparse else depth, _bits(a_type.value))
    first = _shared_operand(crew, (a, a_offset), a_shape, a_major, is_a=True)
    _finish(crew, first, [shape, b_major, b_type, c_type, *rest[3 * is_sparse :]])


@models("ptx_wgmma_rs", "ptx_wgmma_sp_rs")
def _multiply_registers(crew: Crew, call: Term, shape: Term, *arguments: Term) -> None:
    b_major, _, b_type, c_type, a, a_offset, *rest = arguments
    first = _register_operand(crew, _at(crew, a, a_offset))
    _finish(crew, first, [shape, b_major, b_type, c_type, *rest[3 * ("_sp_" in call.callee) :]])


def _finish(crew: Crew, a: Value, arguments: list[Term]) -> None:
    shape, b_major, b_type, c_type, b, b_offset, c, c_offset, keeps = arguments[:9]
    _, columns, depth = _shape(shape.value)
    b_shape = (columns, depth, _bits(b_type.value))
    product = a * _shared_operand(crew, (b, b_offset), b_shape, b_major, is_a=False)
    bits = columns // 2 * _bits(c_type.value)
    _accumulate(crew, _at(crew, c, c_offset), bits, product, evaluate(crew, keeps))
