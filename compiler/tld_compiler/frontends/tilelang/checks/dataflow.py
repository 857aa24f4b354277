"""Follows values through the variables and buffers of a function as it was written."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tld_compiler.frontends.tilelang.ir.tree import WRITE, Node, Tree, handle


class Flow:
    """The variables and buffers that may hold a value computed from some sources.

    Buffers are identified by their data variables. Each holder is mapped to its source's name.
    """

    def __init__(self, written: Tree, sources: list[Any], carries: Callable[[Node], bool]) -> None:
        """Follows the statements for which `carries` holds, once and in program order."""
        self._holders = {handle(source): str(source.name) for source in sources}
        for node in written.nodes:
            if not node.children and carries(node) and (source := self._source_among(node.parts)):
                targets = [one.buffer.data for one in node.accesses if one.mode & WRITE]
                targets += [node.stmt.var] if isinstance(node.stmt, tirx.Bind) else []
                for target in targets:
                    self._holders.setdefault(handle(target), source)

    def source_of(self, expression: Any) -> str:
        """Returns the name of a source that an expression depends on, or ""."""
        return self._source_among(parts_of(expression))

    def _source_among(self, parts: list[Any]) -> str:
        holders = (
            part.buffer.data if isinstance(part, tirx.BufferLoad) else part for part in parts
        )
        return next(filter(None, (self._holders.get(handle(one)) for one in holders)), "")


def parts_of(expression: Any) -> list[Any]:
    found: list[Any] = []
    tirx.stmt_functor.post_order_visit(expression, found.append)
    return found
