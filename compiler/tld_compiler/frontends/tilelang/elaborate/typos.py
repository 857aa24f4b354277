"""Finds undefined names that a kernel is sure to look up, whatever its arguments are."""

import ast
import builtins
import linecache
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from tld._protocol.model import Finding, Position
from tld_compiler.frontends.interface import Call
from tld_compiler.frontends.tilelang.elaborate import python_checks, wrappers
from tld_compiler.frontends.tilelang.private import jit
from tld_compiler.user_code import syntax
from tld_compiler.user_code.reads.input_log import input_log

_BUILDER_LOOPS = ("Parallel", "Pipelined", "Persistent", "serial", "unroll", "vectorized", "grid")


def find(call: Call) -> list[Finding]:
    """Returns an error for each such name in the kernel, and in macros that it is sure to use."""
    functions = list(filter(None, [wrappers.defined(call)]))
    findings = []
    for function in functions:
        for node, value in _look_ups(function):
            if isinstance(value, AttributeError | NameError):
                at = Position(function.__code__.co_filename, node.lineno)
                finding = Finding("elaboration", f"{type(value).__name__}: {value}", position=at)
                findings.append(python_checks.explain(value, finding))
            elif jit.is_macro(value) and value.orig_func not in functions:
                functions.append(value.orig_func)
    return findings


def _look_ups(function: FunctionType) -> Iterator[tuple[ast.expr, Any]]:
    """Yields each global and attribute of `T` that is sure to be read, with its value or error."""
    code = function.__code__
    if input_log().is_toolchain(code.co_filename):
        return
    module = ast.parse("".join(linecache.getlines(code.co_filename)))
    defined = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    node = next((node for node in defined if syntax.first_line(node) == code.co_firstlineno), None)
    if node is None:
        return
    # The editor's import leaves out statements, and a `__main__` block may bind globals.
    bound = _globals_of(module)
    local = {*map(syntax.name_bound_by, ast.walk(node)), *code.co_freevars}
    for used in _certain(node.body):
        if isinstance(used, ast.Name) and used.id not in local:
            value = _value_of(used, function)
            if not (isinstance(value, NameError) and used.id in bound):
                yield used, value
        elif isinstance(used, ast.Attribute):
            is_global = ast.unparse(used).partition(".")[0] not in local
            if is_global and _is_compilers(_value_of(used.value, function)):
                yield used, _value_of(used, function)


def _value_of(node: ast.expr, function: FunctionType) -> Any:
    if isinstance(node, ast.Name):
        missing = NameError(f"name {node.id!r} is not defined", name=node.id)
        return function.__globals__.get(node.id, getattr(builtins, node.id, missing))
    if not isinstance(node, ast.Attribute):
        return None
    owner = _value_of(node.value, function)
    try:
        return getattr(owner, node.attr) if isinstance(owner, ModuleType) else None
    except AttributeError as error:
        return error


def _is_compilers(value: Any) -> bool:
    """Returns whether a value is TileLang's language. Other modules may gain attributes later."""
    return (
        isinstance(value, ModuleType)
        and value.__name__.startswith("tilelang.")
        and ("language" in value.__name__)
    )


def _certain(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """Yields the nodes that are evaluated on every path through the statements."""
    for node in body:
        if isinstance(node, ast.FunctionDef):
            parts = [*node.decorator_list, node.args]
            yield from (inner for part in parts for inner in _evaluated(part))
            is_run = any(
                word in ast.unparse(d) for d in node.decorator_list for word in ("prim_func", "jit")
            )
            yield from _certain(node.body) if is_run else ()
        elif isinstance(node, ast.With):
            yield from (inner for item in node.items for inner in _evaluated(item))
            yield from _certain(node.body)
        elif isinstance(node, ast.For):
            yield from _evaluated(node.iter)
            # The builder runs the body of its own loops once, whatever their extents are.
            if getattr(getattr(node.iter, "func", None), "attr", "").endswith(_BUILDER_LOOPS):
                yield from _certain(node.body)
        elif isinstance(node, ast.If | ast.While | ast.Assert):
            yield from _evaluated(node.test)
            if any(isinstance(inner, ast.Return) for inner in ast.walk(node)):
                return
        elif not hasattr(node, "body") and not isinstance(node, ast.Match):
            yield from _evaluated(node)


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the parts of an expression that no condition or nested scope can skip."""
    if isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
        yield node
    if isinstance(node, ast.IfExp | ast.BoolOp):
        yield from _evaluated(node.test if isinstance(node, ast.IfExp) else node.values[0])
    elif not isinstance(node, ast.Lambda) and not hasattr(node, "generators"):
        for child in ast.iter_child_nodes(node):
            yield from _evaluated(child)


def _globals_of(module: ast.Module) -> set[str]:
    """Returns every name that the module may bind at its top level, on any path."""
    declarations = (node for node in ast.walk(module) if isinstance(node, ast.Global))
    names = {name for declaration in declarations for name in declaration.names}
    for statement in module.body:
        nodes = [statement] if isinstance(statement, syntax.DEFINITIONS) else ast.walk(statement)
        names.update(map(syntax.name_bound_by, nodes))
    return names
