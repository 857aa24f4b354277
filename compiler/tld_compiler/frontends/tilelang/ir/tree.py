"""Represents a function's statements as a tree with parent links, and finds what each touches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tvm import tirx

from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.private.versions import optional

READ, WRITE = 1, 2
REGION = "tl.region"
_POINTERS = ("tl.access_ptr", "tirx.address_of")


class Access(NamedTuple):
    """Describes a statement's read or write of a buffer."""

    buffer: Any
    indices: list[Any]
    extents: list[Any] | None  # None for one element
    mode: int
    certain: bool  # it happens whenever its statement runs


@dataclass(eq=False)
class Node:
    """Wraps one statement. Sequences and block realizations get no nodes of their own."""

    stmt: Any
    parent: "Node | None"
    in_else: bool = False
    children: list["Node"] = field(default_factory=list)
    index: int = 0  # in the order of the text

    def __post_init__(self) -> None:
        self.site = sites.site_of(self.stmt)

    @property
    def is_action(self) -> bool:
        """Says whether this is a store or a call, and not control flow or a declaration."""
        return isinstance(self.stmt, tirx.Evaluate | tirx.BufferStore)

    def is_loop(self, kind: int | None = None) -> bool:
        """Says whether this is a loop of this kind, or with None any loop that binds no thread."""
        if not isinstance(self.stmt, tirx.For):
            return False
        actual = self.stmt.kind
        return bool(actual != tirx.ForKind.THREAD_BINDING if kind is None else actual == kind)

    def ancestors(self) -> Iterator["Node"]:
        """Yields the enclosing statements, innermost first."""
        node = self.parent
        while node:
            yield node
            node = node.parent

    def walk(self) -> Iterator["Node"]:
        """Yields this statement and all inside it, in the order of the text."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += reversed(node.children)

    @cached_property
    def parts(self) -> list[Any]:
        """Lists every expression of a statement that has no body."""
        found: list[Any] = []
        if not self.children:
            tirx.stmt_functor.post_order_visit(self.stmt, found.append)
        return found

    @cached_property
    def calls(self) -> list[Any]:
        return [part for part in self.parts if isinstance(part, tirx.Call)]

    @cached_property
    def callees(self) -> set[str]:
        return {callee(call) for call in self.calls}

    @cached_property
    def accesses(self) -> list[Access]:
        found = []
        if isinstance(self.stmt, tirx.BufferStore):
            found.append(Access(self.stmt.buffer, list(self.stmt.indices), None, WRITE, True))
        regions, unsure = {}, set[int]()
        for part in self.parts:
            name = callee(part)
            if name == REGION:
                regions[handle(part.args[0])] = part
            elif name in (*_POINTERS, "tirx.if_then_else") or isinstance(
                part, tirx.Select | tirx.And | tirx.Or
            ):
                tirx.stmt_functor.post_order_visit(part, lambda inner: unsure.add(handle(inner)))
        for load in (part for part in self.parts if isinstance(part, tirx.BufferLoad)):
            mode, extents = READ, None
            if (region := regions.get(handle(load))) is not None:
                _, mask, *extents = region.args
                mode = int(mask)
            certain = handle(load) not in unsure
            found.append(Access(load.buffer, list(load.indices), extents, mode, certain))
        return found

    @cached_property
    def buffer_names(self) -> set[str]:
        names = {str(access.buffer.name) for access in self.accesses}
        pointers = (part for part in self.parts if isinstance(part, tirx.Var))
        return names | {str(pointer.name) for pointer in pointers if pointer.dtype == "handle"}


class Tree:
    """Holds the nodes of a function's statements, in the order of the text."""

    def __init__(self, func: Any) -> None:
        self.func = func
        self.nodes: list[Node] = []
        self._add(func.body, None, False)

    @cached_property
    def by_site(self) -> dict[int, Node]:
        return {node.site: node for node in self.nodes if node.site}

    @cached_property
    def actions(self) -> list[Node]:
        return [node for node in self.nodes if node.is_action]

    @cached_property
    def kernels(self) -> list[Node]:
        """Lists the block of each `T.Kernel`."""
        blocks = (node for node in self.nodes if isinstance(node.stmt, tirx.SBlock))
        return [node for node in blocks if node.stmt.name_hint == "tilelang_root"]

    @cached_property
    def allocations(self) -> list[Any]:
        return [buffer for node in self.nodes for buffer in allocated_by(node.stmt)]

    @cached_property
    def buffers(self) -> list[Any]:
        return [*self.func.buffer_map.values(), *self.allocations]

    def _add(self, stmt: Any, parent: Node | None, in_else: bool) -> None:
        if isinstance(stmt, tirx.SeqStmt):
            for member in stmt.seq:
                self._add(member, parent, in_else)
            return
        if isinstance(stmt, tirx.SBlockRealize):
            stmt = stmt.block
        node = Node(stmt, parent, in_else, index=len(self.nodes))
        self.nodes.append(node)
        if parent:
            parent.children.append(node)
        if isinstance(stmt, tirx.IfThenElse):
            self._add(stmt.then_case, node, False)
            if stmt.else_case is not None:
                self._add(stmt.else_case, node, True)
        elif isinstance(stmt, tirx.For | tirx.While | tirx.AttrStmt | tirx.SBlock):
            self._add(stmt.body, node, False)


