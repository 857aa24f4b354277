"""Works out which elements of a tensor a whole launch writes, or reads.

This covers every block and every trip, but evaluates only the addresses in that tensor: the grid
and each loop become an axis of an array. A condition that depends on data is taken to hold.
"""

import math

import numpy

from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate
from tld_compiler.checking.dry_run.launches import LaunchRun
from tld_compiler.checking.dry_run.machine.clocks import Clocks
from tld_compiler.checking.dry_run.machine.observations import Observations
from tld_compiler.checking.dry_run.machine.warp_sets import WarpSet
from tld_compiler.checking.dry_run.models.copies import TensorMap
from tld_compiler.checking.dry_run.program import DeviceFunction
from tld_compiler.checking.dry_run.tir import Node
from tld_compiler.checking.dry_run.values import Value

BATCH_ELEMENTS = 1 << 20
_MOST_ELEMENTS = 1 << 26
_GRID_AXIS = 6  # counted from the end, which leaves axes for lanes, threads and a TMA box


class CannotFollow(Exception):
    """Raised when it cannot be worked out which elements are accessed."""


class Footprint:
    """The elements of one tensor that some launches access. Raises CannotFollow."""

    def __init__(self, tensor: Node, runs: list[LaunchRun]) -> None:
        call = runs[0].call
        size = call.size_of(tensor)
        if size > _MOST_ELEMENTS or len(call.sampled) > 1 or not call.function.has_plain_host:
            raise CannotFollow
        self.marked = numpy.zeros(size, bool)
        self.site = 0  # of the last access
        self._tensor = tensor
        self._roots: set[Node] = set()
        self._spent = 0
        self._largest = 0
        for run in runs:
            self._mark_launch(run)

    def first_unmarked(self, shape: list[int]) -> str:
        """Returns the first element that is not accessed, as in `x[3, 0]`."""
        index = numpy.unravel_index(int(self.marked.argmin()), shape)
        return f"{self._tensor.name}[{', '.join(map(str, index))}]"

    def _roots_in(self, kernel: DeviceFunction, statement: Node) -> set[Node]:
        """Returns the memory that a statement or its body accesses in the way that counts."""
        raise NotImplementedError

    def _mark(self, warp_set: WarpSet, statement: Node, mask: Value) -> None:
        """Marks what a statement accesses itself, without its body."""
        raise NotImplementedError

    def _mark_launch(self, run: LaunchRun) -> None:
        """Marks what all blocks of a launch access, a batch of blocks at a time."""
        given, total = run.call.arguments(run.kernel, run.warps), math.prod(run.grid)
        if not run.has_exact_extents():
            raise CannotFollow
        block = run.block((), Clocks(1, []), Observations())
        name_of = run.call.function.tensor_name
        self._roots = {one for one in given if name_of(one) == self._tensor.data.name}
        done, count = 0, 1
        while done < total:
            places = numpy.unravel_index(numpy.arange(done, min(done + count, total)), run.grid)
            index = [place.reshape(-1, *[1] * (_GRID_AXIS - 1)) for place in places]
            warp_set = run.warp_set(block, list(range(run.warps)), given, index)
            self._largest = 1
            self._walk(warp_set, run.kernel.body, True, _GRID_AXIS)
            done, count = done + count, max(count * BATCH_ELEMENTS // self._largest, 1)
            count = min(count, 16 * done)

    def _walk(self, warp_set: WarpSet, statement: Node, mask: Value, axes: int) -> None:
        """Marks the accesses in a statement. Each loop adds a NumPy axis to the `axes` in use."""
        if statement.kind == "Bind" and statement.var.dtype != "handle":
            warp_set.variables[statement.var] = _index(warp_set, statement.value)
        if self._roots.isdisjoint(self._roots_in(warp_set.block.kernel, statement)):
            return
        self._mark(warp_set, statement, mask)
        if statement.kind == "For":
            first, extent = _exact(warp_set, statement.min), _exact(warp_set, statement.extent)
            step = 1 if statement.step is None else _exact(warp_set, statement.step)
            count = max(int(numpy.max(-(-extent // step))), 0)
            self._spend(count)
            offsets = numpy.arange(count).reshape(-1, *[1] * axes) * step
            warp_set.variables[statement.loop_var] = first + offsets
            is_even = values.is_uniform(extent)
            self._walk(
                warp_set, statement.body, mask if is_even else mask & (offsets < extent), axes + 1
            )
        elif statement.kind == "IfThenElse":
            condition = _index(warp_set, statement.condition)
            for body, holds in ((statement.then_case, True), (statement.else_case, False)):
                if body is not None:
                    may_hold = (condition != 0) == holds if values.is_exact(condition) else True
                    self._walk(warp_set, body, mask & may_hold, axes)
        else:
            for inner in statement.nested:
                self._walk(warp_set, inner, mask, axes)

    def _mark_cells(self, cells: Value, mask: Value) -> None:
        self._spend(numpy.broadcast(cells, mask).size)
        is_inside = (cells >= 0) & (cells < len(self.marked))
        cells, mask = numpy.broadcast_arrays(cells, mask & is_inside)
        self.marked[cells[mask]] = True

    def _mark_boxes(
        self, warp_set: WarpSet, tensor_map: Node, coordinates: list[Node], mask: Value
    ) -> None:
        box = warp_set.variables.get(tensor_map)
        if not isinstance(box, TensorMap) or not box.is_tiled:
            raise CannotFollow
        corner = [_exact(warp_set, one) for one in coordinates[: len(box.box)]]
        self._spend(numpy.broadcast(mask, *corner).size)
        mask, *corner = numpy.broadcast_arrays(mask, *corner)
        for start in set(zip(*(along[mask].tolist() for along in corner), strict=True)):
            cells, inside = box.cells(list(start))
            self._spend(cells.size)
            self.marked[cells[inside]] = True

    def _spend(self, elements: int) -> None:
        """Counts the elements of one array against the limits on time and memory."""
        self._largest, self._spent = max(self._largest, elements), self._spent + elements
        if self._spent > 2 * _MOST_ELEMENTS or elements > 16 * BATCH_ELEMENTS:
            raise CannotFollow


class Writes(Footprint):
    """The elements that are written."""

    def _roots_in(self, kernel: DeviceFunction, statement: Node) -> set[Node]:
        return kernel.written_in(statement)

    def _mark(self, warp_set: WarpSet, statement: Node, mask: Value) -> None:
        if statement.kind in ("For", "IfThenElse", "SeqStmt", "AttrStmt"):
            return
        self.site = statement.site
        is_alike = statement.buffer and statement.buffer.data_type == self._tensor.data_type
        if statement.kind == "BufferStore" and is_alike and len(statement.indices) == 1:
            self._mark_cells(_exact(warp_set, statement.indices[0]), mask)
        elif statement.kind == "Evaluate" and statement.value.callee == "tma_store":
            tensor_map, _source, *coordinates = statement.value.args
            self._mark_boxes(warp_set, tensor_map, coordinates, mask)
        else:
            raise CannotFollow


class Reads(Footprint):
    """The elements that may be read, of a tensor that nothing writes."""

    def _roots_in(self, kernel: DeviceFunction, statement: Node) -> set[Node]:
        return kernel.used_in(statement)

    def _mark(self, warp_set: WarpSet, statement: Node, mask: Value) -> None:
        if statement.kind == "While":
            raise CannotFollow
        kernel = warp_set.block.kernel
        for part in statement.expressions:
            if part.kind == "BufferLoad" and self._roots & set(kernel.roots(part.buffer.data)):
                if part.buffer.data_type != self._tensor.data_type or len(part.indices) != 1:
                    raise CannotFollow
                self._mark_cells(_exact(warp_set, part.indices[0]), mask)
            elif part.callee not in ("", "tvm_access_ptr", "prefetch_tma_descriptor"):
                roots = {root for argument in part.args for root in kernel.roots(argument)}
                if self._roots & roots:
                    self._mark_copy(warp_set, part, mask)

    def _mark_copy(self, warp_set: WarpSet, call: Node, mask: Value) -> None:
        if call.callee == "tma_load" and call.args[0] in self._roots:
            tensor_map, _barrier, _to, *coordinates = call.args
            self._mark_boxes(warp_set, tensor_map, coordinates, mask)
        elif call.op == "tl.ptx_cp_async" and call.args[1].callee == "tvm_access_ptr":
            _to, source, count, *_guard = call.args
            _type, _base, offset, *_ = source.args
            lanes = numpy.arange(_exact(warp_set, count))[:, None]
            self._mark_cells(_exact(warp_set, offset) + lanes, mask)
        else:
            raise CannotFollow


def _index(warp_set: WarpSet, node: Node) -> Value:
    return values.UNKNOWN if node.reads_memory else evaluate(warp_set, node)


def _exact(warp_set: WarpSet, node: Node) -> Value:
    if not values.is_exact(value := _index(warp_set, node)):
        raise CannotFollow
    return value
