"""Adds help to the exceptions that a kernel's Python commonly raises."""

import difflib
import linecache
import re

from tld._protocol.model import Finding, LineFix
from tld._source.text import split_comment
from tld_compiler.frontends.tilelang.private import wording

_BUILT_IN = re.compile(r"(?<![.\w])(min|max)\(")
_OF_SYMBOL = re.compile(r"'Var'|\bnot Var\b")
_SYMBOLS = (
    "a `T.const` or `T.dynamic` is a symbol and no Python number, even where its value is known"
)


def with_advice_for(finding: Finding, error: BaseException) -> Finding:
    """Returns the finding with a note, and where possible a fix, if the error is a known kind."""
    if isinstance(error, AttributeError) and error.name:
        return with_spelling_fix(finding, error.name, dir(error.obj))
    at = finding.position
    code, _ = split_comment(linecache.getline(at.file, at.line) if at else "")
    if wording.is_truth_of_expression(str(error)) and (call := _BUILT_IN.search(code)):
        name = call[1]
        note = f"help: Python's `{name}` cannot compare run-time values; use `T.{name}`"
        fix = LineFix(f"Change to `T.{name}`", f"{name}(", f"T.{name}(")
        return finding._replace(notes=[*finding.notes, note], fix=fix)
    if isinstance(error, TypeError) and _OF_SYMBOL.search(str(error)):
        use = "`T.pow(T.float32(n), p)`" if "pow()" in str(error) else "TileLang's functions"
        note = f"help: compute with {use}, or pass the number as an argument"
        return finding._replace(notes=[*finding.notes, _SYMBOLS, note])
    return wording.with_advice(finding, error)


def with_spelling_fix(finding: Finding, name: str, known: list[str]) -> Finding:
    """Returns the finding with the known attributes that are nearest to a misspelt one."""

    def letters(word: str) -> str:
        return word.lower().replace("_", "")

    public = [candidate for candidate in known if not candidate.startswith("_")]
    same = [candidate for candidate in public if letters(candidate) == letters(name)]
    nearest = same or difflib.get_close_matches(name, public, n=4)
    if not nearest:
        return finding
    options = " or ".join(f"`{candidate}`" for candidate in nearest)
    fix = LineFix(f"Change to `{nearest[0]}`", f".{name}", f".{nearest[0]}")
    return finding._replace(notes=[*finding.notes, f"help: did you mean {options}?"], fix=fix)
