"""Indexes each declaration of a header by namespace and name, with the classes that it needs.

A *cut* is a copy of a header with only the declarations that a kernel may use. It compiles sooner.

An overload or a specialization for a class can be chosen only by code that has that class. So it
*needs* the class, and stays out of a cut that lacks it. Whatever is not understood stays in.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tld_compiler.native.cutting import declarations, syntax
from tld_compiler.native.cutting.declarations import Declaration, Declared, Kind

_MARKER = re.compile(r'^# (\d+) ("(?:[^"\\]|\\.)*")([ \d]*)$', re.MULTILINE)
_PRAGMA = re.compile(r"^#pragma (.*)", re.MULTILINE)
# These reach no further than the next declaration, or change no code.
_LOCAL_PRAGMA = re.compile(r"\w+_disable|GCC (diagnostic|visibility|system_header)|once|warning")
# These attributes may put a declaration into the binary even if nothing uses it.
_IN_THE_BINARY = re.compile(r"__attribute__\s*\(\((?:global|constant|managed|used|device)\)\)")
_QUALIFIERS = {"const", "volatile", "struct", "class", "enum", "union", "typename"}
# The standard's `<<` and `>>` for temporaries take any type, as long as it derives from `ios_base`.
_ANY_STREAM = re.compile(r"\b_[OI]stream ?&&")
_MANY_SPECIALIZATIONS = 16  # a template with this many has them told apart by their values

# A declaration's number; whether it is a function; the classes that it needs; the values of its
# template arguments. Plain tuples, because an index is stored with `marshal`.
Entry = tuple[int, bool, tuple[str, ...], tuple[str, ...]]


class Piece(NamedTuple):
    """Locates one declaration in the text, with what is needed to emit it alone."""

    start: int
    end: int
    marker: str  # the line marker that holds at its start
    scopes: tuple[str, ...]  # the text that opens each namespace or linkage block around it
    namespace: str  # such as `::cuda::std`, without inline namespaces; empty for the global one
    types: tuple[str, ...]  # the full names of the classes that it declares


class Namespaces(NamedTuple):
    """Resolves the names of namespaces, following aliases and using-directives."""

    named: dict[str, list[str]]  # the namespaces that each full name or alias stands for
    nominated: dict[str, list[str]]  # the namespaces that each one names in `using namespace`

    def visible_from(self, namespace: str) -> set[str]:
        """Returns the namespaces that an unqualified name is looked up in."""
        parts = namespace.split("::")
        return self.with_nominated("::".join(parts[:end]) for end in range(1, len(parts) + 1))

    def with_nominated(self, namespaces: Iterable[str]) -> set[str]:
        """Returns the namespaces, and all that their using-directives lead to."""
        found, waiting = set(), list(namespaces)
        while waiting:
            if (namespace := waiting.pop()) not in found:
                found.add(namespace)
                waiting += self.nominated.get(namespace, ())
        return found

    def inside(self, scopes: Iterable[str], name: str) -> set[str]:
        """Returns the namespaces in which to look for what follows `name::`."""
        full_names = (f"{scope}::{name}" for scope in scopes)
        return self.with_nominated(one for full in full_names for one in self.named.get(full, ()))


class Index(NamedTuple):
    """Holds a header's declarations, and the tables that find them by name."""

    pieces: list[Piece]
    entries: dict[str, dict[str, list[Entry]]]  # by name, then by namespace
    namespaces: Namespaces
    always: list[int]  # the pieces that every cut keeps
    pragmas: dict[int, str]  # the `#pragma` lines that must stay, by the next piece's number


def index_of(text: str) -> Index:
    """Indexes preprocessed text."""
    return _Indexer(text).index


