"""One call of a function: its sizes, and what each launch is given."""

import math
from collections.abc import Iterator
from typing import cast

import numpy

from tld._protocol.model import Finding
from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate
from tld_compiler.checking.dry_run.machine.crews import NOWHERE, Crew, Pointer
from tld_compiler.checking.dry_run.machine.memories import GlobalMemory
from tld_compiler.checking.dry_run.models.copies import BoxMap
from tld_compiler.checking.dry_run.program import DeviceFunction, Function, TensorMap
from tld_compiler.checking.dry_run.terms import Term
from tld_compiler.checking.dry_run.values import Value

_SAMPLED_SIZES = (389, 1024, 64, 8, 1)  # the first that the kernel's assumptions allow
_MADE_UP_INTEGER, _MADE_UP_FLOAT = numpy.float64(300), numpy.float64(0.7)
_TMA_ALIGNMENT = 16
_TMA_TYPE_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32)


class _Host:
    """Stands in for a crew, for expressions of sizes alone."""

    def __init__(self, variables: dict[Term, Value]) -> None:
        self.variables = variables
        self.invariants: dict[Term, Value] = {}


class HostCall:
    def __init__(self, function: Function, given: dict[str, int]) -> None:
        self.function = function
        self.sampled = [name for name in function.symbols if name not in given]
        for size in _SAMPLED_SIZES:
            self.sizes: dict[str, Value] = dict.fromkeys(self.sampled, size) | given
            self._fill_in_strides()
            if all(map(self._may_hold, self._assumptions())):
                break
        for bind in function.host_binds:
            if bind.var.name not in self.sizes and self._rests_on_sizes(bind.value):
                self.sizes[bind.var.name] = self.value(bind.value)

    def value(self, term: Term) -> Value:
        """Variables go by name here, since the host and each launch have their own."""
        named = (part for part in (term, *term.expressions) if part.kind == "Var")
        return evaluate(cast(Crew, _Host({one: self._scalar(one) for one in named})), term)

    def count(self, term: Term) -> int:
        return int(values.as_integers(self.value(term)))

    def shape_of(self, tensor: Term) -> list[int]:
        return [self.count(extent) for extent in tensor.shape]

    def size_of(self, tensor: Term) -> int:
        shape = self.shape_of(tensor)
        if not tensor.strides:
            return math.prod(shape)
        pairs = zip(shape, tensor.strides, strict=True)
        return 1 + sum((extent - 1) * self.count(stride) for extent, stride in pairs)

    def arguments(self, kernel: DeviceFunction, warps: int) -> dict[Term, Value]:
        """With fresh memory. An output is empty unless an earlier launch may have written it."""
        earlier = self.function.kernels[: self.function.kernels.index(kernel)]
        filled = {name for launch in earlier for name in launch.written_tensors}
        is_plain = self.function.has_plain_host and not kernel.orders_its_blocks
        pointers = {}
        for name, tensor in self.function.tensors.items():
            shape, size = self.shape_of(tensor), self.size_of(tensor)
            memory = GlobalMemory(tensor.name, tensor.element, shape, size, warps)
            memory.is_followed = name in kernel.written_tensors
            memory.is_output = is_plain and tensor in self.function.outputs and name not in filled
            pointers[name] = Pointer(memory, 0, tensor.name, tensor.element.bits)
        given: dict[Term, Value] = {}
        for parameter in kernel.params:
            tensor_at = pointers.get(self.function.tensor_name(parameter), NOWHERE)
            if tensor_map := self.function.maps.get(parameter.name):
                given[parameter] = self._box_map(tensor_map, tensor_at)
            else:
                given[parameter] = (
                    tensor_at if parameter.dtype == "handle" else self._scalar(parameter)
                )
        return given

    def refused_maps(self) -> Iterator[Finding]:
        """The driver checks these at each call."""
        for name, tensor_map in self.function.maps.items():
            pitches = self._box_map(tensor_map, NOWHERE).pitches[1:]
            is_real = not self.sampled and all(
                values.is_known(self.value(f)) for f in tensor_map.fields
            )
            if is_real and (pitch := next((p for p in pitches if p % _TMA_ALIGNMENT), 0)):
                sizes = ", ".join(f"{one}={self.sizes[one]}" for one in self.function.symbols)
                notes = [f"in a call with {sizes}"] if sizes else []
                notes.append("help: pad the rows, or pass `disable_tma=True` to this copy")
                yield Finding(
                    "tma-pitch",
                    f"TMA will refuse `{tensor_map.tensor}`: its rows have a stride of {pitch} "
                    f"bytes, which is no multiple of {_TMA_ALIGNMENT} bytes",
                    "warning",
                    self._first_copy_through(name),
                    notes=notes,
                )

    def _first_copy_through(self, tensor_map: str) -> int:
        statements = (one for kernel in self.function.kernels for one in kernel.statements)
        copies = (
            one
            for one in statements
            if one.kind == "Evaluate" and one.value.callee.startswith("tma_")
        )
        return next(
            (one.site for one in copies if one.value.args and one.value.args[0].name == tensor_map),
            0,
        )

    def _box_map(self, tensor_map: TensorMap, tensor: Pointer) -> BoxMap:
        kind, rank, *numbers = map(self.count, tensor_map.fields)
        extents, pitches = numbers[:rank], numbers[rank : 2 * rank]
        box = numbers[2 * rank : 3 * rank] if tensor_map.is_tiled else numbers[-6:-4]
        is_plain = kind < len(_TMA_TYPE_BITS) and tensor_map.is_tiled
        bits = _TMA_TYPE_BITS[kind] if kind < len(_TMA_TYPE_BITS) else 4
        is_plain = is_plain and (tensor.memory is None or tensor.memory.cell_bits == bits)
        return BoxMap(tensor, bits, extents, pitches, box, numbers[-3] & 3, is_plain)

    def _scalar(self, variable: Term) -> Value:
        made_up = _MADE_UP_INTEGER if variable.element.is_integer else _MADE_UP_FLOAT
        return self.sizes.get(variable.name, made_up)

    def _fill_in_strides(self) -> None:
        """Those that no call has stated are those of a contiguous tensor."""
        for tensor in self.function.tensors.values():
            shape = self.shape_of(tensor)
            for axis, stride in enumerate(tensor.strides or []):
                if stride.kind == "Var" and stride.name not in self.function.symbols:
                    self.sizes.setdefault(stride.name, math.prod(shape[axis + 1 :]))

    def _assumptions(self) -> list[Term]:
        statements = (one for kernel in self.function.kernels for one in kernel.statements)
        return [
            one.node
            for one in statements
            if one.attr_key == "tl.assume" and isinstance(one.node, Term)
        ]

    def _may_hold(self, condition: Term) -> bool:
        return not self._rests_on_sizes(condition) or bool(self.value(condition))

    def _rests_on_sizes(self, term: Term) -> bool:
        return all(
            part.kind not in ("BufferLoad", "Call")
            and (part.kind != "Var" or part.name in self.sizes)
            for part in (term, *term.expressions)
        )
