"""Judges from names alone which of a module's top-level statements a kernel depends on.

This is a heuristic. It picks the error to show, the statements that the editor leaves out and the
calls that need a replay. It never decides what is served.
"""

import ast
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from tld_compiler.user_code import syntax

EVERY_NAME = "*"  # what `from module import *` binds
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(eq=False)
class Statement:
    """A top-level statement, with the global names that it uses and changes."""

    node: ast.stmt
    binds: set[str] = field(default_factory=set)
    alters: set[str] = field(default_factory=set)  # `x[0] = 1`, `x.append(1)`
    passes: set[str] = field(default_factory=set)  # `fill(x)`, which may alter it

    @property
    def reads(self) -> set[str]:
        """The globals that the statement uses, also inside the functions that it defines."""
        reads, _ = self._reads_and_alterations
        return reads

    @property
    def alters_if_called(self) -> set[str]:
        """The globals that the function which this statement defines may change."""
        _, altered = self._reads_and_alterations
        return altered

    @cached_property
    def _reads_and_alterations(self) -> tuple[set[str], set[str]]:
        """Both are found on demand, so that the other kernels of a file cost nothing."""
        inside = Statement(self.node)
        reads = _global_reads(self.node, inside)
        altered = inside.binds | (inside.alters | inside.passes) & reads
        return reads, altered if self.is_definition else set()

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, syntax.DEFINITIONS)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    def affects(self, names: set[str]) -> bool:
        """Returns whether the statement binds or alters any of these names."""
        return not (names.isdisjoint(self.binds) and names.isdisjoint(self.alters))


class TopLevel:
    """A module's statements as an import runs them, which is without its `__main__` block."""

    def __init__(self, tree: ast.Module, kernels: Collection[str]) -> None:
        guards = [node for node in tree.body if isinstance(node, ast.If) and _is_main_guard(node)]
        self._main = [statement for guard in guards for statement in guard.body]
        self.statements = [_analyse(node) for node in without_main_block(tree)]
        self.kernels = {name.partition(".")[0] for name in kernels}
        imports = (statement for statement in self.statements if statement.is_import)
        self._unalterable = self.kernels | {name for imported in imports for name in imported.binds}
        definitions = [statement for statement in self.statements if statement.is_definition]
        for statement in self.statements:
            # Calling a function of this module does what its body does.
            reached = _closure(definitions, _executed_reads(statement), set())
            for other in definitions:
                if not other.binds.isdisjoint(reached):
                    statement.alters |= other.alters_if_called
            if reached.isdisjoint(self.kernels):
                statement.alters |= statement.passes
            statement.alters -= self._unalterable - statement.binds

    def needed(self, wanted: set[str]) -> set[str]:
        """Returns `wanted`, and every name on which those names depend."""
        return _closure(self.statements, wanted, self._unalterable)

    def statement(self, node: ast.stmt) -> Statement:
        return next(statement for statement in self.statements if statement.node is node)

    def needed_for(self, wanted: set[str], in_package: bool) -> list[ast.stmt]:
        """Returns the statements for the editor to run, to get the `wanted` names soonest.

        Other kernels are left out, and so are statements that merely use kernels. Other modules of
        a package may import any name from this one, so in a package every name is still bound.
        """
        needed, kernels = self.needed(wanted), self.kernels
        drivers = set(kernels)  # names that lead to running a kernel or making tensors
        chosen = []
        for statement in self.statements:
            drives = bool(
                (statement.is_definition and statement.binds & kernels) or statement.reads & drivers
            )
            if statement.is_definition:
                leave_out = bool(statement.binds & kernels) and not in_package
            else:
                drives |= (
                    "torch" in statement.reads and bool(statement.binds) and not statement.is_import
                )
                leave_out = drives and not (in_package and (statement.binds or statement.alters))
            if keep := not leave_out or statement.affects(needed):
                chosen.append(statement.node)
            if drives and (statement.is_definition or not keep):
                drivers |= statement.binds
        return chosen

    def needs_running(self, wanted: set[str]) -> bool:
        """Returns whether `wanted` depends on a name that only running the script binds."""
        bound_late = {name for node in self._main for name in _analyse(node).binds}
        bound_late |= {name for statement in self.statements for name in statement.alters_if_called}
        bound_late -= {name for statement in self.statements for name in statement.binds}
        return not bound_late.isdisjoint(self.needed(wanted))


