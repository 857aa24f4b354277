"""Describes a lowered function: its tensors, tensor maps and launches, and static facts of each."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tld._protocol.dry_runs import Listing
from tld_compiler.checking.dry_run import tir
from tld_compiler.checking.dry_run.tir import Node, constant, parse_data_type

_ADDRESSING = ("tvm_access_ptr", "address_of", "handle_add_byte_offset", "__ldg")
_READ_ONLY = 1  # as the mask of `tvm_access_ptr`
_LONGEST_PERIOD = 48
_STORES_THROUGH_A_MAP = ("tma_store", "tma_store_scatter4")
_ORDERING_BLOCKS = ("sync_grid", "cluster", "atomic_load", "_ret_elem", "AtomicLoad")


@dataclass(frozen=True)
class TensorMapCall:
    """A host call that creates a TMA tensor map, with its arguments not yet evaluated."""

    tensor: str
    is_tiled: bool
    fields: list[Node]  # the driver's arguments from the data type on, without the address


class Function:
    """A lowered function, read from its listing."""

    def __init__(self, listing: Listing) -> None:
        parameters, kernels, host_statements = tir.read(zlib.decompress(listing.graph))
        self.tensors: dict[str, Node] = {p.data.name: p for p in parameters if p.data}
        self.outputs: list[Node] = [parameters[index] for index in listing.outputs]
        self.host_binds: list[Node] = [s for s in host_statements if s.kind == "Bind"]
        self.maps: dict[str, TensorMapCall] = {}
        for call in (one for one in host_statements if one.kind == "Call"):
            creator, variable, data_type, rank, address, *layout = call.args
            is_tiled = creator.value.endswith("tiled")
            self.maps[variable.name] = TensorMapCall(
                address.name, is_tiled, [data_type, rank, *layout]
            )
        self.kernels = [DeviceFunction(func, self) for func in kernels]
        self.has_plain_host = listing.has_plain_host
        self.grouped_sites = set(listing.grouped_sites)
        self.annotated_layouts = set(listing.annotated_layouts)
        self.allocations = listing.allocations | {
            name: one.site for name, one in self.tensors.items()
        }

    @cached_property
    def symbols(self) -> list[str]:
        """Returns the names of the dynamic sizes in the tensors' shapes."""
        extents = [extent for tensor in self.tensors.values() for extent in tensor.shape]
        parts = [part for extent in extents for part in (extent, *extent.expressions)]
        return list(dict.fromkeys(part.name for part in parts if part.kind == "Var"))

    def tensor_name(self, parameter: Node) -> str:
        """Returns the name of the tensor that a kernel's pointer or tensor map parameter refers to.

        Apache TVM names such a pointer after its buffer, with the suffix `_ptr`.
        """
        if parameter.name in self.maps:
            return self.maps[parameter.name].tensor
        shorter = parameter.name.removesuffix("_ptr")
        return str(parameter.name if parameter.name in self.tensors else shorter)


