"""Finds the kernels in a file from its syntax alone."""

import ast
import io
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tld._protocol import fingerprints
from tld._protocol.model import Finding, Position, Specialization, position_of
from tld._source import directives, outline
from tld._source.outline import Outline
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
    needs_arguments: bool = False  # some parameter has no default


@dataclass(frozen=True, eq=False)
class SourceFile:
    path: str
    data: bytes
    digest: str
    frontend: str = "tilelang"
    kernels: list[Kernel] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # a syntax error, bad directives
    outline: Outline = field(default_factory=Outline)


def may_hold_kernels(data: bytes) -> bool:
    """A quick look that spares most files the parser."""
    return b"prim_func" in data or (
        b"jit" in data and any(word in data for word in (b"tilelang", b"tvm", b".Kernel("))
    )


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
    interiors: set[ast.AST] = set()
    for name, node in _functions(tree.body, ""):
        own = _kernel_decorator(node, names)
        if inner := [each for each in _statements(node) if _makes_kernel(each, names)]:
            interiors.update(inner)
            first = min(each.lineno for each in [node, *node.decorator_list])
            end = node.end_lineno or node.lineno
            found = tuple(_directives(path, lines, first, node.lineno, findings))
            text = fingerprints.key_of(lines[first - 1 : end], [each[:4] for each in found])
            parameters = tuple(a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg))
            takes = own != "prim_func"
            needs = takes and _has_required(node)
            kernels[name] = Kernel(
                name, node.lineno, first, end, takes, parameters, found, text, needs
            )
    if kernels and b"<typecheck>" in data:
        _add_typechecks(path, lines, kernels, findings)
    drawn = outline.of(tree, lines, interiors, set(kernels))
    return SourceFile(path, data, digest, frontend, list(kernels.values()), findings, drawn)


def _has_required(node: _Function) -> bool:
    given = node.args
    return len(given.posonlyargs + given.args) > len(given.defaults) or None in given.kw_defaults


def _syntax_finding(path: str, error: BaseException) -> Finding:
    if not isinstance(error, SyntaxError):
        return Finding(
            "syntax", f"Python cannot parse this file: {error}", position=Position(path, 1)
        )
    message = f"{type(error).__name__}: {error.msg}"
    return Finding("syntax", message, position=position_of(error, path))


def _imported_names(tree: ast.Module) -> dict[str, str]:
    """Local name: the dotted name that it stands for."""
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
    """As `ast.walk`, but far quicker for leaving out expressions. It runs on every keystroke."""
    found = [root]
    for node in found:
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            found += getattr(node, block, ())
    return found


def _full_name(node: ast.expr, names: dict[str, str]) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_full_name(node.value, names)}.{node.attr}"
    return names.get(node.id, node.id) if isinstance(node, ast.Name) else ""


def _functions(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, _Function]]:
    for node in body:
        if isinstance(node, _Function):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            helpers = _private_helpers(node)
            own = [each for each in node.body if each not in helpers]
            yield from _functions(own, f"{prefix}{node.name}.")
        else:
            for part in [*getattr(node, "handlers", []), *getattr(node, "cases", [])]:
                yield from _functions(part.body, prefix)
            for block in ("body", "orelse", "finalbody"):
                yield from _functions(getattr(node, block, []), prefix)


def _private_helpers(module: ast.ClassDef) -> list[ast.stmt]:
    """The private prim_funcs that others of an IRModule call. They are built with their callers."""
    calls = (each.func for each in ast.walk(module) if isinstance(each, ast.Call))
    called = {
        each.attr
        for each in calls
        if isinstance(each, ast.Attribute) and ast.unparse(each.value) in (module.name, "cls")
    }
    return [
        each
        for each in module.body
        if isinstance(each, _Function)
        and each.name in called
        and any("private=True" in ast.unparse(decorator) for decorator in each.decorator_list)
    ]


def _makes_kernel(node: ast.AST, names: dict[str, str]) -> bool:
    if isinstance(node, ast.Return | ast.Assign) and isinstance(node.value, ast.Call):
        return _full_name(node.value.func, names).endswith(".prim_func")  # `T.prim_func(body)`
    return isinstance(node, _Function) and _kernel_decorator(node, names) is not None


def _kernel_decorator(node: _Function, names: dict[str, str]) -> str | None:
    for decorator in node.decorator_list:
        full = _full_name(decorator.func if isinstance(decorator, ast.Call) else decorator, names)
        last = full.rpartition(".")[2]
        if last == "prim_func":
            return last
        # A `jit` that came through a module of the user's own is known by what it decorates.
        if last == "jit" and (full.startswith(("tilelang.", "tvm.")) or _launches(node)):
            return last
    return None


def _launches(node: _Function) -> bool:
    return any(isinstance(each, ast.Attribute) and each.attr == "Kernel" for each in ast.walk(node))


def _add_typechecks(
    path: str, lines: list[str], kernels: dict[str, Kernel], findings: list[Finding]
) -> None:
    """One may stand anywhere. Unless it names a kernel, it is for the one it is in, or the next."""
    tokens = tokenize.generate_tokens(io.StringIO("\n".join(lines)).readline)
    for comment in (each for each in tokens if each.type == tokenize.COMMENT):
        origin = Position(path, comment.start[0])
        try:
            if not (found := directives.parse_typecheck(comment.string, origin)):
                continue
            later = (name for name, each in kernels.items() if each.end_line >= origin.line)
            name = found[0] or next(later, list(kernels)[-1])
            if name not in kernels:
                raise directives.DirectiveError(f"this file has no kernel `{name}`")
        except directives.DirectiveError as error:
            findings.append(Finding("bad-directive", str(error), position=origin))
            continue
        kernel = kernels[name]
        digest = fingerprints.key_of(kernel.text_digest, found[1][:4])
        kernels[name] = replace(
            kernel, directives=(*kernel.directives, found[1]), text_digest=digest
        )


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
