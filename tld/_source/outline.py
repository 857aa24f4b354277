"""Outlines a file without the bodies of its kernels, leaving what decides how they are called."""

import ast
import bisect
import re
from collections.abc import Iterator
from typing import NamedTuple

from tld._protocol import fingerprints

_CALLED = re.compile(r"(?<![\w.])(?<!def )(\w+)\s*(?:\.compile\s*)?\(")


class Outline(NamedTuple):
    """Summarizes a file outside its kernels. While the digest stays, a rehearsal is still valid."""

    digest: str = ""  # blind to comments, to layout, and to edits inside a kernel or a macro
    anchors: list[int] = []  # the line of each statement that the digest covers
    is_script: bool = False  # whether running the file may call a kernel
    has_tests: bool = False
    imports: list[str] = []  # the top-level names of the modules that it imports
    depth: int = 0  # the most dots in a relative import

    @property
    def drives(self) -> bool:
        """Says whether running the file or its tests may call a kernel."""
        return self.is_script or self.has_tests


def of(tree: ast.Module, lines: list[str], interiors: set[ast.AST], kernels: set[str]) -> Outline:
    """Returns a file's outline. `interiors` are the functions that are decorated as kernels."""
    roots = {name.rpartition(".")[2] for name in kernels}
    parts: list[str] = []
    anchors, imports, depth = [], set[str](), 0
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        parts.append(type(node).__name__)
        if isinstance(node, ast.stmt):
            anchors.append(node.lineno)
        if isinstance(node, ast.Import):
            imports.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            depth = max(depth, node.level)
            if node.module and not node.level:
                imports.add(node.module.partition(".")[0])
        hidden = isinstance(node, ast.FunctionDef) and _is_interior(node, lines, interiors, roots)
        if hidden:
            parts += _inner_signatures(node)
        for name, value in ast.iter_fields(node):
            items = value if isinstance(value, list) else [value]
            if hidden and name == "body":
                items = []
            pending += [item for item in items if isinstance(item, ast.AST)]
            parts.append(repr([isinstance(item, ast.AST) or (item,) for item in items]))
    return Outline(
        digest=fingerprints.key_of(parts),
        anchors=sorted(anchors),
        is_script=_is_script(tree, {name.partition(".")[0] for name in kernels}),
        has_tests=any(map(is_test, tree.body)),
        imports=sorted(imports),
        depth=depth,
    )


def is_test(node: ast.stmt) -> bool:
    """Returns whether pytest or unittest would collect a top-level statement."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    return node.name.lower().startswith("test") or "TestCase" in str(_bases(node))


def moved(line: int, before: list[int], after: list[int]) -> int:
    """Returns where a line is now, given the anchors of two texts that have the same digest."""
    index = bisect.bisect_right(before, line) - 1
    return line + after[index] - before[index] if 0 <= index < len(after) else line


def _inner_signatures(factory: ast.AST) -> list[str]:
    """Returns the signatures of the jit functions in a factory, which its callers also call."""
    return [
        f"{node.name} {[parameter.arg for parameter in node.args.args]}"
        for node in getattr(factory, "body", [])
        if isinstance(node, ast.FunctionDef)
        and any("jit" in _names(decorator) for decorator in node.decorator_list)
    ]


def _is_interior(
    node: ast.FunctionDef, lines: list[str], interiors: set[ast.AST], kernels: set[str]
) -> bool:
    """Returns whether a function's body is left out of the outline.

    That holds for a kernel, a macro or a plain factory, unless it calls another kernel.
    """
    last = node.body[-1]
    returned = last.value if isinstance(last, ast.Return) else None
    made = {
        statement.name
        for statement in node.body
        if isinstance(statement, ast.FunctionDef) and statement in interiors
    }
    if not (
        node in interiors
        or (isinstance(returned, ast.Name) and returned.id in made)
        or any("macro" in _names(decorator) for decorator in node.decorator_list)
    ):
        return False
    called = _CALLED.findall("\n".join(lines[node.lineno : node.end_lineno]))
    return not any(name in kernels and name != node.name for name in called)


def _is_script(tree: ast.Module, kernels: set[str]) -> bool:
    """Returns whether running the file may call a kernel.

    In a file without kernels, any call may lead to a kernel of another module.
    """
    definitions, executed = {}, []
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            executed.append(node)
        else:
            definitions[node.name] = node
    calls = [
        inner for node in executed for inner in _executed_nodes(node) if isinstance(inner, ast.Call)
    ]
    if not kernels or any("__name__" in _names(n.test) for n in executed if isinstance(n, ast.If)):
        return bool(calls)
    # Any use counts, as in `for kernel in (one, two): kernel(256)`, but not `alias = kernel`.
    calling = (
        node for node in executed if any(isinstance(n, ast.Call) for n in _executed_nodes(node))
    )
    pending = {
        inner.id
        for node in calling
        for inner in _executed_nodes(node)
        if isinstance(inner, ast.Name)
    }
    while pending and kernels.isdisjoint(pending):
        pending = {
            n for name in pending if name in definitions for n in _names(definitions.pop(name))
        }
    return bool(pending)


def _bases(node: ast.AST) -> list[set[str]]:
    return [_names(base) for base in getattr(node, "bases", [])]


def _executed_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yields `node` and its descendants, without the functions that it only defines."""
    pending = [node]
    for current in pending:
        if not isinstance(current, ast.FunctionDef | ast.AsyncFunctionDef):
            yield current
            pending += ast.iter_child_nodes(current)


def _names(node: ast.AST) -> set[str]:
    return {
        inner.id if isinstance(inner, ast.Name) else inner.attr
        for inner in ast.walk(node)
        if isinstance(inner, ast.Name | ast.Attribute)
    }
