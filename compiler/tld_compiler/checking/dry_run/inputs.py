"""Finds mistakes in how inputs are read: a forgotten offset, and rows that a -1 leaves unset."""

import contextlib
import copy
import math
from collections.abc import Iterator

import numpy

from tld._protocol.model import Finding
from tld_compiler.checking.dry_run.footprints import CannotFollow, Reads
from tld_compiler.checking.dry_run.launches import LaunchRun
from tld_compiler.checking.dry_run.machine.memories import Contents
from tld_compiler.checking.dry_run.program import DeviceFunction
from tld_compiler.checking.dry_run.tir import Node, constant

_FEWEST_STEPS = 3  # with two, reading half of an input on purpose would look the same
_MOST_PEELED_TRIPS = 4  # that a software pipeline takes out of its loop
# The comparisons `x <op> constant` that tell -1 from an index, and the same ones mirrored.
_TESTS_FOR_PADDING = {("GE", 0), ("LT", 0), ("GT", -1), ("LE", -1), ("EQ", -1), ("NE", -1)}
_MIRRORED = {"GE": "LE", "LE": "GE", "GT": "LT", "LT": "GT", "EQ": "EQ", "NE": "NE"}


def forgotten_offsets(runs: list[LaunchRun]) -> Iterator[Finding]:
    """Yields a warning for each input of which every block or trip reads the same share.

    Kernels often leave a part of an input unread on purpose. So this counts only if a grid axis or
    a loop is missing from the index, and has as many steps as would have covered the input.
    """
    call = runs[0].call
    if call.sampled:  # made-up sizes may not stand in the relation that the kernel expects
        return
    for name, tensor in call.function.tensors.items():
        users = [run for run in runs if name in run.kernel.used_tensors]
        if len(users) != 1 or name in users[0].kernel.written_tensors:
            continue
        memory = users[0].tensors.get(tensor.name)
        is_dense = memory and memory.size == math.prod(memory.shape)
        if memory and is_dense and 0 <= memory.highest_read < memory.size - 1:
            with contextlib.suppress(CannotFollow):
                yield from _partly_read(tensor, users[0])


def _partly_read(tensor: Node, run: LaunchRun) -> Iterator[Finding]:
    addresses = _addresses_of_reads(run.kernel, tensor)
    if not (unused := list(_unused_axes(run, addresses))):
        return
    reads, size = Reads(tensor, [run]), run.call.size_of(tensor)
    if not 0 < (count := numpy.count_nonzero(reads.marked)) < size:
        return
    if missing := next((name for name, steps in unused if -(-size // count) in steps), None):
        yield Finding(
            "unread-input",
            f"only {count:,} of the {size:,} elements of `{tensor.name}` are read",
            "warning",
            next(iter(addresses)).site,
            notes=[
                f"nothing reads `{reads.first_unmarked(run.call.shape_of(tensor))}`",
                f"help: its index does not depend on {missing}; add that offset",
            ],
        )


def _addresses_of_reads(kernel: DeviceFunction, tensor: Node) -> dict[Node, list[Node]]:
    """Returns each statement that reads a tensor, with the expressions that say where."""
    found: dict[Node, list[Node]] = {}
    for statement in kernel.statements:
        for part in statement.expressions:
            if part.kind == "BufferLoad":
                pointer, address = part.buffer.data, part.indices
            elif part.callee == "tvm_access_ptr":
                _type, pointer, *address = part.args
            elif part.callee == "tma_load":
                pointer, _barrier, _to, *address = part.args
            else:
                continue
            if tensor.data.name in map(kernel.function.tensor_name, kernel.roots(pointer)):
                found.setdefault(statement, []).extend(address)
    return found


def _unused_axes(run: LaunchRun, addresses: dict[Node, list[Node]]) -> Iterator[tuple[str, range]]:
    """Yields each grid axis or enclosing loop that no address uses, with its possible lengths."""
    kernel = run.kernel
    nodes = [node for address in addresses.values() for node in address]
    variables = {variable for node in nodes for variable in kernel.variables_in(node)}
    used = {axis for variable, axis in kernel.launched.items() if variable in variables}
    for axis, extent in zip("xyz", run.grid, strict=False):
        if addresses and extent >= _FEWEST_STEPS and f"blockIdx.{axis}" not in used:
            yield f"the block's index along {axis}", range(extent, extent + 1)
    for loop in kernel.statements:
        is_unused = loop.kind == "For" and loop.loop_var not in variables
        if is_unused and not addresses.keys().isdisjoint(loop.statements()):
            trips = run.call.count(loop.extent)
            lengths = range(trips, trips + _MOST_PEELED_TRIPS + 1)
            if trips >= _FEWEST_STEPS:
                yield f"the loop's variable `{loop.loop_var.name}`", lengths


def unset_by_padding(run: LaunchRun, most_steps: int) -> Iterator[Finding]:
    """Yields the reads of unwritten memory that follow when a list of indices ends in -1.

    A kernel that tests an index for that expects such input, and made-up indices never show it.
    """
    call = copy.copy(run.call)
    tensors = call.function.tensors
    names = sorted(_tested_for_padding(run.kernel))
    if not names:
        return
    call.contents = {name: _padded_rows(call.shape_of(tensors[name])) for name in names}
    observations = LaunchRun(call, run.kernel).run(most_steps, may_skip=False, most_blocks=1)
    cause = f"where {' and '.join(f'`{tensors[name].name}`' for name in names)} holds -1"
    for finding in observations.faults.values():
        if finding.code == "uninitialized":
            yield finding._replace(notes=[cause, *finding.notes])


def _padded_rows(shape: list[int]) -> Contents:
    """Returns rows of 0, which is always a valid index, whose second halves are -1."""
    length = shape[-1] if shape else 1
    return lambda cells: numpy.where(cells % length >= (length + 1) // 2, -1.0, 0.0)


def _tested_for_padding(kernel: DeviceFunction) -> set[str]:
    """Returns the inputs whose being -1 decides whether an on-chip buffer is written."""
    names: set[str] = set()
    for branch in (one for one in kernel.statements if one.kind == "IfThenElse"):
        sides = [kernel.written_in(side) for side in branch.nested]
        one_sided = sides[0] ^ sides[1] if len(sides) == 2 else sides[0]
        if one_sided.isdisjoint(kernel.scopes):
            continue
        for part in kernel.parts_of(branch.condition):
            if load := _load_compared_with_padding(kernel, part):
                names.update(map(kernel.function.tensor_name, kernel.roots(load.buffer.data)))
    return names & kernel.function.tensors.keys() - kernel.written_tensors


def _load_compared_with_padding(kernel: DeviceFunction, test: Node) -> Node | None:
    if test.kind not in _MIRRORED:
        return None
    value: Node
    for kind, value, limit in ((test.kind, test.a, test.b), (_MIRRORED[test.kind], test.b, test.a)):
        while value in kernel.definitions or value.kind == "Cast":
            value = kernel.definitions.get(value) or value.value
        is_index = value.kind == "BufferLoad" and value.data_type.is_integer
        if is_index and (kind, constant(limit)) in _TESTS_FOR_PADDING:
            return value
    return None
