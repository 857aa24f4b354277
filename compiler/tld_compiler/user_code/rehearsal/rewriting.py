"""Rewrites a module so that it consults the `Supervisor` as it runs.

A statement such as `y = reference(x)` becomes, in outline:

    try:
        y = reference(x)
    except BaseException:
        if not supervisor.should_skip_failure(...): raise
        y = supervisor.stub("y")

Loops count their trips, and the body of a kernel's factory reports its call. Lines keep their
numbers. TileLang reads a kernel's text and not its code, so it sees no change.
"""

import ast
from collections.abc import Collection
from types import CodeType
from typing import TypeVar

from tld._source import recognition
from tld_compiler.user_code import syntax

SUPERVISOR = "_tld_supervisor"  # the builtin under which rewritten code finds the supervisor

_Node = TypeVar("_Node", bound=ast.AST)
_CALL = "_tld_call"
_KERNEL_DECORATORS = ("prim_func", "jit")
_SIMPLE = (ast.Expr, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Assert)
_CANNOT_FAIL = (ast.Global, ast.Nonlocal, ast.Pass, ast.Break, ast.Continue)


@syntax.room_for_deep_trees()
def compile_for_rehearsal(source: bytes, path: str, in_library: bool) -> CodeType:
    """Returns a module's rewritten code. In a library, loops are neither counted nor left."""
    tree = ast.parse(source, path)
    kernels = recognition.kernels_in(tree, recognition.imported_names(tree))
    _Rewriter(path, {kernel.name for kernel in kernels}, in_library).rewrite(tree)
    try:
        return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)
    except SyntaxError:  # the added blocks may nest deeper than Python allows
        return compile(source, path, "exec", dont_inherit=True)


class _Rewriter:
    """Rewrites the syntax tree of one module in place."""

    def __init__(self, path: str, kernels: Collection[str], in_library: bool) -> None:
        self._path = path
        self._kernels = kernels
        self._in_library = in_library
        self._outermost = ""  # the function that is being rewritten
        self._variables: set[str] = set()  # of the scope that is being rewritten

    def rewrite(self, tree: ast.Module) -> None:
        self._variables = _stored_in(tree)
        tree.body = self._block(tree.body, "")

    def _block(self, body: list[ast.stmt], prefix: str | None) -> list[ast.stmt]:
        """Returns a block with each of its statements made skippable.

        `prefix` qualifies the names that the block defines: it is empty at the top level,
        `"Class."` in a class, and None inside a function.
        """
        recoveries = list(map(self._recovery, body))
        for node in body:
            self._descend(node, prefix)
        return [
            node if prefix or _cannot_fail(node) else self._skippable(node, recovery)
            for node, recovery in zip(body, recoveries, strict=True)
        ]

    def _recovery(self, node: ast.stmt) -> list[str]:
        """Returns the statements that run in place of `node` once it has failed."""
        if isinstance(node, ast.For | ast.While) and not self._in_library:
            names = sorted((_stored_in(node) | _altered_in(node)) & self._variables)
            return [
                f"{name} = {SUPERVISOR}.after_unfinished_loop(locals(), {name!r})" for name in names
            ]
        if isinstance(node, ast.Return):
            return [f"return {SUPERVISOR}.stub()"]
        value = node.value if isinstance(node, ast.Assign) else ast.Pass()
        read = {used.id for used in ast.walk(value) if isinstance(used, ast.Name)}
        return [
            f"{name} = {SUPERVISOR}.after_failed_update(locals(), {name!r})"
            if name in read
            else f"{name} = {SUPERVISOR}.stub({name!r})"
            for name in _names_bound_by(node)
        ]

    def _skippable(self, node: ast.stmt, recovery: list[str]) -> ast.stmt:
        """Returns `node` inside a `try` that runs `recovery` if the failure is skipped."""
        is_check = isinstance(node, ast.Assert | ast.Raise)
        is_timed = not self._in_library and isinstance(node, _SIMPLE)
        text = (
            f"try: {SUPERVISOR}.begin_statement()\nexcept {SUPERVISOR}.Failure:\n"
            f" if not {SUPERVISOR}.should_skip_failure({is_check}, {self._in_library}): raise\n"
            f" {'; '.join(recovery)}"
        )
        attempt = _located(ast.parse(text).body[0], node)
        assert isinstance(attempt, ast.Try)
        attempt.body = [*attempt.body, node] if is_timed else [node]
        return attempt

    def _descend(self, node: ast.stmt, prefix: str | None) -> None:
        """Rewrites the blocks inside a statement."""
        if isinstance(node, ast.FunctionDef):
            self._function(node, prefix)
        elif isinstance(node, ast.ClassDef):
            for statement in node.body:
                self._descend(statement, None if prefix is None else f"{prefix}{node.name}.")
        elif not isinstance(node, ast.AsyncFunctionDef):
            for owner in [node, *getattr(node, "handlers", []), *getattr(node, "cases", [])]:
                for field in ("body", "orelse", "finalbody"):
                    if block := getattr(owner, field, None):
                        setattr(owner, field, self._block(block, prefix))
            _mark_catching_block(node)
            _mark_catching_call(node)
            if not self._in_library:
                _count_trips(node)

    def _function(self, node: ast.FunctionDef, prefix: str | None) -> None:
        """Rewrites a function's body, unless TileLang or Python depends on how that behaves."""
        decorators = _decorator_names(node)
        # Python itself reacts to the exceptions of special methods and properties.
        special = node.name.startswith("__") and node.name not in ("__init__", "__call__")
        if special or not decorators.isdisjoint((*_KERNEL_DECORATORS, "macro", "property")):
            return
        if prefix is None:
            name = f"{self._outermost}.<locals>"
        else:
            name = self._outermost = prefix + node.name
        is_kernel = name in self._kernels or (
            self._outermost in self._kernels and _defines_kernel(node)
        )
        if is_kernel:
            for inner in syntax.walk_scope(node):
                if isinstance(inner, ast.Return) and inner.value:
                    inner.value = _wrapped(f"{_CALL}.returns(...)", inner.value)
        outer, self._variables = self._variables, set() if self._in_library else _stored_in(node)
        node.body = self._block(node.body, None)
        self._variables = outer
        if is_kernel:
            arguments = _arguments_text(node, decorators)
            call = f"{SUPERVISOR}.tracker.kernel_body({self._path!r}, {name!r}, {arguments})"
            node.body = [_with_block(f"{call} as {_CALL}", node.body)]