def without_main_block(tree: ast.Module) -> list[ast.stmt]:
    """Returns the top-level statements that an import runs."""
    nodes = []
    for node in tree.body:
        nodes += node.orelse if isinstance(node, ast.If) and _is_main_guard(node) else [node]
    return nodes


def _is_main_guard(node: ast.If) -> bool:
    match node.test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
        case ast.Compare(ast.Constant("__main__"), [ast.Eq()], [ast.Name("__name__")]):
            return True
    return False


def _closure(statements: list[Statement], start: set[str], unalterable: set[str]) -> set[str]:
    """Returns `start`, and the names read by each statement that binds or alters any so far."""
    names, size = set(start), -1
    while size != len(names):
        size = len(names)
        for statement in statements:
            if statement.binds & names or (
                not statement.is_definition and (statement.alters - unalterable) & names
            ):
                names |= statement.reads
    return names


def _analyse(node: ast.stmt) -> Statement:
    statement = Statement(node, binds=syntax.names_bound_in(node))
    if not statement.is_definition:
        for part in (node, *syntax.walk_scope(node)):
            _note_alteration(part, statement)
    return statement


def _global_reads(root: ast.AST, inside: Statement) -> set[str]:
    """Returns the names that `root` uses, less its locals. Notes its alterations on `inside`."""
    reads, local, declared = set[str](), set[str](), set[str]()
    pending = list(ast.iter_child_nodes(root))
    outside: list[ast.AST] = []  # evaluated in the enclosing scope
    if isinstance(root, (*_FUNCTIONS, ast.Lambda)):
        pending = list(root.body) if isinstance(root.body, list) else [root.body]
        outside = [root.args, *getattr(root, "decorator_list", [])]
        local = {node.arg for node in ast.walk(root.args) if isinstance(node, ast.arg)}
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            reads.add(node.id)
            if not isinstance(node.ctx, ast.Load):
                local.add(node.id)
        elif isinstance(node, syntax.SCOPES):
            reads |= _global_reads(node, inside)
            local.add(syntax.name_bound_by(node))
        elif isinstance(node, ast.Global):
            declared.update(node.names)
        elif isinstance(node, ast.alias):
            local.add(syntax.name_bound_by(node))
        elif not isinstance(node, ast.Constant):
            _note_alteration(node, inside)
            pending += ast.iter_child_nodes(node)
    inside.binds |= declared
    if isinstance(root, syntax.SCOPES) and not isinstance(root, ast.ClassDef):
        reads -= local - declared
    names = (node for part in outside for node in ast.walk(part) if isinstance(node, ast.Name))
    return reads | {name.id for name in names}


def _executed_reads(statement: Statement) -> set[str]:
    """Returns the names that are read as a statement runs. A definition reads its decorators."""
    node = statement.node
    if not isinstance(node, syntax.DEFINITIONS):
        return statement.reads
    parts = (inner for part in node.decorator_list for inner in ast.walk(part))
    return {part.id for part in parts if isinstance(part, ast.Name)}


def _note_alteration(node: ast.AST, statement: Statement) -> None:
    if isinstance(node, ast.Attribute | ast.Subscript):
        if not isinstance(node.ctx, ast.Load):
            statement.alters |= _roots(node)
    elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        if isinstance(call.func, ast.Attribute):
            statement.alters |= _roots(call.func)
        if not (isinstance(call.func, ast.Name) and call.func.id == "print"):
            statement.passes |= {
                argument.id for argument in call.args if isinstance(argument, ast.Name)
            }


def _roots(node: ast.expr) -> set[str]:
    """Returns the name at the start of an expression such as `a.b[0]`, if there is one."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()
