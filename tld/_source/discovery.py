"""Finds the kernels in a file from its syntax alone."""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from tld._protocol import fingerprints
from tld._protocol.model import Finding, Position, Specialization
from tld._source import directives
from tld._source.text import lines_of

MAX_FILE_BYTES = 8 << 20

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Kernel:
    name: str  # dotted, inside a class
    line: int  # of the `def`
    first_line: int  # of the first decorator
    end_line: int
    takes_arguments: bool  # False for a bare prim_func
    parameters: tuple[str, ...]
    directives: tuple[Specialization, ...]
    text_digest: str  # tells which kernel an edit was in


@dataclass(frozen=True, eq=False)
class SourceFile:
    path: str
    data: bytes
    digest: str
    frontend: str = "tilelang"
    kernels: list[Kernel] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # a syntax error, bad directives


def may_hold_kernels(data: bytes) -> bool:
    """A quick look that spares most files the parser."""
    return b"prim_func" in data or (b"tilelang" in data and b"jit" in data)


def read_source(path: str, data: bytes) -> SourceFile:
    digest = fingerprints.digest(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(data, path)
            compile(tree, path, "exec", dont_inherit=True)  # some errors show only here
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return SourceFile(path, data, digest, findings=[_syntax_finding(path, error)])
    names = _imported_names(tree)
    packages = {name.partition(".")[0] for name in names.values()}
    frontend = "tvm" if "tvm" in packages and "tilelang" not in packages else "tilelang"
    lines, findings = lines_of(data), list[Finding]()
    kernels = {}  # by name, since a later definition replaces an earlier one
    for name, node in _functions(tree.body, ""):
        own = _kernel_decorator(node, names)
        inner = (each for each in ast.walk(node) if isinstance(each, _Function))
        if own or any(_kernel_decorator(each, names) for each in inner):
            first = min(each.lineno for each in [node, *node.decorator_list])
            end = node.end_lineno or node.lineno
            found = tuple(_directives(path, lines, first, node.lineno, findings))
            text = fingerprints.key_of(lines[first - 1 : end], [each[:4] for each in found])
            parameters = tuple(a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg))
            kernels[name] = Kernel(
                name, node.lineno, first, end, own != "prim_func", parameters, found, text
            )
    return SourceFile(path, data, digest, frontend, list(kernels.values()), findings)


def _syntax_finding(path: str, error: BaseException) -> Finding:
    if not isinstance(error, SyntaxError):
        return Finding(
            "syntax", f"Python cannot parse this file: {error}", position=Position(path, 1)
        )
    line, column = max(error.lineno or 1, 1), max(error.offset or 1, 1)
    end = max((error.end_lineno or line, error.end_offset or 0), (line, column + 1))
    message = f"{type(error).__name__}: {error.msg}"
    return Finding("syntax", message, position=Position(path, line, column, *end))


def _imported_names(tree: ast.Module) -> dict[str, str]:
    """Local name: the dotted name that it stands for."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                names[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                names[alias.asname or alias.name] = f"{node.module or ''}.{alias.name}"
    return names


def _functions(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, _Function]]:
    for node in body:
        if isinstance(node, _Function):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node.body, f"{prefix}{node.name}.")
        else:
            for block in ("body", "orelse", "finalbody"):
                yield from _functions(getattr(node, block, []), prefix)


def _kernel_decorator(node: _Function, names: dict[str, str]) -> str | None:
    for decorator in node.decorator_list:
        written = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator)
        root, dot, rest = written.partition(".")
        full = names.get(root, root) + dot + rest
        if full.rpartition(".")[2] == "prim_func":
            return "prim_func"
        if full.startswith("tilelang.") and full.endswith(".jit"):
            return "jit"
    return None


def _directives(
    path: str, lines: list[str], first: int, last: int, findings: list[Finding]
) -> Iterator[Specialization]:
    while first > 1 and lines[first - 2].strip()[:1] in ("#", ""):
        first -= 1
    for number in range(first, last):
        origin = Position(path, number)
        try:
            if found := directives.parse(lines[number - 1], origin):
                yield found
        except directives.DirectiveError as error:
            findings.append(Finding("bad-directive", str(error), position=origin))
