"""Finds the numbers that shape a kernel, and writes other values for them into its text."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from tld._protocol.model import Replacement, Specialization
from tld._source.discovery import KernelDef, SourceFile, default_nodes
from tld._source.text import lines_of

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Rewrite(NamedTuple):
    """One change to a kernel, as the edits that try it and the edits that a user is offered.

    The two differ for an argument. A trial changes its uses in the kernel, while the user would
    change the directive, call or default that states it.
    """

    tried: list[Replacement]
    offered: list[Replacement]  # empty if the value is stated in another file


class Tunable(NamedTuple):
    """An integer that shapes a kernel, such as a tile size or a number of stages."""

    name: str  # empty for a number that is written out
    value: int
    node: ast.expr | ast.arg  # the number, or the kernel's parameter


class KernelText:
    """Edits the text of one specialization of a kernel, in a file that parses."""

    def __init__(
        self, source: SourceFile, kernel: KernelDef, given: Specialization, args: dict[str, str]
    ) -> None:
        """Takes the call as it was stated, `given`, and the text of each argument's value."""
        self.tree = ast.parse(source.data)
        self._path = source.path
        self._lines = lines_of(source.data)
        self._kernel = kernel
        self._given = given
        self._args = args
        self._functions = [node for node in ast.walk(self.tree) if isinstance(node, Function)]
        self._own = next(node for node in self._functions if node.lineno == kernel.line)

    def replacing(self, node: ast.expr, text: str) -> Rewrite:
        """Replaces an expression. One of several lines is left alone, since no line may move."""
        if node.end_lineno != node.lineno:
            return Rewrite([], [])
        start = self._column(node.lineno, node.col_offset)
        found = [Replacement(node.lineno, start, self._end_of(node), text)]
        return Rewrite(found, found)

    def appending(self, node: ast.expr, text: str) -> Rewrite:
        """Inserts text after an expression."""
        end = self._end_of(node)
        found = [Replacement(node.end_lineno or node.lineno, end, end, text)]
        return Rewrite(found, found)

    def tunable(self, expression: ast.expr) -> Tunable | None:
        """Returns the tunable for a plain `64`, or a name that stands for one, but not `2 * n`."""
        found = list(self.tunables_behind(expression))
        while isinstance(expression, ast.Name) and (bound := self._binding(expression)):
            if isinstance(bound, ast.arg):
                return next(iter(found), None)
            expression = bound
        return found[0] if found and isinstance(expression, ast.Constant) else None

    def tunables_behind(self, expression: ast.expr, name: str = "") -> Iterator[Tunable]:
        """Yields the tunables from which an expression is computed."""
        if isinstance(expression, ast.Constant) and type(expression.value) is int:
            yield Tunable(name, expression.value, expression)
            return
        for part in ast.walk(expression):
            if not isinstance(part, ast.Name):
                continue
            bound = self._binding(part)
            if isinstance(bound, ast.expr):
                yield from self.tunables_behind(bound, part.id)
            elif bound and self._args.get(part.id, "").isdecimal():
                yield Tunable(part.id, int(self._args[part.id]), bound)

    def setting(self, tunable: Tunable, value: int) -> Rewrite:
        """Returns the edits that give a tunable another value."""
        if isinstance(tunable.node, ast.expr):
            return self.replacing(tunable.node, str(value))
        body = (node for statement in self._own.body for node in ast.walk(statement))
        uses = [
            replacement
            for node in body
            if isinstance(node, ast.Name) and self._binding(node) is tunable.node
            for replacement in self.replacing(node, str(value)).tried
        ]
        return Rewrite(uses, self._where_stated(tunable, value) or (uses if len(uses) == 1 else []))

    def _where_stated(self, tunable: Tunable, value: int) -> list[Replacement]:
        """Returns the edit of the directive, call or default that gives a parameter its value."""
        stated_at, source = self._given.args_at, self._given.args_from
        if stated_at and stated_at.file == self._path:
            stated = rf"\b{tunable.name} *= *({tunable.value}) *(?:[,)]|$)"
            if found := re.search(stated, self._lines[stated_at.line - 1]):
                return [
                    Replacement(stated_at.line, found.start(1) + 1, found.end(1) + 1, str(value))
                ]
        is_default = self._kernel.parameters.defaults.get(tunable.name) == str(tunable.value)
        is_stated = (
            source in ("cli", "directive", "settings") and tunable.name in self._given.kwargs
        )
        if not is_default or is_stated:
            return []
        return self.replacing(default_nodes(self._own.args)[tunable.name], str(value)).tried

    def _binding(self, name: ast.Name) -> ast.expr | ast.arg | None:
        """Returns what a name stands for, if it is bound exactly once, on an earlier line."""
        around = [f for f in self._functions if f.lineno <= name.lineno <= (f.end_lineno or 0)]
        for scope in [*sorted(around, key=lambda function: -function.lineno), self.tree]:
            nodes = list(_own_nodes(scope))
            parameters = [n for n in nodes if isinstance(n, ast.arg) and n.arg == name.id]
            stores = [
                n
                for n in nodes
                if isinstance(n, ast.Name) and n.id == name.id and isinstance(n.ctx, ast.Store)
            ]
            if parameters:
                return parameters[0] if scope is self._own and not stores else None
            if len(stores) == 1 and stores[0].lineno < name.lineno:
                return _assigned(nodes, stores[0])
            if stores:
                return None
        return None

    def _end_of(self, node: ast.expr) -> int:
        return self._column(node.end_lineno or node.lineno, node.end_col_offset or 0)

    def _column(self, line: int, offset: int) -> int:
        """Converts the parser's offset in bytes to a column in characters, counted from 1."""
        return len(self._lines[line - 1].encode()[:offset].decode()) + 1


def together(changes: list[Rewrite]) -> Rewrite:
    """Joins rewrites into one, which is offered only if each of them can be."""
    tried = {replacement for change in changes for replacement in change.tried}
    offered = {replacement for change in changes for replacement in change.offered}
    return Rewrite(sorted(tried), sorted(offered) if all(c.offered for c in changes) else [])


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes of a scope, without those of the scopes inside it."""
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, Function | ast.ClassDef | ast.Lambda):
            yield child
            yield from _own_nodes(child)


def _assigned(nodes: list[ast.AST], target: ast.Name) -> ast.expr | None:
    """Returns the expression that an assignment among `nodes` gives to `target`."""
    for node in nodes:
        match node:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
                if target in names:
                    return values[names.index(target)]
            case ast.Assign(targets, value) if target in targets:
                return value
    return None
