"""Finds the elements of an output that no block writes.

This takes every block and every trip, but only the stores to that output: each loop and the grid
are an axis of an array. A condition that rests on data is taken to hold.
"""

import math
from collections.abc import Iterator

import numpy

from tld._protocol.model import Finding, RelatedSite
from tld_compiler.checking.dry_run import values
from tld_compiler.checking.dry_run.evaluation import evaluate
from tld_compiler.checking.dry_run.launches import LaunchRun
from tld_compiler.checking.dry_run.machine.clocks import Clocks
from tld_compiler.checking.dry_run.machine.crews import Crew
from tld_compiler.checking.dry_run.machine.observations import Observations
from tld_compiler.checking.dry_run.models.copies import BoxMap
from tld_compiler.checking.dry_run.terms import Term
from tld_compiler.checking.dry_run.values import Value

_MOST_ELEMENTS = 1 << 26
_AT_ONCE = 1 << 20
_GRID_AXIS = 6  # from the end; those after it are for lanes, threads and a TMA's box


class Unfollowed(Exception):
    """Where the stores go is not known."""


def findings(output: Term, runs: list[LaunchRun], has_skipped: bool) -> Iterator[Finding]:
    """Raises Unfollowed."""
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
        raise Unfollowed
    sweep = _Sweep(output, size)
    for run in writers:
        sweep.launch(run)
    if missing := size - numpy.count_nonzero(sweep.written):
        first = ", ".join(map(str, numpy.unravel_index(int(sweep.written.argmin()), shape)))
        sizes = "".join(f", with {one}={call.sizes[one]}" for one in call.function.symbols)
        yield Finding(
            "unwritten-output",
            f"the output `{name}` is partly written: {missing:,} of {size:,} elements are left",
            "warning",
            sweep.site,
            related=[RelatedSite(f"`{name}` is declared here", output.site)] if output.site else [],
            notes=[
                f"no block writes `{name}[{first}]`{sizes}",
                "help: check the indices, and round the grid and the loops up with `T.ceildiv`",
            ],
        )


def _looks_whole(output: Term, writers: list[LaunchRun], has_skipped: bool) -> bool:
    """Whether the sampled blocks wrote both its ends, and their share of a large output."""
    memory = writers[-1].tensors.get(output.name)
    if memory is None or memory.size <= _AT_ONCE:
        return False
    share = len(writers[-1].sample()) / math.prod(writers[-1].grid)
    is_enough = has_skipped or numpy.count_nonzero(memory.owners) >= 0.7 * share * memory.size
    return memory.has_written(0) and memory.has_written(memory.size - 1) and bool(is_enough)


class _Sweep:
    def __init__(self, output: Term, size: int) -> None:
        self.written = numpy.zeros(size, bool)
        self.site = 0
        self._output = output
        self._marked = 0
        self._largest = 0

    def launch(self, run: LaunchRun) -> None:
        given, total = run.call.arguments(run.kernel, run.warps), math.prod(run.grid)
        if not all(values.is_known(run.call.value(n)) for n in run.kernel.axes.values()):
            raise Unfollowed
        block = run.block((), Clocks(1, []), Observations(), 0, False)
        done, count = 0, 1
        while done < total:
            places = numpy.unravel_index(numpy.arange(done, min(done + count, total)), run.grid)
            index = [place.reshape(-1, *[1] * (_GRID_AXIS - 1)) for place in places]
            crew = run.crew(block, list(range(run.warps)), given, index)
            self._roots = {
                p for p in given if run.call.function.tensor_name(p) == self._output.data.name
            }
            self._largest = 1
            self._walk(crew, run.kernel.body, True, _GRID_AXIS)
            done, count = done + count, max(count * _AT_ONCE // self._largest, 1)
            count = min(count, 16 * done)

    def _walk(self, crew: Crew, statement: Term, mask: Value, axes: int) -> None:
        if statement.kind == "Bind" and statement.var.dtype != "handle":
            crew.variables[statement.var] = _index(crew, statement.value)
        if self._roots.isdisjoint(crew.block.kernel.written_in(statement)):
            return
        if statement.kind == "For":
            first, extent = _known(crew, statement.min), _known(crew, statement.extent)
            step = 1 if statement.step is None else _known(crew, statement.step)
            count = max(int(numpy.max(-(-extent // step))), 0)
            self._spend(count)
            offsets = numpy.arange(count).reshape(-1, *[1] * axes) * step
            crew.variables[statement.loop_var] = first + offsets
            is_even = values.is_uniform(extent)
            self._walk(
                crew, statement.body, mask if is_even else mask & (offsets < extent), axes + 1
            )
        elif statement.kind == "IfThenElse":
            condition = _index(crew, statement.condition)
            for body, holds in ((statement.then_case, True), (statement.else_case, False)):
                if body is not None:
                    may_hold = (condition != 0) == holds if values.is_known(condition) else True
                    self._walk(crew, body, mask & may_hold, axes)
        elif statement.kind in ("SeqStmt", "AttrStmt"):
            for inner in statement.nested:
                self._walk(crew, inner, mask, axes)
        else:
            self.site = statement.site
            self._mark(crew, statement, mask)

    def _mark(self, crew: Crew, statement: Term, mask: Value) -> None:
        is_alike = statement.buffer and statement.buffer.element == self._output.element
        call = statement.value
        if statement.kind == "BufferStore" and is_alike and len(statement.indices) == 1:
            cells = _known(crew, statement.indices[0])
        elif statement.kind == "Evaluate" and call.callee == "tma_store":
            box = crew.variables.get(call.args[0])
            if not isinstance(box, BoxMap) or not box.is_tiled:
                raise Unfollowed
            self._mark_boxes(box, [_known(crew, one) for one in call.args[2:-2]], mask)
            return
        else:
            raise Unfollowed
        self._spend(numpy.broadcast(cells, mask).size)
        cells, mask = numpy.broadcast_arrays(
            cells, mask & (cells >= 0) & (cells < len(self.written))
        )
        self.written[cells[mask]] = True

    def _mark_boxes(self, box: BoxMap, corner: list[Value], mask: Value) -> None:
        self._spend(numpy.broadcast(mask, *corner).size)
        mask, *corner = numpy.broadcast_arrays(mask, *corner)
        for start in zip(*(along[mask].tolist() for along in corner), strict=True):
            cells, inside = box.cells(list(start))
            self._spend(cells.size)
            self.written[cells[inside]] = True

    def _spend(self, elements: int) -> None:
        self._largest, self._marked = max(self._largest, elements), self._marked + elements
        if self._marked > 2 * _MOST_ELEMENTS or elements > 16 * _AT_ONCE:
            raise Unfollowed


def _index(crew: Crew, term: Term) -> Value:
    return values.OPAQUE if term.reads_memory else evaluate(crew, term)


def _known(crew: Crew, term: Term) -> Value:
    if not values.is_known(value := _index(crew, term)):
        raise Unfollowed
    return value
