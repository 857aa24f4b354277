"""Models matrix instructions, and the loads and stores that go with them.

No real product is computed. A result only has to change with its operands, and to be garbage if the
accumulator or a whole operand is. Garbage in only some rows may reach only unused results.

*Garbage* is a value from memory that nothing wrote. It is a NaN with a payload, and `UNKNOWN`, a
value that the dry run cannot follow, is a plain NaN. So `value != value` finds both.
"""

import re
from functools import cache
from typing import NamedTuple

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate, pointer, uniform_int
from tld_compiler.checking.dry_run.machine import traffic
from tld_compiler.checking.dry_run.machine.clocks import WARP, Engine
from tld_compiler.checking.dry_run.machine.memories import SharedMemory
from tld_compiler.checking.dry_run.machine.registers import Registers
from tld_compiler.checking.dry_run.machine.warp_sets import Pointer, WarpSet
from tld_compiler.checking.dry_run.models.copies import swizzled
from tld_compiler.checking.dry_run.models.registry import models
from tld_compiler.checking.dry_run.tir import Node, float_type
from tld_compiler.checking.dry_run.values import UNKNOWN, Value

_SWIZZLES = {0: 0, 1: 3, 2: 2, 3: 1}  # how many bits each layout type of a descriptor swizzles
_CHUNK = 16  # bytes
_A_FRAGMENT_BITS = 128  # what each thread holds of a WGMMA's operand A


class Descriptor(NamedTuple):
    """A WGMMA descriptor of an operand in shared memory. Steps are in bytes."""

    at: Pointer
    swizzle: int
    leading_step: int
    stride_step: int


@cache
def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


@cache
def _bits(dtype: str) -> int:
    """Returns the width of a type as PTX spells it, such as `f16` or `e4m3`."""
    if parts := re.fullmatch(r"(?:.*_)?e(\d)m(\d).*", dtype):
        return 1 + int(parts[1]) + int(parts[2])
    return int(re.findall(r"\d+", dtype)[0])


