"""Splits preprocessed C++ into its namespace-level declarations, and reads what each declares."""

import enum
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tld_compiler.native.cutting import syntax
from tld_compiler.native.cutting.syntax import BRACES, NAME, PARENTHESES, is_name

_UP_TO_A_BRACE = re.compile(rf"\s*+((?:[^;{{}}(]++|{PARENTHESES})*+)([;{{}}]|\Z)")
_BRACES = re.compile(BRACES)
_OPENS_A_SCOPE = re.compile(r"(?:inline\s+)?namespace\b[\w\s:]*$|extern\s*$")
_CONTINUES = re.compile(r"\s*[;,{&|>).=(*+\-?]")
_CLASS_KEYS = {"struct", "class", "union", "enum"}
_TAKE_PARENTHESES = {"decltype", "__decltype", "__typeof__", "__typeof", "explicit", "noexcept"}


class Kind(enum.Enum):
    """Tells the kinds of declaration apart."""

    TYPE = enum.auto()  # a class or an enumeration
    ALIAS = enum.auto()
    FUNCTION = enum.auto()
    OTHER = enum.auto()  # a variable, a concept or a using-declaration
    NAMESPACE_ALIAS = enum.auto()
    DIRECTIVE = enum.auto()  # `using namespace`
    INERT = enum.auto()  # it declares nothing
    UNKNOWN = enum.auto()


class Declared(NamedTuple):
    """Describes what one declaration declares."""

    kind: Kind
    name: tuple[str, ...] = ()  # with its qualifiers
    arguments: str = ""  # the `<...>` of a specialization
    parameters: str = ""  # the `(...)` of a function
    template_parameters: frozenset[str] = frozenset()
    is_template: bool = False
    other_names: tuple[str, ...] = ()  # as `b` in `int a, b;`
    target: tuple[str, ...] = ()  # the tokens that an alias or a directive stands for


class Declaration(NamedTuple):
    """Locates one declaration in the text."""

    start: int
    end: int
    scopes: tuple[str, ...]  # the text that opens each namespace or linkage block around it
    declared: Declared


class ParseError(Exception):
    """Says that the text cannot be split into declarations."""


def split(text: str) -> Iterator[Declaration]:
    """Yields the declarations of a text.

    Each starts where the last one ended, so directives go with what follows them.
    """
    named = syntax.with_literal_operators_named(text)
    code = syntax.without_decoration(syntax.without_text("\n" + named)[1:])
    scopes: tuple[str, ...] = ()
    start = position = 0
    outline = ""  # the declaration so far
    while (found := _UP_TO_A_BRACE.match(code, position)) and found[2]:
        outline, position = outline + found[1], found.end()
        if found[2] == ";":
            yield Declaration(start, position, scopes, read(syntax.tokens_of(outline + ";")))
        elif found[2] == "}":
            yield Declaration(start, position - 1, scopes, Declared(Kind.INERT))
            scopes = scopes[:-1]
        elif _OPENS_A_SCOPE.match(outline):
            yield Declaration(start, found.start(1), scopes, Declared(Kind.INERT))
            opening = re.sub(r"(?m)^#.*", "", text[found.start(1) : position])
            scopes = (*scopes, " ".join(opening.split()))
        else:
            if not (body := _BRACES.match(code, position - 1)):
                raise ParseError("a brace is not closed")
            position = body.end()
            outline += body[0] if re.search(r"\benum\b", outline) else "{}"
            if _CONTINUES.match(code, position):
                continue
            declared = read(syntax.tokens_of(outline))
            if declared.kind != Kind.FUNCTION:
                outline += " "
                continue
            yield Declaration(start, position, scopes, declared)
        start, outline = position, ""
    if not found or scopes or outline or found[1]:
        raise ParseError("the text ends inside a declaration")
    yield Declaration(start, len(text), (), Declared(Kind.INERT))


def read(tokens: list[str]) -> Declared:
    """Returns what a declaration declares, given its tokens."""
    try:
        parameters: set[str] = set()
        is_template = False
        while tokens[0] in ("template", "__extension__") or tokens[:2] == ["extern", "template"]:
            if tokens[0] == "template" and tokens[1][0] == "<":
                parameters.update(item[-1] for item in syntax.items_of(tokens[1]) if item)
                tokens, is_template = _after_constraint(tokens[2:]), True
            else:
                tokens = tokens[1:]
        declared = _read_plain(tokens)
    except IndexError:
        return Declared(Kind.UNKNOWN)
    return declared._replace(template_parameters=frozenset(parameters), is_template=is_template)


def _after_constraint(tokens: list[str]) -> list[str]:
    """Returns the tokens without a leading `requires` clause."""
    at = 0
    while tokens[at] == "requires" if at == 0 else tokens[at] in ("&&", "||"):
        at += 1
        if tokens[at] == "requires":
            at += 2 if tokens[at + 1][0] == "{" else 3
            continue
        at += 2 if tokens[at] == "::" else 1
        while tokens[at][0] == "<" or (tokens[at] == "::" and tokens[at - 1][0] != "("):
            at += 2 if tokens[at] == "::" else 1
    return tokens[at:]


