"""Which of a module's top-level statements a kernel depends on, judged from names alone.

That is a guess. It picks the error to show and the editor's short cut, and never what is served.
"""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property

EVERY_NAME = "*"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*_DEFINITIONS, ast.Lambda, *_COMPREHENSIONS)


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    binds: set[str] = field(default_factory=set)
    alters: set[str] = field(default_factory=set)  # `x[0] = 1`, `x.append(1)`
    passes: set[str] = field(default_factory=set)  # `fill(x)`, which may alter it

    @property
    def reads(self) -> set[str]:
        """Including inside the functions that it defines."""
        return self._insides[0]

    @property
    def alters_if_called(self) -> set[str]:
        return self._insides[1]

    @cached_property
    def _insides(self) -> tuple[set[str], set[str]]:
        """On demand, so that the other kernels of a file cost nothing."""
        inside = Statement(self.node)
        reads = _global_reads(self.node, inside)
        altered = inside.binds | (inside.alters | inside.passes) & reads
        return reads, altered if self.is_definition else set()

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _DEFINITIONS)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    def affects(self, names: set[str]) -> bool:
        return not (names.isdisjoint(self.binds) and names.isdisjoint(self.alters))


class TopLevel:
    """A module's statements as an import runs them: without its `__main__` block."""

    def __init__(self, tree: ast.Module, kernels: Collection[str]) -> None:
        guards = [node for node in tree.body if isinstance(node, ast.If) and _is_main_guard(node)]
        self._main = [statement for guard in guards for statement in guard.body]
        self.statements = [_analyse(node) for node in without_main_block(tree)]
        self.kernels = {name.partition(".")[0] for name in kernels}
        imports = (statement for statement in self.statements if statement.is_import)
        self._inert = self.kernels | {name for imported in imports for name in imported.binds}
        definitions = [statement for statement in self.statements if statement.is_definition]
        for statement in self.statements:
            # Calling a function of this module does what its body does.
            reached = _closure(definitions, _executed_reads(statement), set())
            for other in definitions:
                if not other.binds.isdisjoint(reached):
                    statement.alters |= other.alters_if_called
            if reached.isdisjoint(self.kernels):
                statement.alters |= statement.passes
            statement.alters -= self._inert - statement.binds

    def needed(self, wanted: set[str]) -> set[str]:
        """`wanted`, and every name on which those depend."""
        return _closure(self.statements, wanted, self._inert)

    def statement(self, node: ast.stmt) -> Statement:
        return next(statement for statement in self.statements if statement.node is node)

    def short_cut(self, wanted: set[str], in_package: bool) -> list[ast.stmt]:
        """Without the other kernels, and without statements that merely use kernels.

        Other modules of a package may import any name from this one, so there all names stay.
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
        """Whether these depend on a name that an import leaves unbound, and a run binds."""
        late = {name for node in self._main for name in _analyse(node).binds}
        late |= {name for statement in self.statements for name in statement.alters_if_called}
        late -= {name for statement in self.statements for name in statement.binds}
        return not late.isdisjoint(self.needed(wanted))


def without_main_block(tree: ast.Module) -> list[ast.stmt]:
    nodes = []
    for node in tree.body:
        nodes += node.orelse if isinstance(node, ast.If) and _is_main_guard(node) else [node]
    return nodes


def _is_main_guard(node: ast.If) -> bool:
    return ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__")


def _closure(statements: list[Statement], start: set[str], inert: set[str]) -> set[str]:
    names, size = set(start), -1
    while size != len(names):
        size = len(names)
        for statement in statements:
            if statement.binds & names or (
                not statement.is_definition and (statement.alters - inert) & names
            ):
                names |= statement.reads
    return names


def _analyse(node: ast.stmt) -> Statement:
    statement = Statement(node)
    for child in _executed(node):
        if isinstance(child, _DEFINITIONS):
            statement.binds.add(child.name)
        elif isinstance(child, ast.alias):
            statement.binds.add(child.asname or child.name.partition(".")[0])
        elif isinstance(child, ast.Name) and not isinstance(child.ctx, ast.Load):
            statement.binds.add(child.id)
        _note_alteration(child, statement)
    return statement


def _global_reads(root: ast.AST, inside: Statement) -> set[str]:
    """The names that `root` uses, less its local variables. Alterations are noted on `inside`."""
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
        elif isinstance(node, _SCOPES):
            reads |= _global_reads(node, inside)
            local.add(getattr(node, "name", ""))
        elif isinstance(node, ast.Global):
            declared.update(node.names)
        elif isinstance(node, ast.alias):
            local.add(node.asname or node.name.partition(".")[0])
        elif not isinstance(node, ast.Constant):
            _note_alteration(node, inside)
            pending += ast.iter_child_nodes(node)
    inside.binds |= declared
    if isinstance(root, _SCOPES) and not isinstance(root, ast.ClassDef):
        reads -= local - declared
    names = (node for part in outside for node in ast.walk(part) if isinstance(node, ast.Name))
    return reads | {name.id for name in names}


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and its descendants in the same scope."""
    yield node
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _executed(child)


def _executed_reads(statement: Statement) -> set[str]:
    node = statement.node
    if not isinstance(node, _DEFINITIONS):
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
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()