class _Indexer:
    def __init__(self, text: str) -> None:
        self._text = text
        self.index = Index([], {}, Namespaces({}, {}), [], {})
        self._namespace_of: dict[tuple[str, ...], str] = {(): ""}
        self._by_full_name: dict[str, list[tuple[int, Declared]]] = {}  # by full name
        self._classes: dict[tuple[str, ...], str] = {}
        found = list(declarations.split(text))
        for declaration, marker in zip(found, _markers(text, found), strict=True):
            self._add_piece(declaration, marker)
        self._keep_pragmas()
        for full_name, overloads in self._by_full_name.items():
            self._add_entries(full_name, overloads)

    def _add_piece(self, declaration: Declaration, marker: str) -> None:
        start, end, scopes, declared = declaration
        number, namespace = len(self.index.pieces), self._namespace(scopes)
        names: list[str] = []
        if declared.kind in (Kind.DIRECTIVE, Kind.NAMESPACE_ALIAS):
            self._note_namespaces(namespace, declared)
        elif declared.name:
            names = [self._full_name(namespace, declared.name)]
            names += [f"{namespace}::{name}" for name in declared.other_names]
        if (not names and declared.kind != Kind.INERT) or self._is_emitted(declaration):
            self.index.always.append(number)
        for full_name in names:
            is_own = full_name.endswith(f"::{declared.name[-1]}") or full_name != names[0]
            member = declared._replace(kind=Kind.INERT, parameters="")
            self._by_full_name.setdefault(full_name, []).append(
                (number, declared if is_own else member)
            )
        types = tuple(names) if declared.kind == Kind.TYPE else ()
        self.index.pieces.append(Piece(start, end, marker, scopes, namespace, types))

    def _is_emitted(self, declaration: Declaration) -> bool:
        """Says whether this is a kernel or device variable, which is emitted even if unused."""
        start, end, _, declared = declaration
        if declared.is_template or declared.kind not in (Kind.FUNCTION, Kind.OTHER):
            return False
        marks = " ".join(_IN_THE_BINARY.findall(self._text[start:end].partition("{")[0]))
        return bool(
            marks.replace("((device))", "").count("((") or (marks and declared.kind == Kind.OTHER)
        )

    def _namespace(self, scopes: tuple[str, ...]) -> str:
        """Returns the full name of the namespace that these blocks open, without inline ones."""
        if scopes not in self._namespace_of:
            namespace, named = self._namespace(scopes[:-1]), self.index.namespaces.named
            opening = syntax.without_decoration(syntax.without_text(scopes[-1]))
            for inline, name in re.findall(
                r"(inline )?(?:namespace |::) *(?!inline)(\w+)", opening
            ):
                full_name = f"{namespace}::{name}"
                namespace = named.setdefault(full_name, [namespace if inline else full_name])[0]
            self._namespace_of[scopes] = namespace
        return self._namespace_of[scopes]

    def _note_namespaces(self, namespace: str, declared: Declared) -> None:
        namespaces = self.index.namespaces
        scopes = namespaces.visible_from(namespace)
        for name in filter(syntax.is_name, declared.target):
            scopes = namespaces.inside(scopes, name)
        if declared.kind == Kind.DIRECTIVE:
            namespaces.nominated.setdefault(namespace, []).extend(sorted(scopes))
        else:
            namespaces.named[f"{namespace}::{declared.name[0]}"] = sorted(scopes)

    def _full_name(self, namespace: str, name: tuple[str, ...]) -> str:
        """Returns the name under which a declaration is indexed. A member has its class's name."""
        named = self.index.namespaces.named
        for at, part in enumerate(name[:-1]):
            scopes = [namespace] if at else self.index.namespaces.visible_from(namespace)
            full_names = [f"{scope}::{part}" for scope in sorted(scopes, key=len, reverse=True)]
            known = [full for full in full_names if full in named or full in self._by_full_name]
            if not known:  # it is the end of a return type
                break
            if known[0] not in named:
                return known[0]
            namespace = named[known[0]][0]
        return f"{namespace}::{name[-1]}"

    def _keep_pragmas(self) -> None:
        """Notes each pragma between declarations whose effect may reach later ones."""
        pieces, number, pushed = self.index.pieces, 0, 0
        for pragma in _PRAGMA.finditer(self._text):
            while pieces[number].end <= pragma.start():
                number += 1
            before = syntax.without_text("\n" + self._text[pieces[number].start : pragma.start()])
            if before.strip() or _LOCAL_PRAGMA.match(pragma[1]):
                continue
            pushed += pragma[1].startswith("nv_diagnostic push")
            if not (pushed and "diag" in pragma[1]):
                self.index.pragmas[number] = f"{self.index.pragmas.get(number, '')}{pragma[0]}\n"
            pushed -= pragma[1].startswith("nv_diagnostic pop")

    def _add_entries(self, full_name: str, overloads: list[tuple[int, Declared]]) -> None:
        """Indexes each declaration of one name, with the classes that it needs."""
        namespace, _, name = full_name.rpartition("::")
        values = self._values(overloads)
        entries = self.index.entries.setdefault(name, {}).setdefault(namespace, [])
        for number, declared in overloads:
            where = self.index.pieces[number].namespace
            needs = {
                *self._needed_by(declared.arguments, where, declared),
                *self._needed_by(declared.parameters, where, declared),
            } - {full_name}
            if full_name == "::std::operator" and _ANY_STREAM.search(declared.parameters):
                needs.add("::std::ios_base")
            is_function = declared.kind == Kind.FUNCTION
            entries.append((number, is_function, tuple(sorted(needs)), values.get(number, ())))

    def _values(self, overloads: list[tuple[int, Declared]]) -> dict[int, tuple[str, ...]]:
        """Returns the leading constants of each specialization of a template that has many.

        A cut can then keep only those whose constants it has. This applies only if the primary
        template cannot be instantiated. Leaving out a specialization that is needed is then a
        compile error, and never a silent use of the primary template.
        """
        special = {number: r for number, r in overloads if r.kind == Kind.TYPE and r.arguments}
        general = [self.index.pieces[number] for number, r in overloads if not r.arguments]
        texts = [self._text[piece.start : piece.end] for piece in general]
        if len(special) < _MANY_SPECIALIZATIONS or any(
            "{" in text and "always_false" not in text for text in texts
        ):
            return {}
        values = {
            number: list(leading_values(r.arguments, r.template_parameters))
            for number, r in special.items()
        }
        count = min(map(len, values.values()))
        return {number: tuple(found[:count]) for number, found in values.items()}

    def _needed_by(self, group: str, namespace: str, declared: Declared) -> Iterator[str]:
        """Yields the classes that a list of parameters or template arguments names."""
        for item in syntax.items_of(group) if group else ():
            tokens = [token for token in item if token not in _QUALIFIERS]
            if not tokens or tokens[0] in declared.template_parameters or "*" in tokens:
                continue
            name, rest = _leading_name(tokens)
            if "::" not in rest and (found := self._class_named(namespace, name)):
                yield found
                if rest and rest[0][0] == "<":
                    yield from self._needed_by(rest[0], namespace, declared)

    def _class_named(self, namespace: str, name: Sequence[str]) -> str:
        """Returns the full name of the one class that a name can mean, or else ""."""
        key = (namespace, *name)
        if name and key not in self._classes:
            self._classes[key] = ""  # against aliases that lead in a circle
            namespaces = self.index.namespaces
            scopes = namespaces.visible_from(namespace) if name[0] else namespaces.visible_from("")
            for part in filter(None, name[:-1]):
                scopes = namespaces.inside(scopes, part)
            meanings = {
                meaning for scope in scopes for meaning in self._meanings(f"{scope}::{name[-1]}")
            }
            self._classes[key] = meanings.pop() if len(meanings) == 1 else ""
        return self._classes.get(key, "")

    def _meanings(self, full_name: str) -> Iterator[str]:
        """Yields the class that each declaration of a name stands for, or "" for anything else."""
        for number, declared in self._by_full_name.get(full_name, ()):
            piece = self.index.pieces[number]
            if declared.kind == Kind.TYPE:
                yield full_name if len(piece.types) == 1 else piece.types[0]
            elif declared.kind == Kind.ALIAS:
                name, rest = _leading_name([t for t in declared.target if t not in _QUALIFIERS])
                is_decorated = any(token[0] != "<" for token in rest)
                is_plain = not (is_decorated or declared.is_template or declared.other_names)
                if (found := self._class_named(piece.namespace, name)) or name != [
                    declared.name[0]
                ]:
                    yield found if is_plain else ""
            elif declared.kind == Kind.OTHER:
                yield ""


