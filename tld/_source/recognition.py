"""Recognizes the functions of a module that look like kernels."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


class Recognized(NamedTuple):
    """A function that looks like a kernel."""

    name: str  # dotted, inside a class
    node: _Function
    makers: list[ast.AST]  # the statements in it, or itself, that make a kernel


def kernels_in(tree: ast.Module, names: dict[str, str]) -> Iterator[Recognized]:
    """Yields a module's likely kernels. `names` are the module's `imported_names`."""
    handed_on = _handed_to_jit(tree)
    for name, node in _functions(tree.body, ""):
        makers = [part for part in _statements(node) if _makes_kernel(part, names, handed_on)]
        if makers:
            yield Recognized(name, node, makers)


def is_prim_func(node: _Function, names: dict[str, str]) -> bool:
    return any(name.rpartition(".")[2] == "prim_func" for name in _decorators(node, names))


def imported_names(tree: ast.Module) -> dict[str, str]:
    """Maps each imported name, and each alias of a compiler's name, to its full dotted name."""
    names = {}
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                names[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                names[alias.asname or alias.name] = f"{node.module or ''}.{alias.name}"
    # `jit = tilelang.jit`, `fast = tilelang.jit(pass_configs=...)` or a `partial` of it
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            value = node.value
            if isinstance(value, ast.Call):
                is_partial = _full_name(value.func, names) == "functools.partial" and value.args
                value = value.args[0] if is_partial else value.func
            if (full := _full_name(value, names)).startswith(("tilelang", "tvm")):
                names[target.id] = full
    return names


def _statements(root: ast.AST) -> list[ast.AST]:
    """Lists the statements under `root`.

    This runs on every keystroke, and is far quicker than `ast.walk` for leaving out expressions.
    """
    found = [root]
    for node in found:
        for block in _BLOCKS:
            found += getattr(node, block, ())
    return found


def _full_name(node: ast.expr, names: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_full_name(node.value, names)}.{node.attr}"
    return names.get(node.id, node.id) if isinstance(node, ast.Name) else ""


def _functions(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, _Function]]:
    """Yields the functions and methods that a block defines, each with its dotted name."""
    for node in body:
        if isinstance(node, _Function):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            helpers = _private_helpers(node)
            own = [statement for statement in node.body if statement not in helpers]
            yield from _functions(own, f"{prefix}{node.name}.")
        else:
            for part in [*getattr(node, "handlers", []), *getattr(node, "cases", [])]:
                yield from _functions(part.body, prefix)
            for block in ("body", "orelse", "finalbody"):
                yield from _functions(getattr(node, block, []), prefix)


def _private_helpers(module: ast.ClassDef) -> list[ast.stmt]:
    """Returns the private prim_funcs that others of an IRModule call.

    They are built with their callers.
    """
    calls = (node.func for node in ast.walk(module) if isinstance(node, ast.Call))
    called = {
        call.attr
        for call in calls
        if isinstance(call, ast.Attribute) and ast.unparse(call.value) in (module.name, "cls")
    }
    return [
        statement
        for statement in module.body
        if isinstance(statement, _Function)
        and statement.name in called
        and any("private=True" in ast.unparse(decorator) for decorator in statement.decorator_list)
    ]


def _makes_kernel(node: ast.AST, names: dict[str, str], handed_on: set[str]) -> bool:
    if isinstance(node, ast.Return | ast.Assign) and isinstance(node.value, ast.Call):
        return _full_name(node.value.func, names).endswith(".prim_func")  # `T.prim_func(body)`
    if not isinstance(node, _Function):
        return False
    decorators = _decorators(node, names)
    if is_prim_func(node, names) or any(map(_is_compilers_jit, decorators)):
        return True
    # A decorator of the library's own is known by what it decorates.
    is_macro = any(name.endswith(("macro", "inline")) for name in decorators)
    return bool(decorators or node.name in handed_on) and not is_macro and _launches(node)


def _decorators(node: _Function, names: dict[str, str]) -> list[str]:
    return [
        _full_name(decorator.func if isinstance(decorator, ast.Call) else decorator, names)
        for decorator in node.decorator_list
    ]


def _is_compilers_jit(name: str) -> bool:
    *packages, last = name.split(".")
    return last == "jit" and ("tilelang" in packages or packages[:1] == ["tvm"])


def _handed_to_jit(tree: ast.Module) -> set[str]:
    """Returns the names of functions that are passed to `jit`, as in `tilelang.jit(...)(body)`."""
    statements = (node for node in _statements(tree) if isinstance(node, ast.Assign | ast.Return))
    return {
        call.args[0].id
        for call in (node.value for node in statements)
        if isinstance(call, ast.Call) and len(call.args) == 1 and isinstance(call.args[0], ast.Name)
        if "jit" in _full_name(getattr(call.func, "func", call.func), {})
    }


def _launches(function: _Function) -> bool:
    """Returns whether a function has a `with T.Kernel(...)` of its own."""
    pending: list[ast.AST] = list(function.body)
    for node in pending:
        for item in node.items if isinstance(node, ast.With) else ():
            if getattr(getattr(item.context_expr, "func", None), "attr", "") == "Kernel":
                return True
        if not isinstance(node, _Function):
            pending += [inner for block in _BLOCKS for inner in getattr(node, block, ())]
    return False
