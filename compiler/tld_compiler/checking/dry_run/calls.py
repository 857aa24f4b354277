"""Evaluates the host's side of one call: the dynamic sizes, and the arguments of each launch."""

import math
from collections.abc import Iterator
from typing import cast

import numpy

from tld._protocol.model import Finding
from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate
from tld_compiler.checking.dry_run.machine.memories import Contents, GlobalMemory
from tld_compiler.checking.dry_run.machine.warp_sets import NOWHERE, Pointer, WarpSet
from tld_compiler.checking.dry_run.models.copies import TensorMap
from tld_compiler.checking.dry_run.program import DeviceFunction, Function, TensorMapCall
from tld_compiler.checking.dry_run.tir import Node
from tld_compiler.checking.dry_run.values import Value

_SAMPLED_SIZES = (389, 1024, 64, 8, 1)  # the first that the kernel's assumptions allow
_MADE_UP_INTEGER, _MADE_UP_FLOAT = numpy.float64(300), numpy.float64(0.7)
_TMA_ALIGNMENT = 16
_TMA_TYPE_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32)  # by `CUtensorMapDataType`


class _Host:
    """A stand-in for a warp set, which is enough to evaluate expressions of sizes."""

    def __init__(self, variables: dict[Node, Value]) -> None:
        self.variables = variables
        self.invariants: dict[Node, Value] = {}


