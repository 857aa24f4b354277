"""Finds stores by which two threads put different values in one place.

It runs on the function after layout inference, which says what thread each iteration of a
`T.Parallel` loop falls to. TileLang's own check reports whatever it cannot prove safe; this one
reports only two threads that it can name.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy
from tvm import tirx

from tld._protocol.model import Finding
from tld_compiler.tilelang_frontend.ir import layouts
from tld_compiler.tilelang_frontend.ir.index_eval import (
    BLOCK,
    PARALLEL,
    THREAD,
    Samples,
    Unknown,
    Values,
    Variables,
    spelt,
)
from tld_compiler.tilelang_frontend.ir.tree import Node, Tree, constant, handle

_MOST_ITERATIONS = 1 << 16
_BLOCKS_TRIED = 4
_RUN_TIME_SIZE = 1_000_003  # large and prime, so that it makes no two addresses equal by chance


def races(written: Tree, laid_out: Tree) -> Iterator[Finding]:
    variables = Variables(laid_out)
    for node in laid_out.actions:
        if not isinstance(node.stmt, tirx.BufferStore) or not node.site:
            continue
        scope = str(node.stmt.buffer.scope())
        loops = [
            ancestor for ancestor in node.ancestors() if ancestor.is_loop(tirx.ForKind.PARALLEL)
        ][::-1]
        roles = []
        if scope in ("global", "shared", "shared.dyn") or (loops and scope == "local.fragment"):
            roles.append(PARALLEL if loops else THREAD)
        if scope == "global":
            roles.append(BLOCK)
        for role in roles:
            with contextlib.suppress(Unknown):
                if found := _Store(variables, node, loops, role).race(written):
                    yield found
                    break


class _Store:
    """One store, as run by all the threads of a block, or by one thread of several blocks."""

    def __init__(self, variables: Variables, node: Node, loops: list[Node], role: str) -> None:
        self._variables = variables
        self._node = node
        self._loops = loops
        self._role = role
        self._samples = Samples(variables, node, self._offsets, _RUN_TIME_SIZE)

    def race(self, written: Tree) -> Finding | None:
        store, runners = self._node.stmt, self._runners()
        indices = {handle(index) for index in store.indices}
        if all(handle(runner) in indices for runner in runners):
            return None
        address = 0
        for index in store.indices:
            address = address * (1 << 21 | 1) + numpy.int64(self._index(index))
        reached = self._samples.reached(self._is_uniform)
        who = self._who(runners)
        address, reached, who = numpy.broadcast_arrays(address, reached, who)
        live = numpy.flatnonzero(reached)
        order = live[numpy.argsort(address.flat[live], kind="stable")]

        def changes(values: Values) -> Any:
            return numpy.diff(numpy.broadcast_to(values, address.shape).flat[order]) != 0

        clashes = ~changes(address) & changes(who)
        accumulates = self._accumulates()
        if clashes.any() and not accumulates:
            inputs = self._inputs(store.value, set())
            clashes &= numpy.any([changes(tensor) for tensor in inputs], axis=0)
        if not clashes.any():
            return None
        pair = order[clashes.argmax() :][:2]
        origin = written.by_site.get(self._node.site)
        first, second = (_unfused(self._samples.example(address.shape, n), origin) for n in pair)
        actors = "blocks" if self._role == BLOCK else "threads"
        advice = (
            "use `T.atomic_add`, or a reduction" if accumulates else "give each its own element"
        )
        return Finding(
            "data-race",
            f"data race: several {actors} write the same element of `{store.buffer.name}`",
            "warning",
            self._node.site,
            notes=[f"for example ({spelt(first)}) and ({spelt(second)})", f"help: {advice}"],
        )

    def _offsets(self, role: str, extent: int) -> list[int]:
        if role != self._role:
            return [0]
        return list(range(min(extent, _BLOCKS_TRIED) if role == BLOCK else extent))

    def _runners(self) -> list[Any]:
        """The variables that tell the threads or the blocks apart."""
        ranges = self._variables.ranges
        if self._role == PARALLEL:
            found = [loop.stmt.loop_var for loop in self._loops]
        else:
            launched = (
                self._variables.threads.get(ancestor, []) for ancestor in self._node.ancestors()
            )
            found = [index for index in next(filter(None, launched), []) if handle(index) in ranges]
            found = [index for index in found if ranges[handle(index)][0] == self._role]
        extents = [constant(ranges[handle(index)][2]) for index in found]
        if self._role != BLOCK and not 0 < math.prod(n or 0 for n in extents) <= _MOST_ITERATIONS:
            raise Unknown
        return [index for index, extent in zip(found, extents, strict=True) if extent != 1]

    def _who(self, runners: list[Any]) -> Values:
        if self._role == PARALLEL:
            layout = self._loops[0].stmt.annotations.get("parallel_loop_layout")
            if layout is None or self._depends_on(THREAD):
                raise Unknown
            at = [self._samples.of(loop.stmt.loop_var) for loop in self._loops]
            return layouts.thread_of(layout, at)
        return sum(self._samples.of(runner) << (20 * axis) for axis, runner in enumerate(runners))

    def _depends_on(self, role: str) -> bool:
        return any(
            self._variables.ranges.get(handle(part), [""])[0] == role
            for index in self._node.stmt.indices
            for part in self._parts(index)
        )

    def _index(self, index: Any) -> Values:
        try:
            return self._samples.of(index)
        except Unknown:
            if self._is_uniform(index):
                return 0
            raise

    def _is_uniform(self, expr: Any) -> bool:
        """Whether all the threads or blocks in question get the same value."""
        for part in self._parts(expr):
            if isinstance(part, tirx.Call):
                return False
            if isinstance(part, tirx.BufferLoad) and part.buffer.scope() != "global":
                return False
            if self._variables.ranges.get(handle(part), [""])[0] in (self._role, THREAD):
                return False
        return True

    def _inputs(self, expr: Any, seen: set[int]) -> list[Values]:
        """The whole numbers that a value is made from: indices of loads, for the most part."""
        if handle(expr) in seen:
            return []
        seen.add(handle(expr))
        with contextlib.suppress(Unknown):
            return [self._samples.of(expr)]
        if isinstance(expr, tirx.Var):
            bound = self._variables.bound.get(handle(expr))
            return [] if bound is None else self._inputs(bound, seen)
        operands = [getattr(expr, name, None) for name in ("a", "b", "value")]
        if isinstance(expr, tirx.BufferLoad):
            operands = list(expr.indices)
        elif isinstance(expr, tirx.Call) and str(expr.dtype).startswith(("float", "bfloat")):
            operands = list(expr.args)
        inner = (operand for operand in operands if isinstance(operand, tirx.PrimExpr))
        return [values for operand in inner for values in self._inputs(operand, seen)]

    def _accumulates(self) -> bool:
        store = self._node.stmt
        return isinstance(store.value, tirx.Add | tirx.Sub) and any(
            isinstance(term, tirx.BufferLoad)
            and term.buffer.same_as(store.buffer)
            and all(map(tirx.analysis.expr_deep_equal, term.indices, store.indices))
            for term in (store.value.a, store.value.b)
        )

    def _parts(self, expr: Any) -> list[Any]:
        """Its subexpressions, with those of the variables that are bound in it."""
        parts: list[Any] = []
        pending, seen = [expr], set[int]()
        while pending:
            known = len(parts)
            tirx.stmt_functor.post_order_visit(pending.pop(), parts.append)
            for key in {handle(part) for part in parts[known:]} - seen:
                seen.add(key)
                if key in self._variables.bound:
                    pending.append(self._variables.bound[key])
        return parts


def _unfused(example: dict[str, int], origin: Node | None) -> dict[str, int]:
    """TileLang may have fused a nest of parallel loops into one. Speak of those written."""
    outer = reversed(list(origin.ancestors())) if origin else []
    loops = [loop.stmt for loop in outer if loop.is_loop(tirx.ForKind.PARALLEL)]
    names = [str(loop.loop_var.name) for loop in loops]
    fused = example.pop("_".join([*names, "fused"]), None)
    if fused is None:
        return example
    values = numpy.unravel_index(fused, [constant(loop.extent) or 1 for loop in loops])
    return example | dict(zip(names, map(int, values), strict=True))
