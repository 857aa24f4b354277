"""Tokenizes as much of C++ as it takes to tell what a declaration declares."""

import re
from collections.abc import Iterator

KEYWORDS = frozenset(
    """alignas alignof asm auto bool break case catch char char8_t char16_t char32_t class concept
    const const_cast consteval constexpr constinit continue decltype default delete do double else
    enum explicit extern false final float for friend goto if inline int long mutable namespace new
    noexcept nullptr private protected public register reinterpret_cast requires return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typename union unsigned using virtual void volatile wchar_t while _Complex __asm __asm__
    __attribute__ __decltype __extension__ __inline __inline__ __int128 __restrict __restrict__
    __signed__ __thread __typeof __typeof__""".split()  # noqa: SIM905
)
NAME = r"[A-Za-z_]\w*+"


def _nested(opening: str, closing: str, depth: int, plain: str = "") -> str:
    """Returns a pattern that matches balanced brackets, up to this depth.

    `plain` matches what may lie between them. By default that is anything but those brackets.
    """
    plain = plain or f"[^{opening}{closing}]++"
    pattern = f"{opening}(?:{plain})*+{closing}"
    for _ in range(depth):
        pattern = f"{opening}(?:{plain}|{pattern})*+{closing}"
    return pattern


PARENTHESES, BRACES = _nested(r"\(", r"\)", 40), _nested(r"\{", r"\}", 40)
_ANGLES = _nested("<", ">", 12, rf"[^<>(){{}};]++|{PARENTHESES}|{BRACES}")
_TOKEN = re.compile(rf"{NAME}|::|{PARENTHESES}|{BRACES}|{_ANGLES}|\[[^\]]*+\]|&&|\|\||\d\w*|\S")
_STRING = (
    r"""R"([^(\s"]*)\((?s:.*?)\)\1"|"(?:[^"\\\n]++|\\.)*+"|"""
    r"""'(?<![0-79a-fA-F]')(?:[^'\\\n]|\\[^'\n]{0,9}|\\')'"""
)
_TEXT = re.compile(rf"{_STRING}|\n#[^\n]*|//[^\n]*|/\*(?s:.*?)\*/")
_DECORATION = re.compile(
    rf"(?:__attribute__|__attribute|alignas|__declspec)\s*{PARENTHESES}|\[\[[^\]]*\]\]"
)
LITERAL = "operator__"  # starts the ordinary name that stands for a literal operator
# A leading `\b` would keep `re` from searching for the word itself, which is far quicker.
_LITERAL_OPERATOR = re.compile(r'operator(?<!\woperator)\s*""\s*(\w+)')
_SUFFIX = re.compile(r"""(?:\b\d[\d.']*+(?:[eE][+-]?\d+)?|["'])([A-Za-z_]\w*+)(?!")""")
# These hold `<` or `>`, and open or close nothing.
_OPERATORS = re.compile(r"\boperator\b\s*(?:\(\s*\)|[^(;{]*)|->|<=>|<<|<=|(?<= )>=")


def without_text(code: str) -> str:
    """Replaces strings, comments and directives with spaces, so that offsets stay as they are."""
    return _TEXT.sub(_blank, code)


def with_literal_operators_named(code: str) -> str:
    """Replaces each `operator""_x` with an ordinary name of the same length."""
    return _LITERAL_OPERATOR.sub(lambda found: f"{LITERAL}{found[1]}".ljust(len(found[0])), code)


def literal_operators_in(code: str) -> list[str]:
    """Returns the literal operators that the code may call, such as `operator___x` for `1_x`."""
    return [f"{LITERAL}{suffix}" for suffix in set(_SUFFIX.findall(code))]


def without_decoration(code: str) -> str:
    """Replaces attributes and `alignas` with spaces."""
    return _DECORATION.sub(_blank, code)


def tokens_of(code: str) -> list[str]:
    """Splits code into tokens. A bracketed group is one, and every operator is named `operator`.

    A symbol such as `->` or `<<` becomes `@`, so that it is not taken for an angle bracket.
    """
    code = _OPERATORS.sub(lambda found: "operator" if found[0][0] == "o" else "@", code)
    tokens: list[str] = _TOKEN.findall(code)
    if "<" in tokens:  # a comparison among template arguments
        tokens = _TOKEN.findall(code.replace(" < ", " @ "))
    return tokens


def is_name(token: str) -> bool:
    return token.isidentifier() and token not in KEYWORDS


def items_of(group: str) -> Iterator[list[str]]:
    """Yields the tokens of each parameter or argument in a bracketed group, without its default."""
    item: list[str] = []
    for token in [*tokens_of(group[1:-1]), ","]:
        if token == ",":
            yield item[: item.index("=")] if "=" in item else item
            item = []
        else:
            item.append(token)


def _blank(found: re.Match[str]) -> str:
    return " " * (found.end() - found.start())
