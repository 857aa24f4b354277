"""Finds code that counts on threads which lowering gives to other work."""

from collections.abc import Iterator
from typing import Any

from tvm import tirx

from tld._protocol.model import Finding
from tld_compiler.frontends.tilelang.checks.dataflow import Flow, parts_of
from tld_compiler.frontends.tilelang.ir.tree import REGION, Node, Tree, callee, constant, handle
from tld_compiler.frontends.tilelang.lower.attempt import Attempt

# Each reads the hardware's thread index, and divides it by this.
_WARP_INDICES = {"tl.get_warp_idx": 32, "tl.get_warp_idx_sync": 32, "tl.get_warp_group_idx": 128}
_TILE_ATOMICS = ("tl.tileop.atomicadd", "tl.tileop.atomicmax", "tl.tileop.atomicmin")
_COLLECTIVES = ("reduce", "shfl", "ballot", "_sync", "syncthreads")  # parts of their names


def shifted_warp_indices(attempt: Attempt) -> Iterator[Finding]:
    """Yields a warning for each warp index that warp specialization has moved away from 0.

    TileLang puts its producer threads first, and corrects only the thread bindings for that.
    """
    if not any(callee in attempt.unit.script for callee in ("get_warp_idx", "get_warp_group_idx")):
        return
    shifts = _shifts_by_site(attempt)
    for node in attempt.written.nodes:
        for call in (part for part in _own_parts(node) if callee(part) in _WARP_INDICES):
            shift = max(shifts.get(inner.site, 0) for inner in node.walk())
            if shift and not _is_corrected(attempt.written, node, call):
                name, first = callee(call).removeprefix("tl."), shift // _WARP_INDICES[callee(call)]
                yield Finding(
                    "shifted-warp-index",
                    f"`T.{name}()` starts at {first} here, since warp specialization has put "
                    f"{shift} threads in front of yours",
                    "warning",
                    node.site,
                    notes=["help: compute it from `T.get_thread_binding()`, which starts at 0"],
                )


def _shifts_by_site(attempt: Attempt) -> dict[int, int]:
    """Returns, for each statement that the consumers run, how many producers come before them."""
    shifts: dict[int, int] = {}
    for scope in (node for tree in attempt.furthest for node in tree.nodes):
        is_scope = getattr(scope.stmt, "attr_key", "") == "kWarpSpecializationScope"
        for branch in scope.children if is_scope else []:
            condition = getattr(branch.stmt, "condition", None)
            if isinstance(condition, tirx.LT) and (producers := constant(condition.b)):
                consumers = (child for child in branch.children if child.in_else)
                shifts |= {inner.site: producers for child in consumers for inner in child.walk()}
    # Lowering inlines a variable's definition, which then has the shift of the statements after it.
    for node in attempt.written.nodes:
        if isinstance(node.stmt, tirx.Bind) and node.parent:
            later = (one for one in node.parent.walk() if one.index > node.index)
            shifts.setdefault(node.site, max((shifts.get(one.site, 0) for one in later), default=0))
    return shifts


def _is_corrected(written: Tree, node: Node, index: Any) -> bool:
    """Returns whether an index is reduced by a remainder or an offset, here or wherever it goes."""
    if any(handle(index) in map(handle, parts_of(one)) for one in _corrected_values(node)):
        return True
    if not isinstance(node.stmt, tirx.Bind):
        return False
    variable = node.stmt.var
    users = [one for one in written.nodes if handle(variable) in map(handle, _own_parts(one))]
    return all(_is_corrected(written, user, variable) for user in users if user is not node)


def _corrected_values(node: Node) -> Iterator[Any]:
    for part in _own_parts(node):
        if isinstance(part, tirx.FloorMod | tirx.Mod | tirx.Sub) and constant(part.b):
            yield part.a
        elif callee(part).endswith("bitwise_and"):
            yield part


def _own_parts(node: Node) -> list[Any]:
    return parts_of(node.stmt.condition) if isinstance(node.stmt, tirx.IfThenElse) else node.parts


def atomics_on_whole_buffers(written: Tree) -> Iterator[Finding]:
    """Yields a warning for each atomic that adds each thread's own value to a whole buffer.

    That is a tile operation, which updates each element once, with the value of one thread.
    """
    atomics = [
        node
        for node in written.actions
        if isinstance(node.stmt, tirx.Evaluate) and callee(node.stmt.value) in _TILE_ATOMICS
    ]
    if not atomics:
        return
    flow = Flow(written, list(_thread_variables(written)), _stays_in_its_thread)
    for node in atomics:
        value, target, *_ = node.stmt.value.args
        branches = (one.stmt for one in node.ancestors() if isinstance(one.stmt, tirx.IfThenElse))
        is_guarded = any(flow.source_of(branch.condition) for branch in branches)
        if callee(value) != REGION and flow.source_of(value) and not is_guarded:
            name = target.args[0].buffer.name
            yield Finding(
                "whole-buffer-atomic",
                f"this atomic updates each element of `{name}` once, with one thread's value, "
                "and drops those of the other threads",
                "warning",
                node.site,
                notes=[f"help: name an element, as in `{name}[0]`, for every thread to update it"],
            )


def _thread_variables(written: Tree) -> Iterator[Any]:
    """Yields the thread indices, which are bound to a call, or before 0.1.15 by a loop."""
    for node in written.nodes:
        is_bound = node.is_loop(tirx.ForKind.THREAD_BINDING)
        if isinstance(node.stmt, tirx.Bind) and "tl.launch_thread_idx" in node.callees:
            yield node.stmt.var
        elif is_bound and node.stmt.thread_binding.thread_tag.startswith("threadIdx"):
            yield node.stmt.loop_var


def _stays_in_its_thread(node: Node) -> bool:
    if any(word in name for name in node.callees for word in _COLLECTIVES):
        return False
    scope = node.stmt.buffer.scope() if isinstance(node.stmt, tirx.BufferStore) else ""
    return scope in ("local", "local.var") or isinstance(node.stmt, tirx.Bind)