def _matrix_elements(
    warp_set: WarpSet, at: Pointer, is_store: bool, is_transposed: bool, count: int, bits: int
) -> Pointer:
    """Returns the offsets of the elements that each thread moves in `ldmatrix` or `stmatrix`.

    Lane `8 * m + r` gives the address of row r of matrix m.
    """
    lanes = warp_set.threads % WARP
    first = numpy.arange(len(lanes)) - lanes
    rows = numpy.broadcast_to(at.offset, lanes.shape)
    measured = warp_set.of_active(rows)[: 8 * count] if values.is_exact(rows) else None
    traffic.note(warp_set, warp_set.access(at.name, is_store), True, measured, 8 * _CHUNK)
    matrix, part = numpy.divmod(numpy.arange(count * 32 // bits)[:, None], 32 // bits)
    along, across = lanes % 4 * (32 // bits) + part, lanes // 4
    row, column = (along, across) if is_transposed else (across, along)
    named = (first + 8 * matrix + row).clip(max=len(lanes) - 1)
    return at._replace(offset=rows[named] + column * bits)


@models("ptx_ldmatrix")
def _load_matrices(
    warp_set: WarpSet, call: Node, transposed: Node, count: Node, *places: Node
) -> None:
    source, target = pointer(warp_set, places[-2]), pointer(warp_set, places[-1])
    if len(places) != 2 or not isinstance(target.memory, Registers):
        _forget_registers(warp_set, call)
        return
    bits, held = 16 if transposed.value else max(min(target.memory.bits, 32), 8), UNKNOWN
    if isinstance(source.memory, SharedMemory):
        bits = max(bits, source.memory.cell_bits)
        at = _matrix_elements(warp_set, source, False, transposed.value, count.value, bits)
        held = source.memory.read(warp_set, at, float_type(bits), 1, is_request=False)
    target.memory.write_rows(warp_set, target, bits, values.rows_of(held, count.value * 32 // bits))


@models("ptx_stmatrix")
def _store_matrices(
    warp_set: WarpSet, call: Node, transposed: Node, count: Node, to: Node, *words: Node
) -> None:
    target, halves = pointer(warp_set, to), []
    for word in words[: count.value]:
        if word.callee == "pack_b16":
            halves += [evaluate(warp_set, half) for half in word.args]
        else:
            halves += values.regrouped([evaluate(warp_set, word)], 2)
    if not isinstance(target.memory, SharedMemory):
        return
    if words[-1].kind == "StringImm" and words[-1].value != "m8n8":
        target.memory.forget()
        return
    at = _matrix_elements(warp_set, target, True, transposed.value, count.value, 16)
    held = values.as_data(values.vector_of(halves))
    target.memory.write(warp_set, at, float_type(16), 1, held, is_request=False)


def _forget_registers(warp_set: WarpSet, call: Node) -> None:
    """Marks as unknown each register buffer that one of a call's arguments points to."""
    for argument in call.args:
        at = evaluate(warp_set, argument)
        if isinstance(at, Pointer) and isinstance(at.memory, Registers):
            at.memory.forget()


def _at(warp_set: WarpSet, base: Node, offset: Node) -> Pointer:
    """Returns the pointer that lies `offset` elements after `base`."""
    at = pointer(warp_set, base)
    return at.moved(evaluate(warp_set, offset) * at.bits)


def _register_operand(warp_set: WarpSet, at: Pointer) -> Value:
    """Returns each thread's first element of an operand in registers, which stands for them all."""
    if not isinstance(at.memory, Registers):
        return UNKNOWN
    return _unless_partly_garbage(
        values.as_data(at.memory.read_rows(warp_set, at, at.memory.bits, 1)[0])
    )


def _unless_partly_garbage(value: Value) -> Value:
    """Returns the value, with its garbage made unknown if any part of it is a number."""
    is_lost = value != value
    if values.is_uniform(value) or not values.has_any(is_lost) or is_lost.all():
        return value
    return numpy.where(is_lost, UNKNOWN, value)


def _accumulate(warp_set: WarpSet, at: Pointer, bits: int, product: Value, keeps: Value) -> None:
    """Adds a product to `bits` of accumulator, or replaces them where `keeps` is false."""
    if not isinstance(at.memory, Registers):
        return
    if type(at.offset) is not int or not values.is_uniform(keeps):
        at.memory.forget()
        return
    first, sums = at.offset // at.memory.bits, dict[int, Value]()
    product = product / (1 + abs(product))
    rows = []
    for index in range(first, first + bits // at.memory.bits):
        held = at.memory.cell(warp_set, index, is_accumulator=True) if keeps else 0
        if not values.is_exact(keeps) and values.has_any(held != held):
            held = UNKNOWN
        if id(held) not in sums:  # most cells share one array, which is added to once
            sums[id(held)] = (held, held + product)
        rows.append(sums[id(held)][1])
    at.memory.write_rows(warp_set, at, at.memory.bits, rows, is_accumulator=True)


@models("ptx_mma", "ptx_mma_sp", "ptx_mma_sm70", "ptx_mma_block_scale")
def _multiply(warp_set: WarpSet, call: Node, *arguments: Node) -> None:
    if call.callee not in ("ptx_mma", "ptx_mma_sp"):
        _forget_registers(warp_set, call)
        return
    shape, _a_layout, _b_layout, _a_type, _b_type, c_type, *operands = arguments
    a, a_offset, b, b_offset, c, c_offset, *_ = operands
    rows, columns, _ = _shape(shape.value)
    product = _register_operand(warp_set, _at(warp_set, a, a_offset))
    product = product * _register_operand(warp_set, _at(warp_set, b, b_offset))
    bits = rows * columns // WARP * _bits(c_type.value)
    _accumulate(warp_set, _at(warp_set, c, c_offset), bits, product, keeps=True)


@models("initialize_wgmma_descriptor")
def _describe(warp_set: WarpSet, call: Node, descriptor: Node, start: Node, *fields: Node) -> None:
    """Models the making of a WGMMA descriptor for the operand at `start`."""
    layout, leading, stride = (uniform_int(warp_set, field) for field in fields)
    made = Descriptor(
        pointer(warp_set, start), _SWIZZLES[layout], leading * _CHUNK, stride * _CHUNK
    )
    pointer(warp_set, descriptor).memory.cells[0] = made


@models("increase_descriptor_offset")
def _advance(warp_set: WarpSet, call: Node, descriptor: Node, offset: Node) -> None:
    """Models moving a WGMMA descriptor's address forward by `offset` bytes."""
    cells = pointer(warp_set, descriptor).memory.cells
    if isinstance(cells[0], Descriptor):
        cells[0] = cells[0]._replace(at=cells[0].at.moved(evaluate(warp_set, offset) * 8))


@cache
def _chunks(
    shape: tuple[int, int, int], is_k_major: bool, swizzle: int, leading: int, stride: int
) -> Value:
    """Returns the byte offset of each 16-byte chunk of an operand, before swizzling.

    `shape` is its extent along M or N, its extent along K, and the bits of an element. The rows of
    the result are in order along M or N.
    """
    length, depth, bits = shape
    width = _CHUNK << swizzle
    if is_k_major:
        row, byte = numpy.arange(length)[:, None], numpy.arange(0, depth * bits // 8, _CHUNK)
        within = byte % width + byte // width * leading
        return (row // 8 * stride + row % 8 * width + within).reshape(length // 8, -1)
    byte, k = numpy.arange(0, length * bits // 8, _CHUNK)[:, None], numpy.arange(depth)
    outer, inner = (leading, stride) if swizzle else (stride, leading)
    return byte // width * outer + byte % width + k % 8 * width + k // 8 * inner


def _shared_operand(
    warp_set: WarpSet,
    variable: Node,
    offset: Node,
    shape: tuple[int, int, int],
    is_k_major: Node,
    is_a: bool,
) -> Value:
    """Reads a WGMMA operand from shared memory, and returns a value that stands for it.

    Each warp reads all of B and its own quarter of A. One cell stands for each 16-byte chunk.
    """
    descriptor = pointer(warp_set, variable).memory.cells[0]
    if not isinstance(descriptor, Descriptor) or not isinstance(descriptor.at.memory, SharedMemory):
        return UNKNOWN
    at = descriptor.at.moved(evaluate(warp_set, offset) * (8 * _CHUNK))
    memory, threads = at.memory, warp_set.active_threads()[::WARP]
    steps = descriptor.leading_step, descriptor.stride_step
    chunks = _chunks(shape, bool(is_k_major.value), descriptor.swizzle, *steps)
    chunks = chunks.reshape(4, -1)[threads // WARP % 4].T if is_a else chunks.reshape(-1, 1)
    starts = warp_set.of_active(values.as_integers(at.offset))[::WARP] // 8
    cells = swizzled(starts + chunks, descriptor.swizzle) * 8 // memory.cell_bits
    if cells.min() < 0 or cells.max() >= memory.size:
        return UNKNOWN
    agents = warp_set.block.clocks.agent(threads // WARP, Engine.WGMMA)
    access, is_sure = warp_set.access(at.name, engine="WGMMA"), values.is_exact(at.offset)
    held, _ = memory.load(warp_set, access, at, cells, threads, agents if is_sure else None)
    means = _unless_partly_garbage(held).sum(axis=0) / len(held)
    return warp_set.to_all(numpy.repeat(means, WARP)[: len(warp_set.active_threads())])


@models("ptx_wgmma_ss", "ptx_wgmma_sp_ss")
def _multiply_shared(warp_set: WarpSet, call: Node, shape: Node, *arguments: Node) -> None:
    a_major, b_major, a_type, b_type, c_type, a, a_offset, *rest = arguments
    is_sparse = "_sp_" in call.callee
    rows, _, depth = _shape(shape.value)
    a_shape = (rows, depth // 2 if is_sparse else depth, _bits(a_type.value))
    first = _shared_operand(warp_set, a, a_offset, a_shape, a_major, is_a=True)
    _multiply_by_b(warp_set, first, shape, b_major, b_type, c_type, _without_sparsity(call, rest))


@models("ptx_wgmma_rs", "ptx_wgmma_sp_rs")
def _multiply_registers(warp_set: WarpSet, call: Node, shape: Node, *arguments: Node) -> None:
    b_major, _, b_type, c_type, a, a_offset, *rest = arguments
    at = _at(warp_set, a, a_offset)
    first = _register_operand(warp_set, at)
    if isinstance(at.memory, Registers):
        at.memory.note_wgmma(warp_set, at, _A_FRAGMENT_BITS, is_store=False)
    _multiply_by_b(warp_set, first, shape, b_major, b_type, c_type, _without_sparsity(call, rest))


def _without_sparsity(call: Node, operands: list[Node]) -> list[Node]:
    """Drops the arguments that a sparse WGMMA has between its operands A and B."""
    if "_sp_" in call.callee:
        _metadata, _metadata_offset, _selector, *operands = operands
    return operands


def _multiply_by_b(
    warp_set: WarpSet,
    a: Value,
    shape: Node,
    b_major: Node,
    b_type: Node,
    c_type: Node,
    operands: list[Node],
) -> None:
    """Multiplies the value that stands for A by the operand B, and accumulates the product."""
    b, b_offset, c, c_offset, keeps, *_ = operands
    _, columns, depth = _shape(shape.value)
    b_shape = (columns, depth, _bits(b_type.value))
    product = a * _shared_operand(warp_set, b, b_offset, b_shape, b_major, is_a=False)
    bits = columns // 2 * _bits(c_type.value)
    at = _at(warp_set, c, c_offset)
    _accumulate(warp_set, at, bits, product, evaluate(warp_set, keeps))
    if isinstance(at.memory, Registers):
        at.memory.note_wgmma(warp_set, at, bits, is_store=True)
