"""Finds the elements of an output that no block writes.

This covers every block and every trip, but evaluates only the stores to that output: the grid and
each loop become an axis of an array. A condition that depends on data is taken to hold.
"""

import math
from collections.abc import Iterator

import numpy

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate
from tld_compiler.checking.dry_run.launches import LaunchRun
from tld_compiler.checking.dry_run.machine.clocks import Clocks
from tld_compiler.checking.dry_run.machine.observations import Observations
from tld_compiler.checking.dry_run.machine.warp_sets import WarpSet
from tld_compiler.checking.dry_run.models.copies import TensorMap
from tld_compiler.checking.dry_run.tir import Node
from tld_compiler.checking.dry_run.values import Value

_MOST_ELEMENTS = 1 << 26
_BATCH_ELEMENTS = 1 << 20
_GRID_AXIS = 6  # counted from the end, which leaves axes for lanes, threads and a TMA box


class CannotFollowStores(Exception):
    """Raised when it cannot be worked out which elements the stores write."""


def findings(output: Node, runs: list[LaunchRun], has_skipped: bool) -> Iterator[Finding]:
    """Yields a warning if some of an output is never written. Raises CannotFollowStores."""
    writers = [run for run in runs if output.data.name in run.kernel.written_tensors]
    call, name = runs[0].call, output.name
    shape, size = call.shape_of(output), call.size_of(output)
    if not writers:
        notes = ["help: copy the result into it; a call returns it as it was allocated"]
        yield Finding(
            "unwritten-output",
            f"the output `{name}` is never written",
            "warning",
            output.site,
            notes=notes,
        )
        return
    if size != math.prod(shape) or size <= 0 or _looks_whole(output, writers, has_skipped):
        return
    if size > _MOST_ELEMENTS or len(call.sampled) > 1 or not call.function.has_plain_host:
        raise CannotFollowStores
    coverage = _Coverage(output, size)
    for run in writers:
        coverage.launch(run)
    if missing := size - numpy.count_nonzero(coverage.written):
        first = ", ".join(map(str, numpy.unravel_index(int(coverage.written.argmin()), shape)))
        sizes = "".join(f", with {one}={call.sizes[one]}" for one in call.function.symbols)
        yield Finding(
            "unwritten-output",
            f"the output `{name}` is partly written: {missing:,} of {size:,} elements are left",
            "warning",
            coverage.site,
            related=[RelatedSite(f"`{name}` is declared here", output.site)] if output.site else [],
            notes=[
                f"no block writes `{name}[{first}]`{sizes}",
                "help: check the indices, and round the grid and the loops up with `T.ceildiv`",
            ],
        )


def _looks_whole(output: Node, writers: list[LaunchRun], has_skipped: bool) -> bool:
    """Returns whether the sampled blocks wrote both ends of a large output, and their share of it.

    Such an output is not worth the time that marking every element takes.
    """
    memory = writers[-1].tensors.get(output.name)
    if memory is None or memory.size <= _BATCH_ELEMENTS:
        return False
    share = len(writers[-1].sample()) / math.prod(writers[-1].grid)
    is_enough = has_skipped or numpy.count_nonzero(memory.owners) >= 0.7 * share * memory.size
    return memory.has_written(0) and memory.has_written(memory.size - 1) and bool(is_enough)


class _Coverage:
    """Marks the elements of one output that each launch writes."""

    def __init__(self, output: Node, size: int) -> None:
        self.written = numpy.zeros(size, bool)
        self.site = 0
        self._output = output
        self._marked = 0
        self._largest = 0

    def launch(self, run: LaunchRun) -> None:
        """Marks what all blocks of a launch write, a batch of blocks at a time."""
        given, total = run.call.arguments(run.kernel, run.warps), math.prod(run.grid)
        if not run.has_exact_extents():
            raise CannotFollowStores
        block = run.block((), Clocks(1, []), Observations())
        done, count = 0, 1
        while done < total:
            places = numpy.unravel_index(numpy.arange(done, min(done + count, total)), run.grid)
            index = [place.reshape(-1, *[1] * (_GRID_AXIS - 1)) for place in places]
            warp_set = run.warp_set(block, list(range(run.warps)), given, index)
            self._roots = {
                p for p in given if run.call.function.tensor_name(p) == self._output.data.name
            }
            self._largest = 1
            self._walk(warp_set, run.kernel.body, True, _GRID_AXIS)
            done, count = done + count, max(count * _BATCH_ELEMENTS // self._largest, 1)
            count = min(count, 16 * done)

    def _walk(self, warp_set: WarpSet, statement: Node, mask: Value, axes: int) -> None:
        """Marks the stores in a statement. Each loop adds a NumPy axis to the `axes` in use."""
        if statement.kind == "Bind" and statement.var.dtype != "handle":
            warp_set.variables[statement.var] = _index(warp_set, statement.value)
        if self._roots.isdisjoint(warp_set.block.kernel.written_in(statement)):
            return
        if statement.kind == "For":
            first, extent = _known(warp_set, statement.min), _known(warp_set, statement.extent)
            step = 1 if statement.step is None else _known(warp_set, statement.step)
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
        elif statement.kind in ("SeqStmt", "AttrStmt"):
            for inner in statement.nested:
                self._walk(warp_set, inner, mask, axes)
        else:
            self.site = statement.site
            self._mark(warp_set, statement, mask)

    def _mark(self, warp_set: WarpSet, statement: Node, mask: Value) -> None:
        is_alike = statement.buffer and statement.buffer.data_type == self._output.data_type
        call = statement.value
        if statement.kind == "BufferStore" and is_alike and len(statement.indices) == 1:
            cells = _known(warp_set, statement.indices[0])
        elif statement.kind == "Evaluate" and call.callee == "tma_store":
            tensor_map, _source, *corner, _reduces, _eviction = call.args
            box = warp_set.variables.get(tensor_map)
            if not isinstance(box, TensorMap) or not box.is_tiled:
                raise CannotFollowStores
            self._mark_boxes(box, [_known(warp_set, one) for one in corner], mask)
            return
        else:
            raise CannotFollowStores
        self._spend(numpy.broadcast(cells, mask).size)
        cells, mask = numpy.broadcast_arrays(
            cells, mask & (cells >= 0) & (cells < len(self.written))
        )
        self.written[cells[mask]] = True

    def _mark_boxes(self, box: TensorMap, corner: list[Value], mask: Value) -> None:
        self._spend(numpy.broadcast(mask, *corner).size)
        mask, *corner = numpy.broadcast_arrays(mask, *corner)
        for start in zip(*(along[mask].tolist() for along in corner), strict=True):
            cells, inside = box.cells(list(start))
            self._spend(cells.size)
            self.written[cells[inside]] = True

    def _spend(self, elements: int) -> None:
        """Counts the elements of one array against the limits on time and memory."""
        self._largest, self._marked = max(self._largest, elements), self._marked + elements
        if self._marked > 2 * _MOST_ELEMENTS or elements > 16 * _BATCH_ELEMENTS:
            raise CannotFollowStores


def _index(warp_set: WarpSet, node: Node) -> Value:
    return values.UNKNOWN if node.reads_memory else evaluate(warp_set, node)


def _known(warp_set: WarpSet, node: Node) -> Value:
    if not values.is_exact(value := _index(warp_set, node)):
        raise CannotFollowStores
    return value
