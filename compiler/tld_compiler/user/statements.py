"""Which of a module's top-level statements a kernel depends on, judged from names alone."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

EVERY_NAME = "*"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass
class Statement:
    node: ast.stmt
    reads: set[str] = field(default_factory=set)  # including inside the functions it defines
    binds: set[str] = field(default_factory=set)
    alters: set[str] = field(default_factory=set)  # `x[0] = 1`, `x.append(1)`, `fill(x)`
    alters_if_called: set[str] = field(default_factory=set)

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _DEFINITIONS)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    def affects(self, names: set[str]) -> bool:
        return EVERY_NAME in self.binds or not names.isdisjoint(self.binds | self.alters)


def is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) in (
        "__name__ == '__main__'",
        "'__main__' == __name__",
    )


def analyse(tree: ast.Module) -> list[Statement]:
    nodes = [
        kept
        for node in tree.body
        for kept in (node.orelse if isinstance(node, ast.If) and is_main_guard(node) else [node])
    ]
    statements = [_analyse(node) for node in nodes]
    # Calling a function of this module does what its body does.
    for statement in statements:
        called = _executed_reads(statement.node)
        reached = _closure(statements, called, definitions_only=True)
        for other in statements:
            if other.is_definition and other.binds & reached:
                statement.alters |= other.alters_if_called
    return statements


def needed_names(statements: list[Statement], wanted: set[str], inert: set[str]) -> set[str]:
    """`wanted`, and every name on which those depend. Alterations of `inert` names do not count."""
    return _closure(statements, wanted, definitions_only=False, inert=frozenset(inert))


def _closure(
    statements: list[Statement],
    start: set[str],
    definitions_only: bool,
    inert: frozenset[str] = frozenset(),
) -> set[str]:
    names, size = set(start), -1
    while size != len(names):
        size = len(names)
        for each in statements:
            if definitions_only and not each.is_definition:
                continue
            if each.binds & names or (not definitions_only and (each.alters - inert) & names):
                names |= each.reads
    return names


def _analyse(node: ast.stmt) -> Statement:
    statement = Statement(node, reads=_global_reads(node))
    for child in _executed(node):
        if isinstance(child, _DEFINITIONS):
            statement.binds.add(child.name)
        elif isinstance(child, ast.alias):
            statement.binds.add(child.asname or child.name.partition(".")[0])
        elif isinstance(child, ast.Name) and not isinstance(child.ctx, ast.Load):
            statement.binds.add(child.id)
        statement.alters |= _altered(child)
    if statement.is_definition:
        inside = list(ast.walk(node))
        declared = {name for each in inside if isinstance(each, ast.Global) for name in each.names}
        altered = {name for each in inside for name in _altered(each)}
        statement.alters_if_called = declared | (altered & statement.reads)
    return statement


def _global_reads(node: ast.AST) -> set[str]:
    """The names that `node` uses, less the local variables of its functions."""
    if isinstance(node, ast.Name):
        return {node.id}
    reads = {name for child in ast.iter_child_nodes(node) for name in _global_reads(child)}
    if not isinstance(node, _FUNCTIONS):
        return reads
    own = [each for statement in node.body for each in _executed(statement)]
    local = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    local |= {
        each.id for each in own if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    }
    local |= {each.name for each in own if isinstance(each, _DEFINITIONS)}
    local -= {name for each in own if isinstance(each, ast.Global) for name in each.names}
    outside = [*node.decorator_list, node.args]
    return (reads - local) | {name for each in outside for name in _global_reads(each)}


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and its descendants in the same scope."""
    yield node
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _executed(child)


def _executed_reads(node: ast.stmt) -> set[str]:
    parts = node.decorator_list if isinstance(node, _FUNCTIONS) else [node]
    return {name for part in parts for name in _global_reads(part)}


def _altered(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return _roots(node)
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        if isinstance(call.func, ast.Name) and call.func.id == "print":
            return set()
        receiver = _roots(call.func) if isinstance(call.func, ast.Attribute) else set()
        return receiver | {each.id for each in call.args if isinstance(each, ast.Name)}
    return set()


def _roots(node: ast.expr) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()
