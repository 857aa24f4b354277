"""Parses directives, the comments above a kernel that each give it one specialization."""

import ast
import difflib
import re
import warnings

from tld._protocol.model import Position, Specialization

OPTIONS = ("target", "out_idx", "pass_configs", "compile_flags")

_DIRECTIVE = re.compile(r"\s*#\s*tld\s*([\[:].*)")
_TYPECHECK = re.compile(r"#\s*<typecheck>(.*)")
_IGNORE = re.compile(r"#\s*tld\s*:\s*ignore\[([^\]]*)\]")


class DirectiveError(ValueError):
    """A directive is malformed."""


def parse(line: str, stated_at: Position) -> Specialization | None:
    """Returns a directive's specialization, or None if the line is no directive.

    Raises DirectiveError if it is a malformed one.
    """
    match = _DIRECTIVE.match(line)
    if not match or _IGNORE.match(line.strip()):
        return None
    options, arguments = _split(match[1])
    for name in options.keys() - set(OPTIONS):
        nearest = difflib.get_close_matches(name, OPTIONS, n=1, cutoff=0)[0]
        raise DirectiveError(f"unknown build option `{name}`; did you mean `{nearest}`?")
    return Specialization("directive", _keywords(arguments), [], [options], stated_at)


def parse_typecheck(comment: str, stated_at: Position) -> tuple[str, Specialization] | None:
    """Parses the `<typecheck>` comment of TileLang's own language server.

    Returns the name of the kernel that it is for, which may be empty, and the specialization.
    """
    if not (match := _TYPECHECK.match(comment)):
        return None
    kwargs = _keywords(match[1])
    kernel, target = (kwargs.pop(name, "") for name in ("kernel", "target"))
    options = {"target": repr(target) if target.isidentifier() else target} if target else {}
    return kernel.strip("'\""), Specialization("directive", kwargs, [], [options], stated_at)


def ignored_codes(comment: str) -> set[str]:
    """Returns the diagnostic codes that a comment lists in `tld: ignore[...]`."""
    return {code.strip() for codes in _IGNORE.findall(comment) for code in codes.split(",")}


def _split(rest: str) -> tuple[dict[str, str], str]:
    """Splits what follows `# tld` into the build options and the text of the arguments."""
    if rest.startswith(":"):
        return {}, rest[1:]
    # The options may hold brackets and colons of their own: take the first cut that parses.
    problem = DirectiveError("expected `# tld[option=value, ...]: name=value, ...`")
    for end in re.finditer(r"\]\s*(:|$)", rest):
        try:
            return _keywords(rest[1 : end.start()]), rest[end.end() :]
        except DirectiveError as error:
            problem = error
    raise problem


def _keywords(text: str) -> dict[str, str]:
    """Parses `name=value, ...` into the text of each value."""
    try:
        with warnings.catch_warnings(action="ignore"):
            call = ast.parse(f"f({text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise DirectiveError(
            f"cannot read `{text.strip()}`: {getattr(error, 'msg', error)}"
        ) from None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
        raise DirectiveError(f"expected `name=value, ...`, not `{text.strip()}`")
    names = [keyword.arg for keyword in call.keywords]
    if None in names or len(set(names)) < len(names):
        raise DirectiveError(f"each argument needs a name of its own in `{text.strip()}`")
    return {str(keyword.arg): ast.unparse(keyword.value) for keyword in call.keywords}