class HostCall:
    """One call of a lowered function. Sizes that no real call has given are sampled."""

    def __init__(
        self, function: Function, given: dict[str, int], integers: dict[str, list[int]]
    ) -> None:
        self.function = function
        self.sampled = [name for name in function.symbols if name not in given]
        for size in _SAMPLED_SIZES:
            self.sizes: dict[str, Value] = dict.fromkeys(self.sampled, size) | given
            self._fill_in_strides()
            if all(map(self._may_hold, self._assumptions())):
                break
        for bind in function.host_binds:
            if bind.var.name not in self.sizes and self.depends_only_on_sizes(bind.value):
                self.sizes[bind.var.name] = self.value(bind.value)
        # The tensors whose values are known, each as a function from its cells to their values.
        self.contents: dict[str, Contents] = {
            name: numpy.array(integers[tensor.name], float).take
            for name, tensor in function.tensors.items()
            if tensor.name in integers and self._can_use(tensor, len(integers[tensor.name]))
        }

    def with_odd_size(self, given: dict[str, int]) -> "HostCall | None":
        """Returns this call with one even size reduced by 1, if the kernel's assumptions allow.

        Round sizes hide a dropped tail. Sizes are often related in ways that the kernel does not
        state, so only the largest changes, with all that equal it. A tensor's last axis is changed
        only if no other is dynamic, since callers tend to keep rows aligned.
        """
        shapes = [tensor.shape for tensor in self.function.tensors.values()]
        widths = {shape[-1].name for shape in shapes if len(shape) > 1 and shape[-1].kind == "Var"}
        known = [name for name in self.function.symbols if name in given]
        free = [name for name in known if name not in widths] or known
        largest = max((given[name] for name in free), default=0)
        if self.sampled or largest < 2 or largest % 2:
            return None
        odd = {name: size - 1 if size == largest else size for name, size in given.items()}
        call = HostCall(self.function, odd, {})
        return call if all(map(call._may_hold, call._assumptions())) else None

    def value(self, node: Node) -> Value:
        """Evaluates an expression of sizes.

        Variables are matched by name, since the host and each launch have their own copies.
        """
        named = (part for part in (node, *node.expressions) if part.kind == "Var")
        return evaluate(cast(WarpSet, _Host({one: self._scalar(one) for one in named})), node)

    def count(self, node: Node) -> int:
        return int(values.as_integers(self.value(node)))

    def shape_of(self, tensor: Node) -> list[int]:
        return [self.count(extent) for extent in tensor.shape]

    def size_of(self, tensor: Node) -> int:
        """Returns how many elements a tensor spans, with the gaps that its strides leave."""
        shape = self.shape_of(tensor)
        if not tensor.strides:
            return math.prod(shape)
        pairs = zip(shape, tensor.strides, strict=True)
        return 1 + sum((extent - 1) * self.count(stride) for extent, stride in pairs)

    def arguments(self, kernel: DeviceFunction, warps: int) -> dict[Node, Value]:
        """Returns the values of a launch's parameters, with fresh memory for each tensor.

        An output starts uninitialized unless an earlier launch may have written it.
        """
        earlier = self.function.kernels[: self.function.kernels.index(kernel)]
        filled = {name for launch in earlier for name in launch.written_tensors}
        is_plain = self.function.has_plain_host and not kernel.orders_its_blocks
        pointers = {}
        for name, tensor in self.function.tensors.items():
            shape, size = self.shape_of(tensor), self.size_of(tensor)
            memory = GlobalMemory(tensor.name, tensor.data_type, shape, size, warps)
            memory.is_followed = name in kernel.written_tensors
            memory.is_output = is_plain and tensor in self.function.outputs and name not in filled
            memory.contents = None if name in filled else self.contents.get(name)
            pointers[name] = Pointer(memory, 0, tensor.name, tensor.data_type.bits)
        given: dict[Node, Value] = {}
        for parameter in kernel.params:
            tensor_at = pointers.get(self.function.tensor_name(parameter), NOWHERE)
            if tensor_map := self.function.maps.get(parameter.name):
                given[parameter] = self._tensor_map(tensor_map, tensor_at)
            else:
                given[parameter] = (
                    tensor_at if parameter.dtype == "handle" else self._scalar(parameter)
                )
        return given

    def refused_maps(self) -> Iterator[Finding]:
        """Yields a warning for each tensor map whose row pitch the driver would refuse."""
        for name, tensor_map in self.function.maps.items():
            pitches = self._tensor_map(tensor_map, NOWHERE).pitches[1:]
            is_real = not self.sampled and all(
                values.is_exact(self.value(f)) for f in tensor_map.fields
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
        """Returns the site of the first TMA copy that uses a tensor map, or 0."""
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

    def _tensor_map(self, tensor_map: TensorMapCall, tensor: Pointer) -> TensorMap:
        """Evaluates the arguments of `cuTensorMapEncodeTiled` or `cuTensorMapEncodeIm2col`."""
        kind, rank, *numbers, _interleave, swizzle, _l2_promotion, _fill = map(
            self.count, tensor_map.fields
        )
        extents, pitches, box = (numbers[start : start + rank] for start in (0, rank, 2 * rank))
        if not tensor_map.is_tiled:
            *_, pixels, channels = numbers
            box = [pixels, channels]
        is_plain = kind < len(_TMA_TYPE_BITS) and tensor_map.is_tiled
        bits = _TMA_TYPE_BITS[kind] if kind < len(_TMA_TYPE_BITS) else 4
        is_plain = is_plain and (tensor.memory is None or tensor.memory.cell_bits == bits)
        return TensorMap(tensor, bits, extents, pitches, box, swizzle & 3, is_plain)

    def _can_use(self, tensor: Node, count: int) -> bool:
        """Returns whether the dry run can take the `count` values that a call has given a tensor.

        Blocks that are not run may change one that is written, which only a counter can bear.
        """
        for kernel in self.function.kernels:
            is_counter = tensor.data.name in kernel.counter_tensors and not kernel.may_spin
            if tensor.data.name in kernel.written_tensors and not is_counter:
                return False
        is_dense = self.size_of(tensor) == math.prod(self.shape_of(tensor)) == count
        is_plain = tensor.data_type.bits >= 8 and tensor.data_type.lanes == 1
        return is_dense and is_plain and not self.sampled and self.function.has_plain_host

    def _scalar(self, variable: Node) -> Value:
        made_up = _MADE_UP_INTEGER if variable.data_type.is_integer else _MADE_UP_FLOAT
        return self.sizes.get(variable.name, made_up)

    def _fill_in_strides(self) -> None:
        """Gives each unstated dynamic stride the value that it has in a contiguous tensor."""
        for tensor in self.function.tensors.values():
            shape = self.shape_of(tensor)
            for axis, stride in enumerate(tensor.strides or []):
                if stride.kind == "Var" and stride.name not in self.function.symbols:
                    self.sizes.setdefault(stride.name, math.prod(shape[axis + 1 :]))

    def _assumptions(self) -> list[Node]:
        statements = (one for kernel in self.function.kernels for one in kernel.statements)
        return [
            one.node
            for one in statements
            if one.attr_key == "tl.assume" and isinstance(one.node, Node)
        ]

    def _may_hold(self, condition: Node) -> bool:
        return not self.depends_only_on_sizes(condition) or bool(self.value(condition))

    def depends_only_on_sizes(self, node: Node) -> bool:
        """Returns whether an expression can be computed from the sizes alone."""
        return all(
            part.kind not in ("BufferLoad", "Call")
            and (part.kind != "Var" or part.name in self.sizes)
            for part in (node, *node.expressions)
        )
