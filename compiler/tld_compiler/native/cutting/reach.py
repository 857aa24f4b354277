"""Follows names from a kernel through the headers, as C++ would look them up, and a little further.

A name keeps every declaration that it could mean, in each namespace that is visible. Where all of a
function's overloads are left out, a stand-in that no call can match keeps the name declared, so
that it still hides those of the namespaces around it.
"""

import re

from tld_compiler.native.cutting import syntax
from tld_compiler.native.cutting.index import Entry, Index, leading_values
from tld_compiler.native.cutting.syntax import NAME

References = set[tuple[str, str]]

# A name after `.` or `->` is a member, and comes with its class.
_REFERENCE = re.compile(rf"(?<![\w.])(?<!->)((?:::\s*)?{NAME}(?:\s*::\s*{NAME})*)\s*([(<]?)")
_SPACE_BEFORE_SCOPE = re.compile(r"\s+(?=::)")
_DIRECTIVE = re.compile(r"\b(?:using\s+namespace|namespace\s+\w+\s*=)\s*([\w:]+)")
_ARGUMENTS = re.compile(r"<[^<>;]*,[^<>;]*>")
_ENTERING = re.compile(r'^(# \d+ "[^"]*") [12]\b', re.MULTILINE)
_LEADING_DIRECTIVES = re.compile(r"(?:\s*#.*)*")
# What the language, or the compiler, looks up without its being written.
_IMPLIED = """operator() std::initializer_list size_t ptrdiff_t std::size_t std::nullptr_t
    std::align_val_t std::type_info dim3 uint3 threadIdx blockIdx blockDim gridDim warpSize"""
_IMPLIED_BY = {
    re.compile(r"\bauto[\s&]*\["): "std::tuple_size std::tuple_element get()",
    re.compile(r"\bfor\s*\([^;]*[^:]:[^:]"): "begin() end()",
    re.compile("<=>"): "std::strong_ordering std::weak_ordering std::partial_ordering",
}
_STAND_IN = 'extern "C++" {{ template <class... Any> void {}(struct ::tld_left_out, Any...); }}'


def references_in(code: str) -> References:
    """Returns each name in the code as it is written, with the `(` or `<` that follows it."""
    literals = syntax.literal_operators_in(code)
    code = syntax.without_text("\n" + code)
    implied = [names for pattern, names in _IMPLIED_BY.items() if pattern.search(code)]
    code = ";".join([code, *implied, *literals])
    found = set()
    for name, bracket in set(_REFERENCE.findall(code)):
        # `a ::b` is one name, or else two as in `return ::b`.
        for start in [0, *(space.end() for space in _SPACE_BEFORE_SCOPE.finditer(name))]:
            found.add(("".join(name[start:].split()), bracket))
    return found | {(name, "using") for name in _DIRECTIVE.findall(code)}


def values_in(code: str) -> set[tuple[str, ...]]:
    """Returns the leading constants of each list of template arguments."""
    found = (tuple(leading_values(group)) for group in set(_ARGUMENTS.findall(code)))
    return {values for values in found if len(values) > 2}


def cut(
    text: str,
    index: Index,
    references: References,
    values: set[tuple[str, ...]],
    pieces_read: dict[int, References],
) -> str:
    """Returns the text without the declarations that the references cannot reach.

    `pieces_read` caches each piece's references, which take half of the time to find. It is updated
    in place.
    """
    search = _Search(text, index, values, pieces_read)
    search.run(references | references_in(_IMPLIED))
    return search.emitted()


