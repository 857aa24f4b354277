"""A lowered function: its tensors, tensor maps and launches, and what the text says of each."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tld._protocol.dry_runs import Listing
from tld_compiler.checking.dry_run import terms
from tld_compiler.checking.dry_run.terms import Term, constant, element_of

_ADDRESSING = ("tvm_access_ptr", "address_of", "handle_add_byte_offset", "__ldg")
_READ_ONLY = 1  # as the mask of `tvm_access_ptr`
_LONGEST_PERIOD = 48
_STORES_THROUGH_A_MAP = ("tma_store", "tma_store_scatter4")
_WAYS_TO_WAIT_FOR_A_BLOCK = ("sync_grid", "cluster", "atomic_load", "_ret_elem", "AtomicLoad")


@dataclass(frozen=True)
class TensorMap:
    tensor: str
    is_tiled: bool
    fields: list[Term]  # the driver's arguments, from the data type on, less the address


class Function:
    def __init__(self, listing: Listing) -> None:
        parameters, kernels, host_statements = terms.read(zlib.decompress(listing.graph))
        self.tensors: dict[str, Term] = {p.data.name: p for p in parameters if p.data}
        self.outputs: list[Term] = [parameters[index] for index in listing.outputs]
        self.host_binds: list[Term] = [s for s in host_statements if s.kind == "Bind"]
        self.maps = {
            call.args[1].name: TensorMap(
                call.args[4].name,
                call.args[0].value.endswith("tiled"),
                [*call.args[2:4], *call.args[5:]],
            )
            for call in host_statements
            if call.kind == "Call"
        }
        self.kernels = [DeviceFunction(func, self) for func in kernels]
        self.has_plain_host = listing.has_plain_host
        self.allocations = listing.allocations | {
            name: one.site for name, one in self.tensors.items()
        }

    @cached_property
    def symbols(self) -> list[str]:
        """The sizes that come with a call."""
        extents = [extent for tensor in self.tensors.values() for extent in tensor.shape]
        parts = [part for extent in extents for part in (extent, *extent.expressions)]
        return list(dict.fromkeys(part.name for part in parts if part.kind == "Var"))

    def tensor_name(self, parameter: Term) -> str:
        """Apache TVM names a kernel's pointer after its buffer."""
        if parameter.name in self.maps:
            return self.maps[parameter.name].tensor
        shorter = parameter.name.removesuffix("_ptr")
        return str(parameter.name if parameter.name in self.tensors else shorter)