def stated_threads(node: Node) -> int | None:
    """Returns the threads of the launch that a written statement is in, if they are stated.

    They are an annotation of its block, or before 0.1.15 loops around it.
    """
    extents: list[Any] = []
    for outer in (node, *node.ancestors()):
        if isinstance(outer.stmt, tirx.SBlock):
            extents += outer.stmt.annotations.get("tl.launch_threads") or []
        is_bound = outer.is_loop(tirx.ForKind.THREAD_BINDING)
        if is_bound and outer.stmt.thread_binding.thread_tag.startswith("threadIdx"):
            extents.append(outer.stmt.extent)
    return math.prod(constant(extent) or 1 for extent in extents) if extents else None


def allocated_by(stmt: Any) -> list[Any]:
    """Returns the buffers that a statement allocates."""
    if isinstance(stmt, tirx.SBlock):
        return list(stmt.alloc_buffers)
    return [stmt.buffer] if isinstance(stmt, tirx.AllocBuffer) else []


def handle(node: Any) -> int:
    """Returns a node's identity, which is needed because `==` builds another expression."""
    return int(node.__chandle__())


def callee(expr: Any) -> str:
    """Returns the name of the operation or C function that an expression calls, or ""."""
    if not isinstance(expr, tirx.Call):
        return ""
    name = str(getattr(expr.op, "name", ""))
    if name.endswith("_extern") and expr.args and isinstance(expr.args[0], tirx.StringImm):
        return str(expr.args[0].value)
    return optional.LATER_NAMES.get(name, name)


def constant(expr: Any) -> int | None:
    """Returns the value of an integer constant, or None for anything else."""
    return int(expr) if isinstance(expr, int | tirx.IntImm) else None


def shown(expr: Any) -> str:
    """Returns an expression as text, with constants as plain numbers."""
    return str(expr if (value := constant(expr)) is None else value)


def shape_of(buffer: Any) -> str:
    """Returns a buffer's shape as the text of a tuple."""
    extents = ", ".join(map(shown, buffer.shape))
    return f"({extents},)" if len(buffer.shape) == 1 else f"({extents})"


def size_in_bytes(buffer: Any, shape: Any = None) -> int | None:
    """Returns a buffer's size, with its own shape or the given one, or None if that is dynamic."""
    bits = buffer.dtype.bits * buffer.dtype.lanes
    for extent in buffer.shape if shape is None else shape:
        if (count := constant(extent)) is None:
            return None
        bits *= count
    return int(-(-bits // 8))
