"""Answers the questions about Python's syntax and code objects that several analyses ask."""

import ast
import contextlib
import sys
from collections.abc import Iterator
from types import CodeType

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
SCOPES = (*DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEEP_TREE_FACTOR = 12  # `ast.unparse` takes three frames for each level


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the descendants of a node. Nested scopes are yielded, but not entered."""
    pending = [*ast.iter_child_nodes(node)][::-1]
    while pending:
        yield (child := pending.pop())
        if not isinstance(child, SCOPES):
            pending += [*ast.iter_child_nodes(child)][::-1]


@contextlib.contextmanager
def room_for_deep_trees() -> Iterator[None]:
    """Raises the recursion limit, so that any tree that Python has parsed can be worked on.

    Python compiles a text that nests three times as deep as its limit, but not the same tree.
    """
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit * _DEEP_TREE_FACTOR)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def name_bound_by(node: ast.AST) -> str:
    """Returns the name that this very node binds or deletes, or "" if it does neither."""
    if isinstance(node, ast.Name):
        return "" if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    return getattr(node, "name", None) or ""  # of a definition, an `except` or a pattern


def names_bound_in(statement: ast.stmt) -> set[str]:
    """Returns the names that a statement binds in the scope where it runs."""
    nodes = [statement] if isinstance(statement, DEFINITIONS) else walk_scope(statement)
    return set(map(name_bound_by, nodes)) - {""}


def first_line(function: ast.FunctionDef | ast.AsyncFunctionDef) -> int:
    """Returns the line that the function's code object has as `co_firstlineno`."""
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def nested_code(code: CodeType) -> list[CodeType]:
    """Returns the code of the functions, classes and comprehensions directly inside `code`."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]