def _count_trips(node: ast.stmt) -> None:
    if isinstance(node, ast.For):
        node.iter = _wrapped(f"{SUPERVISOR}.count_for_loop(...)", node.iter)
    elif isinstance(node, ast.While):
        node.test = _wrapped(f"{SUPERVISOR}.count_while_trip() and ...", node.test)


def _mark_catching_block(node: ast.stmt) -> None:
    """Has a `try`, `raises` or `suppress` block tell the supervisor that it catches failures."""
    if isinstance(node, ast.Try) and node.handlers:
        node.body = [_with_block(f"{SUPERVISOR}.catching()", node.body)]
    elif isinstance(node, ast.With):
        managers = " ".join(ast.unparse(item.context_expr) for item in node.items).lower()
        if "raises" in managers or "suppress(" in managers:
            node.body = [_with_block(f"{SUPERVISOR}.catching({'raises' in managers})", node.body)]


def _mark_catching_call(node: ast.stmt) -> None:
    """Does the same for a call such as `self.assertRaises(TypeError, kernel, x)`."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(attr=name) | ast.Name(name), [_, _, *_]) as call):
            if name.lower().removeprefix("assert").strip("_") in ("raises", "raisesregex"):
                call.func = _wrapped(f"{SUPERVISOR}.catching(True)(...)", call.func)


def _stored_in(scope: ast.AST) -> set[str]:
    """Returns the names that are assigned in a scope, outside the scopes nested in it."""
    names = (node for node in syntax.walk_scope(scope) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _altered_in(loop: ast.AST) -> set[str]:
    """Returns the names whose objects a loop changes, as in `table[key] = 1` or `x.append(1)`."""
    targets: list[ast.expr] = []
    for node in syntax.walk_scope(loop):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            targets.append(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            targets.append(node.value.func)
    return {ast.unparse(target).partition("[")[0].partition(".")[0] for target in targets}


def _names_bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [syntax.name_bound_by(alias) for alias in node.names if alias.name != "*"]
    if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = (node for target in targets for node in ast.walk(target))
        return [n.id for n in names if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return []


def _cannot_fail(node: ast.stmt) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
    return is_future or isinstance(node, _CANNOT_FAIL)


def _decorator_names(node: ast.FunctionDef) -> set[str]:
    called = (
        decorator.func if isinstance(decorator, ast.Call) else decorator
        for decorator in node.decorator_list
    )
    return {ast.unparse(decorator).rpartition(".")[2] for decorator in called}


def _defines_kernel(node: ast.FunctionDef) -> bool:
    return any(
        isinstance(inner, ast.FunctionDef)
        and not _decorator_names(inner).isdisjoint(_KERNEL_DECORATORS)
        for inner in ast.walk(node)
    )


def _arguments_text(node: ast.FunctionDef, decorators: set[str]) -> str:
    """Returns the text of a list and a dict with which the function could be called again."""
    given = node.args
    if given.vararg:  # every parameter before `*args` must then be passed by position
        by_position, by_name = given.posonlyargs + given.args, given.kwonlyargs
    else:
        by_position, by_name = given.posonlyargs, given.args + given.kwonlyargs
    listed = [parameter.arg for parameter in by_position]
    named = [parameter.arg for parameter in by_name]
    if "classmethod" in decorators and (with_cls := listed or named):
        with_cls.pop(0)
    listed += [f"*{given.vararg.arg}"] if given.vararg else []
    items = [f"{name!r}: {name}" for name in named]
    items += [f"**{given.kwarg.arg}"] if given.kwarg else []
    return f"[{', '.join(listed)}], {{{', '.join(items)}}}"


def _with_block(manager: str, body: list[ast.stmt]) -> ast.stmt:
    block = _located(ast.parse(f"with {manager}: pass").body[0], body[0])
    assert isinstance(block, ast.With)
    block.body = body
    return block


def _wrapped(template: str, value: ast.expr) -> ast.expr:
    """Returns the expression `template`, with `value` in place of the `...` at its end."""
    filled = _located(ast.parse(template, mode="eval").body, value)
    assert isinstance(filled, ast.Call | ast.BoolOp)
    (filled.args if isinstance(filled, ast.Call) else filled.values)[-1] = value
    return filled


def _located(added: _Node, original: ast.AST) -> _Node:
    """Gives added syntax the position of `original`, so that tracebacks keep their lines."""
    for node in ast.walk(added):
        ast.copy_location(node, original)
    return added