class _Search:
    """Computes the closure of the declarations that a set of references reaches."""

    def __init__(
        self,
        text: str,
        index: Index,
        values: set[tuple[str, ...]],
        pieces_read: dict[int, References],
    ) -> None:
        self._text, self._index, self._pieces_read = text, index, pieces_read
        self._values = {found[:count] for found in values for count in range(len(found) + 1)} | {()}
        self._kept: set[int] = set()
        self._unread: list[int] = []
        self._live = {""}  # the classes that are kept, and their namespaces
        self._waiting: dict[str, list[Entry]] = {}  # by the class or namespace that each needs
        self._looked_up: set[tuple[str, str]] = set()
        self._called: set[str] = set()
        self._followed: set[tuple[object, ...]] = set()

    def run(self, references: References) -> None:
        self._follow(references, "")
        for number in self._index.always:
            self._consider((number, False, (), ()))
        while self._unread:
            number = self._unread.pop()
            piece = self._index.pieces[number]
            if number not in self._pieces_read:
                self._pieces_read[number] = references_in(self._text[piece.start : piece.end])
            self._follow(self._pieces_read[number] | {("operator", "")}, piece.namespace)
            for name in (*piece.types, piece.namespace) if piece.types else ():
                self._live.add(name)
                for entry in self._waiting.pop(name, ()):
                    self._consider(entry)

    def emitted(self) -> str:
        """Returns the text of the kept declarations, each inside its namespaces."""
        stand_ins = {}
        for namespace, name in self._looked_up:
            number, is_function, _, _ = self._index.entries[name][namespace][0]
            if is_function and not name.startswith("operator"):
                stand_ins[number] = _STAND_IN.format(name)
        lines = ["struct tld_left_out {};"]
        inside: tuple[str, ...] = ()
        opened = set()  # each namespace is opened in its place, for the directives that name it
        for number, (start, end, marker, scopes, *_) in enumerate(self._index.pieces):
            pragmas, is_kept = self._index.pragmas.get(number), number in self._kept
            if is_kept or pragmas or number in stand_ins or scopes not in opened:
                if scopes != inside:
                    lines += ["}" * len(inside), *scopes]
                    inside = scopes
                    opened.add(scopes)
                lines += [pragmas or ""]
                if is_kept:
                    lines += [marker, _without_leading_pragmas(self._text[start:end])]
                elif number in stand_ins:
                    lines.append(stand_ins[number])
        return _ENTERING.sub(r"\1", "\n".join([*lines, "}" * len(inside), ""]))

    def _follow(self, references: References, namespace: str) -> None:
        namespaces = self._index.namespaces
        visible = namespaces.visible_from(namespace)
        directives = tuple(sorted(name for name, use in references if use == "using"))
        for name in directives:
            scopes = visible
            for part in filter(None, name.split("::")):
                scopes = namespaces.inside(scopes, part)
            visible = visible | scopes
        for name, bracket in references:
            if (key := (namespace, directives, name, bracket)) in self._followed:
                continue
            self._followed.add(key)
            parts = name.split("::")
            scopes = visible if parts[0] else namespaces.visible_from("")
            for part in filter(None, parts):
                self._look_up(scopes, part)
                # A local alias of a namespace is no name that is known here.
                scopes = namespaces.inside(scopes, part) or (visible if directives else set())
            if bracket and len(parts) == 1:
                self._look_up_by_arguments(name)

    def _look_up(self, scopes: set[str], name: str) -> None:
        by_namespace = self._index.entries.get(name, {})
        for namespace in scopes & by_namespace.keys():
            if (namespace, name) not in self._looked_up:
                self._looked_up.add((namespace, name))
                for entry in by_namespace[namespace]:
                    self._consider(entry)

    def _look_up_by_arguments(self, name: str) -> None:
        """Does argument-dependent lookup: finds functions in the namespaces of kept classes."""
        if name not in self._called:
            self._called.add(name)
            for namespace, entries in self._index.entries.get(name, {}).items():
                for number, is_function, needs, values in entries:
                    if is_function:
                        self._consider((number, True, (*needs, namespace), values))

    def _consider(self, entry: Entry) -> None:
        """Keeps a declaration, or puts it off until the classes that it needs are kept."""
        number, _, needs, values = entry
        if number in self._kept or values not in self._values:
            return
        for need in needs:
            if need not in self._live:
                self._waiting.setdefault(need, []).append(entry)
                return
        self._kept.add(number)
        self._unread.append(number)


def _without_leading_pragmas(code: str) -> str:
    """Removes the pragmas before a declaration, except those that apply to it alone.

    The others that matter are emitted from `Index.pragmas`.
    """
    leading = _LEADING_DIRECTIVES.match(code)
    assert leading
    return re.sub(r"#pragma (?!\w+_disable).*", "", leading[0]) + code[leading.end() :]