class DeviceFunction:
    """One launch. Memory goes by its root: the variable of its allocation or parameter."""

    def __init__(self, func: Term, function: Function) -> None:
        self.params: list[Term] = func.params
        self.body: Term = func.body
        self.function = function
        self.statements = list(self.body.statements())
        self.axes: dict[str, Term] = {}  # blockIdx.x and the like: their extents
        self.launched: dict[Term, str] = {}  # the variable of each
        self.definitions: dict[Term, Term] = {}
        self.scopes: dict[Term, str] = {}  # by root; a parameter has none
        self._written: dict[Term, set[Term]] = {}
        for parameter in self.params:
            parameter.is_invariant = True
        for statement in self.statements:
            self._note(statement)

    def _note(self, statement: Term) -> None:
        for inner in statement.nested:
            inner.site = inner.site or statement.site
        if statement.attr_key == "thread_extent":
            self.axes.setdefault(statement.node.thread_tag, statement.value)
            self.launched[statement.node.var] = statement.node.thread_tag
            statement.node.var.is_invariant = True
        elif statement.kind == "Bind":
            statement.var.is_invariant = statement.value.is_invariant
            if self._is_carved(statement.value):
                self.scopes[statement.var] = "shared"
            else:
                self.definitions[statement.var] = statement.value
        elif statement.kind == "DeclBuffer" and statement.data:
            self.definitions[statement.buffer] = statement.data
        elif statement.kind == "AllocBuffer":
            self.scopes[statement.buffer.data] = statement.buffer.data.pointee.storage_scope

    def _is_carved(self, value: Term) -> bool:
        """Whether it is a buffer's place in the one allocation that all shared ones are put in."""
        if value.callee != "handle_add_byte_offset" or constant(value.args[1]) is None:
            return False
        return self.scopes.get(value.args[0], "").startswith("shared")

    @cached_property
    def parts(self) -> list[Term]:
        return [part for one in self.statements for part in (one, *one.expressions)]

    @cached_property
    def callees(self) -> set[str]:
        return {part.callee for part in self.parts} - {""}

    @cached_property
    def orders_its_blocks(self) -> bool:
        """Whether a block may wait for another, so that what they share need be no race."""
        ways = _WAYS_TO_WAIT_FOR_A_BLOCK
        return any(way in callee for callee in self.callees for way in ways)

    @cached_property
    def shared_cell_bits(self) -> int:
        """The narrowest access to shared memory. An MMA's operands move in halves of a word."""
        widths = [16 if any("matrix" in callee for callee in self.callees) else 32]
        for part in self.parts:
            if part.kind in ("BufferLoad", "BufferStore") and self._is_shared(part.buffer.data):
                widths.append(part.buffer.element.bits)
            elif part.callee == "tvm_access_ptr" and self._is_shared(part.args[1]):
                widths.append(element_of(part.args[0].dtype).bits)
        return math.gcd(*widths)

    def _is_shared(self, pointer: Term) -> bool:
        return any(self.scopes.get(root, "").startswith("shared") for root in self.roots(pointer))

    def roots(self, pointer: Term) -> Iterator[Term]:
        if pointer in self.definitions:
            yield from self.roots(self.definitions[pointer])
        elif pointer.kind == "Var":
            if pointer.pointee or pointer.dtype == "handle":
                yield pointer
        elif pointer.callee == "address_of" and pointer.args[0].buffer:
            yield from self.roots(pointer.args[0].buffer.data)
        elif pointer.dtype == "handle":
            yield from (root for operand in pointer.operands for root in self.roots(operand))

    def written_in(self, statement: Term) -> set[Term]:
        """The roots of all that it may write."""
        if statement not in self._written:
            inner = (self.written_in(nested) for nested in statement.nested)
            self._written[statement] = self._written_by(statement).union(*inner)
        return self._written[statement]

    def _written_by(self, statement: Term) -> set[Term]:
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

    @cached_property
    def written_tensors(self) -> set[str]:
        roots = self.written_in(self.body) - self.scopes.keys()
        return {self.function.tensor_name(root) for root in roots}

    def variables_in(self, term: Term) -> set[Term]:
        found = {part for part in (term, *term.expressions) if part.kind == "Var"}
        defined = (self.variables_in(self.definitions[v]) for v in found & self.definitions.keys())
        return found.union(*defined)

    @cached_property
    def period(self) -> int:
        """After how many trips the pipelines are in the same stage and phase again."""
        loops = {loop.loop_var for loop in self.statements if self.is_repetitive(loop)}
        period = 2
        for part in self.parts:
            if (cycle := _cycle(part)) and not loops.isdisjoint(self.variables_in(part)):
                longer = math.lcm(period, cycle)
                period = longer if longer <= _LONGEST_PERIOD and cycle <= 16 else period
        return period

    def is_repetitive(self, loop: Term) -> bool:
        """Whether its trips go over the same registers and shared memory again and again."""
        if loop.kind != "For":
            return False
        if loop.is_repetitive is None:
            parts = [part for one in loop.statements() for part in (one, *one.expressions)]
            indices = [index for part in parts for index in self._on_chip_indices(part)]
            loop.is_repetitive = not any(self._grows(index, loop.loop_var) for index in indices)
        return bool(loop.is_repetitive)

    def _on_chip_indices(self, part: Term) -> list[Term]:
        if part.kind in ("BufferLoad", "BufferStore"):
            pointer, indices = part.buffer.data, part.indices
        elif part.callee == "tvm_access_ptr":
            pointer, indices = part.args[1], [part.args[2]]
        else:
            return part.args if "mma" in part.callee else []
        return indices if not self.scopes.keys().isdisjoint(self.roots(pointer)) else []

    def _grows(self, term: Term, variable: Term) -> bool:
        if term in self.definitions:
            return self._grows(self.definitions[term], variable)
        if 0 < _cycle(term) <= 16 or term.kind == "BufferLoad":
            return False
        return term is variable or any(self._grows(part, variable) for part in term.operands)


def _cycle(term: Term) -> int:
    """The period of `k % n`, `k // m % n` and their forms with bits. 0 for any other term."""
    if term.kind in ("FloorMod", "Mod"):
        inner, length = term.a, constant(term.b) or 0
    elif term.callee == "bitwise_and":
        inner, length = term.args[0], (constant(term.args[1]) or -1) + 1
    else:
        return 0
    if inner.kind in ("FloorDiv", "Div"):
        return length * (constant(inner.b) or 1)
    return length << (constant(inner.args[1]) or 0) if inner.callee == "shift_right" else length