class DeviceFunction:
    """The device code of one launch.

    Memory is identified by its root, which is the variable of its allocation or parameter.
    """

    def __init__(self, func: Node, function: Function) -> None:
        self.params: list[Node] = func.params
        self.body: Node = func.body
        self.function = function
        self.statements = list(self.body.statements())
        self.axes: dict[str, Node] = {}  # the extents of blockIdx.x and the like
        self.launched: dict[Node, str] = {}  # the axis that each variable is bound to
        self.blocks_per_sm = 1  # of its launch bounds
        self.definitions: dict[Node, Node] = {}
        self.scopes: dict[Node, str] = {}  # by root; a parameter has none
        self._written: dict[Node, set[Node]] = {}
        self._used: dict[Node, set[Node]] = {}
        for parameter in self.params:
            parameter.is_invariant = True
        for statement in self.statements:
            self._note(statement)

    def _note(self, statement: Node) -> None:
        """Records what a statement defines, and gives its site to nested ones that have none."""
        for inner in statement.nested:
            inner.site = inner.site or statement.site
        if statement.attr_key == "thread_extent":
            self.axes.setdefault(statement.node.thread_tag, statement.value)
            self.launched[statement.node.var] = statement.node.thread_tag
            statement.node.var.is_invariant = True
        elif statement.attr_key == "tl.min_blocks_per_sm":
            self.blocks_per_sm = constant(statement.value) or 1
        elif statement.kind == "Bind":
            statement.var.is_invariant = statement.value.is_invariant
            if self._is_merged_buffer(statement.value):
                self.scopes[statement.var] = "shared"
            else:
                self.definitions[statement.var] = statement.value
        elif statement.kind == "DeclBuffer" and statement.data:
            self.definitions[statement.buffer] = statement.data
        elif statement.kind == "AllocBuffer":
            self.scopes[statement.buffer.data] = statement.buffer.data.pointee.storage_scope

    def _is_merged_buffer(self, value: Node) -> bool:
        """Returns whether a value is a buffer's place in the merged allocation of shared memory."""
        if value.callee != "handle_add_byte_offset" or constant(value.args[1]) is None:
            return False
        return self.scopes.get(value.args[0], "").startswith("shared")

    @cached_property
    def parts(self) -> list[Node]:
        """Returns every statement and expression."""
        return [part for one in self.statements for part in (one, *one.expressions)]

    @cached_property
    def callees(self) -> set[str]:
        return {part.callee for part in self.parts} - {""}

    @cached_property
    def has_fence(self) -> bool:
        """Returns whether a fence may give a relaxed operation the effect of an ordered one."""
        return any(callee.startswith("__threadfence") for callee in self.callees)

    @cached_property
    def orders_its_blocks(self) -> bool:
        """Returns whether a block may wait for another, so that shared accesses need not race."""
        ways = _ORDERING_BLOCKS
        return any(way in callee for callee in self.callees for way in ways)

    @cached_property
    def may_spin(self) -> bool:
        """Returns whether a thread may stay in one place until another block has done something."""
        has_loop = any(statement.kind == "While" for statement in self.statements)
        return has_loop or any("sync_grid" in one or "cluster" in one for one in self.callees)

    @cached_property
    def shared_cell_bits(self) -> int:
        """Returns the width of the narrowest access to shared memory.

        `ldmatrix` and `stmatrix` move 16-bit elements.
        """
        widths = [16 if any("matrix" in callee for callee in self.callees) else 32]
        for part in self.parts:
            if part.kind in ("BufferLoad", "BufferStore") and self._is_shared(part.buffer.data):
                widths.append(part.buffer.data_type.bits)
            elif part.callee == "tvm_access_ptr" and self._is_shared(part.args[1]):
                widths.append(parse_data_type(part.args[0].dtype).bits)
        return math.gcd(*widths)

    def _is_shared(self, pointer: Node) -> bool:
        return any(self.scopes.get(root, "").startswith("shared") for root in self.roots(pointer))

    def roots(self, pointer: Node) -> Iterator[Node]:
        """Yields the allocations and parameters that a pointer may point into."""
        if pointer in self.definitions:
            yield from self.roots(self.definitions[pointer])
        elif pointer.kind == "Var":
            if pointer.pointee or pointer.dtype == "handle":
                yield pointer
        elif pointer.callee == "address_of" and pointer.args[0].buffer:
            yield from self.roots(pointer.args[0].buffer.data)
        elif pointer.dtype == "handle":
            yield from (root for operand in pointer.operands for root in self.roots(operand))

    def written_in(self, statement: Node) -> set[Node]:
        """Returns the roots of all memory that a statement or its body may write."""
        if statement not in self._written:
            inner = (self.written_in(nested) for nested in statement.nested)
            self._written[statement] = self._written_by(statement).union(*inner)
        return self._written[statement]

    def _written_by(self, statement: Node) -> set[Node]:
        found = set(self.roots(statement.buffer.data) if statement.kind == "BufferStore" else ())
        for call in statement.expressions:
            if call.kind == "Call" and call.callee not in _ADDRESSING:
                for argument in call.args:
                    is_read = argument.callee == "tvm_access_ptr" and (
                        constant(argument.args[4]) == _READ_ONLY and not call.is_extern
                    )
                    if argument.kind == "Var" and argument.name in self.function.maps:
                        is_read = call.callee not in _STORES_THROUGH_A_MAP
                    if not is_read and (argument.dtype == "handle" or argument.pointee):
                        found.update(self.roots(argument))
        return found

    def used_in(self, statement: Node) -> set[Node]:
        """Returns the roots of all memory that a statement or its body may read or write."""
        if statement not in self._used:
            parts = (statement, *statement.expressions)
            pointers = (
                part.buffer.data if part.indices and part.buffer else part for part in parts
            )
            own = {root for one in pointers if one.kind == "Var" for root in self.roots(one)}
            self._used[statement] = own.union(*map(self.used_in, statement.nested))
        return self._used[statement]

    @cached_property
    def used_tensors(self) -> set[str]:
        roots = self.used_in(self.body) - self.scopes.keys()
        return {self.function.tensor_name(root) for root in roots}

    @cached_property
    def counter_tensors(self) -> set[str]:
        """Returns the tensors to which an atomic adds and gets the earlier value back."""
        counters = (part.args[0] for part in self.parts if part.callee == "atomic_add_ret_elem_op")
        return {self.function.tensor_name(root) for one in counters for root in self.roots(one)}

    @cached_property
    def written_tensors(self) -> set[str]:
        roots = self.written_in(self.body) - self.scopes.keys()
        return {self.function.tensor_name(root) for root in roots}

    def parts_of(self, node: Node) -> Iterator[Node]:
        """Yields an expression's parts, and those of the definitions of its variables."""
        seen, pending = {node}, [node]
        while pending:
            yield (part := pending.pop())
            inner = [self.definitions[part]] if part in self.definitions else part.operands
            pending += [one for one in inner if one not in seen]
            seen.update(inner)

    def variables_in(self, node: Node) -> set[Node]:
        """Returns the variables that an expression uses, directly or through their definitions."""
        return {part for part in self.parts_of(node) if part.kind == "Var"}

    @cached_property
    def period(self) -> int:
        """Returns after how many trips all pipelines are in the same stage and phase again."""
        loops = {loop.loop_var for loop in self.statements if self.is_repetitive(loop)}
        period = 2
        for part in self.parts:
            if (cycle := _cycle(part)) and not loops.isdisjoint(self.variables_in(part)):
                longer = math.lcm(period, cycle)
                period = longer if longer <= _LONGEST_PERIOD and cycle <= 16 else period
        return period

    def is_repetitive(self, loop: Node) -> bool:
        """Returns whether a loop's trips reuse the same registers and shared memory."""
        if loop.kind != "For":
            return False
        if loop.is_repetitive is None:
            parts = [part for one in loop.statements() for part in (one, *one.expressions)]
            indices = [index for part in parts for index in self._on_chip_indices(part)]
            loop.is_repetitive = not any(self._grows(index, loop.loop_var) for index in indices)
        return bool(loop.is_repetitive)

    def _on_chip_indices(self, part: Node) -> list[Node]:
        """Returns the indices with which a node accesses registers or shared memory."""
        if part.kind in ("BufferLoad", "BufferStore"):
            pointer, indices = part.buffer.data, part.indices
        elif part.callee == "tvm_access_ptr":
            pointer, indices = part.args[1], [part.args[2]]
        else:
            return part.args if "mma" in part.callee else []
        return indices if not self.scopes.keys().isdisjoint(self.roots(pointer)) else []

    def _grows(self, node: Node, variable: Node) -> bool:
        """Returns whether an index keeps growing with a loop variable, instead of cycling."""
        if node in self.definitions:
            return self._grows(self.definitions[node], variable)
        if 0 < _cycle(node) <= 16 or node.kind == "BufferLoad":
            return False
        return node is variable or any(self._grows(part, variable) for part in node.operands)


def _cycle(node: Node) -> int:
    """Returns the period of `k % n`, `k // m % n` or their bitwise forms, or else 0."""
    if node.kind in ("FloorMod", "Mod"):
        inner, length = node.a, constant(node.b) or 0
    elif node.callee == "bitwise_and":
        inner, length = node.args[0], (constant(node.args[1]) or -1) + 1
    else:
        return 0
    if inner.kind in ("FloorDiv", "Div"):
        return length * (constant(inner.b) or 1)
    return length << (constant(inner.args[1]) or 0) if inner.callee == "shift_right" else length