def leading_values(arguments: str, variables: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yields template arguments up to the first that is neither a number nor an enumerator."""
    for item in syntax.items_of(arguments):
        is_number = len(item) == 1 and item[0].isdigit()
        if not (is_number or ("::" in item and not _leading_name(item)[1])) or item[0] in variables:
            return
        yield item[-1]


def _leading_name(tokens: list[str]) -> tuple[list[str], list[str]]:
    """Returns the parts of the qualified name that starts the tokens, and the other tokens.

    After a leading `::`, the first part is empty.
    """
    tokens = ["", *tokens] if tokens[:1] == ["::"] else tokens
    end = 1
    while tokens[end : end + 1] == ["::"]:
        end += 2
    parts = tokens[:end:2]
    return (parts, tokens[end:]) if parts and syntax.is_name(parts[-1]) else ([], tokens)


def _markers(text: str, found: list[Declaration]) -> Iterator[str]:
    """Yields the line marker that holds at the start of each declaration."""
    markers = _MARKER.finditer(text)
    upcoming = next(markers, None)
    line, place, counted = 1, '""', 0
    for declaration in found:
        while upcoming and upcoming.end() < declaration.start:
            is_system = " 3" in upcoming[3]
            line, counted = int(upcoming[1]), upcoming.end() + 1
            place = f"{upcoming[2]} 3" if is_system else upcoming[2]
            upcoming = next(markers, None)
        line, counted = line + text.count("\n", counted, declaration.start), declaration.start
        yield f"# {line} {place}"
