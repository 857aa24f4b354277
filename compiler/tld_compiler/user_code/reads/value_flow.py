"""Works out from the source where the value that a frame is about to get can go.

The value is followed through expressions, a function's local variables, and the parameters of the
user's functions. Every use must be of a harmless kind, and a use that is not understood counts as
harmful.
"""

import ast
import builtins
import inspect
import itertools
import linecache
import logging
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tld_compiler.user_code import syntax
from tld_compiler.user_code.reads.input_log import input_log

_MAX_DEPTH = 4  # of calls that are followed
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Use(NamedTuple):
    """An expression that holds the value, and the node that it is a part of."""

    node: ast.AST
    parent: ast.AST
    call: ast.Call | None  # the call of which it is an argument
    function: Any  # what that calls, if a module's variable names it


class Rules(NamedTuple):
    """Says which uses of a value are harmless."""

    ends: Callable[[Use], bool]  # whether the value goes no further, and has done no harm
    passes_on: Callable[[Use], bool]  # whether it goes only into the result of the parent


def goes_only_to(frame: FrameType, rules: Rules) -> bool:
    """Returns whether the result of the call or attribute that `frame` evaluates is harmless."""
    source = _source_of(frame.f_code.co_filename)
    node = source.at.get(_position(frame.f_code, frame.f_lasti))
    return node is not None and _Flow(rules, source, frame.f_globals, 0).is_harmless(node)


def is_only_shown(frame: FrameType) -> bool:
    """Returns whether the value is merely printed or logged, perhaps after some arithmetic."""
    return goes_only_to(frame, Rules(_is_shown, _is_formatted))


def _is_shown(use: Use) -> bool:
    if use.call and use.function is print:
        files = [ast.unparse(given.value) for given in use.call.keywords if given.arg == "file"]
        return files in ([], ["sys.stderr"], ["sys.stdout"])
    levels = ("debug", "info", "warning", "error", "exception", "critical")
    owner = getattr(use.function, "__self__", None)
    is_logging = isinstance(owner, logging.Logger) or use.function in map(vars(logging).get, levels)
    return is_logging and use.function.__name__ in levels


def _is_formatted(use: Use) -> bool:
    """Returns whether a use only computes with the value or turns it into text."""
    if isinstance(use.parent, ast.Attribute):
        return use.parent.attr in ("strftime", "isoformat", "total_seconds", "hex")
    if isinstance(use.parent, ast.Call) and use.parent.func is use.node:
        return isinstance(use.node, ast.Attribute)  # one of those methods
    if use.call:
        return any(use.function is pure for pure in (round, int, float, str, repr, min, max, abs))
    return isinstance(
        use.parent, ast.BinOp | ast.UnaryOp | ast.FormattedValue | ast.JoinedStr | ast.Tuple
    )


class _ParsedFile:
    """A file's syntax, indexed by position and by function."""

    def __init__(self, text: str) -> None:
        try:
            nodes = list(ast.walk(ast.parse(text)))
        except (SyntaxError, ValueError):
            nodes = []
        self.parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self.at: dict[object, ast.AST] = {
            (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset): node
            for node in nodes
            if isinstance(node, ast.Call | ast.Attribute)
        }
        self.functions = {
            (node.name, syntax.first_line(node)): node
            for node in nodes
            if isinstance(node, _Function)
        }

    def scopes_of(self, node: ast.AST) -> list[ast.AST]:
        """Returns the functions and classes around a node, innermost first."""
        scopes: list[ast.AST] = []
        while node in self.parents:
            node = self.parents[node]
            if isinstance(node, _Function | ast.ClassDef | ast.Lambda):
                scopes.append(node)
        return scopes


