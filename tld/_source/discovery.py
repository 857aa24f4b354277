"""Finds the likely kernels of a file from its syntax. Only running the file confirms them."""

import ast
import io
import tokenize
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from tld._protocol import fingerprints
from tld._protocol.model import Finding, Position, Specialization, position_of
from tld._protocol.wire import message
from tld._source import directives, outline, recognition
from tld._source.outline import Outline
from tld._source.text import lines_of

MAX_FILE_BYTES = 8 << 20


class Parameters(NamedTuple):
    """The parameters of a function, as its `def` spells them."""

    names: list[str] = []
    positional: list[str] = []
    positional_only: bool = False
    rest: str | None = None  # the name of `*args`
    defaults: dict[str, str] = {}
    any_required: bool = False
    takes_any_keyword: bool = False

    def by_name(self, call: Specialization) -> dict[str, str] | None:
        """Returns a call's arguments by parameter name, or None if they do not fit."""
        given = dict(zip(self.positional, call.args, strict=False))
        if extra := call.args[len(self.positional) :]:
            if not self.rest:
                return None
            given[self.rest] = f"({extra[0]},)" if len(extra) == 1 else f"({', '.join(extra)})"
        return None if given.keys() & call.kwargs.keys() else given | call.kwargs


class KernelDef(NamedTuple):
    """A function that looks like a kernel, with its lines and directives."""

    name: str  # dotted, inside a class
    line: int  # of the `def`
    first_line: int = 0  # of the first decorator
    end_line: int = 0
    takes_arguments: bool = True  # False for a bare prim_func
    parameters: Parameters = Parameters()
    directives: list[Specialization] = []
    text_digest: str = ""  # tells which kernel an edit was in


@message
class SourceFile(NamedTuple):
    """One version of a file, with all that its syntax tells."""

    path: str
    data: bytes = b""
    digest: str = ""  # empty if the file has not been read
    frontend: str = "tilelang"
    kernels: list[KernelDef] = []
    findings: list[Finding] = []  # a syntax error, bad directives
    outline: Outline = Outline()

    @property
    def parses(self) -> bool:
        return not any(finding.code == "syntax" for finding in self.findings)

    def kernel(self, name: str | None) -> KernelDef | None:
        return next((kernel for kernel in self.kernels if kernel.name == name), None)


def may_hold_kernels(data: bytes) -> bool:
    """Returns False for a file that surely has no kernel, without parsing it."""
    if b"prim_func" in data or b".Kernel(" in data:
        return True
    return b"jit" in data and (b"tilelang" in data or b"tvm" in data)


def read_source(path: str, data: bytes) -> SourceFile:
    """Parses a file's bytes. A syntax error or a bad directive becomes a finding."""
    digest = fingerprints.digest(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(data, path)
            # Some errors show only here. The tree may not nest as deeply as the text may.
            compile(data, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return SourceFile(path, data, digest, findings=[_syntax_finding(path, error)])
    names = recognition.imported_names(tree)
    packages = {name.partition(".")[0] for name in names.values()}
    frontend = "tvm" if "tvm" in packages and "tilelang" not in packages else "tilelang"
    lines, findings = lines_of(data), list[Finding]()
    kernels = {}  # by name, since a later definition replaces an earlier one
    interiors: set[ast.AST] = set()
    for name, node, inner in recognition.kernels_in(tree, names):
        interiors.update(inner)
        first = min(part.lineno for part in [node, *node.decorator_list])
        end = node.end_lineno or node.lineno
        stated = list(_directives(path, lines, first, node.lineno, findings))
        kernels[name] = KernelDef(
            name=name,
            line=node.lineno,
            first_line=first,
            end_line=end,
            takes_arguments=not recognition.is_prim_func(node, names),
            parameters=_parameters(node.args),
            directives=stated,
            text_digest=_edit_digest(lines[first - 1 : end], stated),
        )
    if kernels and b"<typecheck>" in data:
        _add_typechecks(path, lines, kernels, findings)
    file_outline = outline.of(tree, lines, interiors, set(kernels))
    return SourceFile(path, data, digest, frontend, list(kernels.values()), findings, file_outline)


def default_nodes(arguments: ast.arguments) -> dict[str, ast.expr]:
    """Returns the default of each parameter that has one."""
    positional = [*arguments.posonlyargs, *arguments.args]
    pairs = [
        *zip(reversed(positional), reversed(arguments.defaults), strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {parameter.arg: default for parameter, default in pairs if default}


def _edit_digest(text: object, stated: list[Specialization]) -> str:
    """Returns a digest of a kernel's text and directives, which moving them does not change."""
    return fingerprints.key_of(text, [directive._replace(args_at=None) for directive in stated])


def _parameters(arguments: ast.arguments) -> Parameters:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = {name: _text_of(default) for name, default in default_nodes(arguments).items()}
    return Parameters(
        names=[node.arg for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.arg)],
        positional=[parameter.arg for parameter in positional],
        positional_only=bool(arguments.posonlyargs),
        rest=arguments.vararg.arg if arguments.vararg else None,
        defaults=defaults,
        any_required=len(positional) + len(arguments.kwonlyargs) > len(defaults),
        takes_any_keyword=bool(arguments.kwarg),
    )


def _text_of(default: ast.expr) -> str:
    try:
        return ast.unparse(default)
    except RecursionError:  # Python runs far longer expressions than it can print
        return "a long expression"


def _syntax_finding(path: str, error: BaseException) -> Finding:
    if not isinstance(error, SyntaxError):
        return Finding(
            "syntax", f"Python cannot parse this file: {error}", position=Position(path, 1)
        )
    description = f"{type(error).__name__}: {error.msg}"
    return Finding("syntax", description, position=position_of(error, path))


def _add_typechecks(
    path: str, lines: list[str], kernels: dict[str, KernelDef], findings: list[Finding]
) -> None:
    """Adds the file's `<typecheck>` comments to its kernels' directives.

    A comment that names no kernel is for the one that it is in, or else the next.
    """
    tokens = tokenize.generate_tokens(io.StringIO("\n".join(lines)).readline)
    for comment in (token for token in tokens if token.type == tokenize.COMMENT):
        stated_at = Position(path, comment.start[0])
        try:
            if not (found := directives.parse_typecheck(comment.string, stated_at)):
                continue
            named, directive = found
            later = (name for name, kernel in kernels.items() if kernel.end_line >= stated_at.line)
            name = named or next(later, list(kernels)[-1])
            if name not in kernels:
                raise directives.DirectiveError(f"this file has no kernel `{name}`")
        except directives.DirectiveError as error:
            findings.append(Finding("bad-directive", str(error), position=stated_at))
            continue
        kernel = kernels[name]
        kernels[name] = kernel._replace(
            directives=[*kernel.directives, directive],
            text_digest=_edit_digest(kernel.text_digest, [directive]),
        )


def _directives(
    path: str, lines: list[str], first: int, last: int, findings: list[Finding]
) -> Iterator[Specialization]:
    """Yields the directives above and among a kernel's decorators. Bad ones go to `findings`."""
    while first > 1 and lines[first - 2].strip()[:1] in ("#", ""):
        first -= 1
    for number in range(first, last):
        stated_at = Position(path, number)
        try:
            if found := directives.parse(lines[number - 1], stated_at):
                yield found
        except directives.DirectiveError as error:
            findings.append(Finding("bad-directive", str(error), position=stated_at))