def _read_plain(tokens: list[str]) -> Declared:
    """Reads a declaration whose template headers have been removed."""
    match tokens:
        case ["static_assert" | "_Static_assert" | ";", *_]:
            return Declared(Kind.INERT)
        case ["using", "namespace", *target, ";"]:
            return Declared(Kind.DIRECTIVE, target=tuple(target))
        case ["namespace", alias, "=", *target, ";"]:
            return Declared(Kind.NAMESPACE_ALIAS, (alias,), target=tuple(target))
        case ["using", alias, "=", *target, ";"]:
            return Declared(Kind.ALIAS, (alias,), target=tuple(target))
        case ["using", *target, ";"] if "," not in target and "enum" not in target:
            return Declared(Kind.ALIAS, (target[-1],), target=tuple(target))
        case ["using", *_]:
            return Declared(Kind.UNKNOWN)
    if "typedef" in tokens:
        return _read_typedef([token for token in tokens if token != "typedef"])
    end = _end_of_name(tokens)
    name, arguments, first = _name_before(tokens, end - 1 if tokens[end - 1] == "final" else end)
    if first and tokens[first - 1] in _CLASS_KEYS and tokens[end][0] in ":{;" and name:
        return Declared(Kind.TYPE, name, arguments, other_names=_other_names(tokens, end))
    if not name:
        if tokens[end - 1] in _CLASS_KEYS and (names := _other_names(tokens, end)):
            first_name, *others = names
            return Declared(Kind.OTHER, (first_name,), other_names=tuple(others))
        return Declared(Kind.UNKNOWN)
    if tokens[end][0] == "(" and not tokens[end][1:].lstrip().startswith(("*", "&")):
        return Declared(Kind.FUNCTION, name, arguments, tokens[end])
    if tokens[end][0] == "(":
        return Declared(Kind.UNKNOWN)
    return Declared(Kind.OTHER, name, arguments, other_names=_other_names(tokens, end))


def _read_typedef(tokens: list[str]) -> Declared:
    names = list(_other_names(tokens, 0))
    for token, following in itertools.pairwise(tokens):
        if token[0] == "(" and following[0] in "([":  # as in `(*name)(int)`
            names = [*filter(is_name, re.findall(NAME, token)), *names[1:]]
            break
    for at, token in enumerate(tokens[:-2]):
        if token in _CLASS_KEYS and is_name(tokens[at + 1]) and tokens[at + 2][0] in ":{":
            return Declared(Kind.TYPE, (tokens[at + 1],), other_names=tuple(names))
    if any(token[0] == "{" for token in tokens):
        return Declared(Kind.TYPE, (names[-1],), other_names=tuple(names[:-1]))
    return Declared(
        Kind.ALIAS, (names[0],), other_names=tuple(names[1:]), target=tuple(tokens[:-2])
    )


def _end_of_name(tokens: list[str]) -> int:
    """Returns the position of the token after the declared name."""
    for at, token in enumerate(tokens):
        is_call = token[0] == "(" and tokens[at - 1] not in _TAKE_PARENTHESES
        if is_call or token[0] in "=;{,[" or token == ":":
            return at
    raise IndexError


def _name_before(tokens: list[str], end: int) -> tuple[tuple[str, ...], str, int]:
    """Reads the qualified name that ends at `end`.

    Returns its parts, the template arguments of the outermost part that has any, and its start.
    """
    parts: list[str] = []
    arguments, at = "", end
    while at:
        if tokens[at - 1][0] == "<" and at > 1:
            arguments, at = tokens[at - 1], at - 1
        if not is_name(tokens[at - 1]):
            break
        parts.insert(0, tokens[at - 1])
        at -= 2 if at > 1 and tokens[at - 2] == "~" else 1
        if not at or tokens[at - 1] != "::":
            break
        at -= 1
    return tuple(parts), arguments, at


def _other_names(tokens: list[str], start: int) -> tuple[str, ...]:
    """Returns the unscoped enumerators, and the declarators from `start` on."""
    names = []
    is_unscoped = "enum" in tokens and {"class", "struct"}.isdisjoint(tokens)
    is_declarator = start == 0
    for at in range(start, len(tokens) - 1):
        token = tokens[at]
        if token[0] == "{" and is_unscoped:
            names += re.findall(rf"[{{,]\s*({NAME})", token)
        if token in ("=", ":") or token == "," or token[0] == "{":
            is_declarator = token not in ("=", ":")
        elif is_declarator and is_name(token) and tokens[at + 1][0] in ";,[(=":
            names.append(token)
    return tuple(names)