class _Flow:
    """Follows a value through one file. A call of a function of the user's gets a new flow."""

    def __init__(
        self, rules: Rules, source: _ParsedFile, namespace: dict[str, Any], depth: int
    ) -> None:
        self._rules = rules
        self._source = source
        self._namespace = namespace
        self._depth = depth
        self._followed: set[tuple[ast.AST, str]] = set()

    def is_harmless(self, node: ast.AST) -> bool:
        """Returns whether every use of this expression's value is harmless."""
        parent = self._source.parents[node]
        outer = self._source.parents[parent] if isinstance(parent, ast.keyword) else parent
        call = outer if isinstance(outer, ast.Call) and outer.func is not node else None
        use = Use(node, parent, call, call and self._value_of(call.func))
        if self._rules.ends(use):
            return True
        if self._rules.passes_on(use) or (isinstance(parent, ast.IfExp) and parent.test != node):
            return self.is_harmless(outer)
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
            scopes = self._source.scopes_of(parent)
            return bool(scopes) and all(
                isinstance(target, ast.Name) and self._is_harmless_in(scopes[0], target.id)
                for target in targets
            )
        return self._is_harmless_argument(use)

    def _is_harmless_in(self, scope: ast.AST, name: str) -> bool:
        """Returns whether `name` is a local variable of a function, and is only used harmlessly."""
        if (scope, name) in self._followed:
            return True
        self._followed.add((scope, name))
        nodes = list(ast.walk(scope))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        if (
            not isinstance(scope, _Function)
            or any(isinstance(n, ast.Global | ast.Nonlocal) and name in n.names for n in nodes)
            or any(node.id in ("locals", "vars", "eval", "exec") for node in names)
        ):
            return False
        reads = (node for node in names if node.id == name and isinstance(node.ctx, ast.Load))
        return all(map(self.is_harmless, reads))

    def _is_harmless_argument(self, use: Use) -> bool:
        """Returns whether the value is passed to a function of the user's that does no harm."""
        function = use.function
        if type(function).__name__ == "_lru_cache_wrapper":
            function = function.__wrapped__
        if not (use.call and type(function) is FunctionType and self._depth < _MAX_DEPTH):
            return False
        code = function.__code__
        if input_log().is_toolchain(code.co_filename):
            return False
        source = _source_of(code.co_filename)
        definition = source.functions.get((code.co_name, code.co_firstlineno))
        parameter = _parameter_for(use, use.call, code)
        flow = _Flow(self._rules, source, function.__globals__, self._depth + 1)
        return bool(definition and parameter and flow._is_harmless_in(definition, parameter))

    def _value_of(self, node: ast.AST) -> Any:
        """Returns the value of a dotted name that begins with a module's variable, or None."""
        if isinstance(node, ast.Attribute):
            owner = self._value_of(node.value)
            if isinstance(owner, logging.Logger):
                return getattr(owner, node.attr, None)
            return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
        if not isinstance(node, ast.Name):
            return None
        scopes = self._source.scopes_of(node)
        for inner in ast.walk(scopes[-1]) if scopes else ():  # the outermost holds the others
            imported = inner.names if isinstance(inner, ast.Import) else []
            if any(
                not alias.asname and syntax.name_bound_by(alias) == node.id for alias in imported
            ):
                return sys.modules.get(node.id)
            if syntax.name_bound_by(inner) == node.id:
                return None
        return self._namespace.get(node.id, vars(builtins).get(node.id))


def _parameter_for(use: Use, call: ast.Call, code: CodeType) -> str | None:
    """Returns the name of the parameter that receives the value, if that is certain."""
    named = inspect.getargs(code).args
    if isinstance(use.parent, ast.keyword):
        return use.parent.arg if use.parent.arg in named else None
    plain = itertools.takewhile(lambda argument: not isinstance(argument, ast.Starred), call.args)
    pairs = zip(plain, named[: code.co_argcount], strict=False)
    return next((name for argument, name in pairs if argument is use.node), None)


def _position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    return next(itertools.islice(code.co_positions(), offset // 2, None))


@lru_cache(maxsize=64)
def _source_of(file: str) -> _ParsedFile:
    return _ParsedFile("".join(linecache.getlines(file)))
