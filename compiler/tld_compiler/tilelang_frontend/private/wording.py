"""Makes the compiler's messages fit to read. Nothing here decides where a finding goes."""

import re

from tld._protocol.model import Finding
from tld._rendering import shortened
from tld_compiler.tilelang_frontend.ir import sites

_LONGEST_LINE, _MOST_LINES = 400, 6
_SITE = re.compile(rf"\s*--> {sites.SITE_FILE}:(\d+)(?::\d+)?")
_NOISE = re.compile(
    r"\s*--> .*:\d+(:\d+)?$|\[\d\d:\d\d:\d\d\] \S*: |^\s*Stack trace.*(\n .*)*", re.MULTILINE
)
# `Check failed: (a == b) is false: why` and `Check failed: a == b (1 vs. 2) : why`
_CHECK = re.compile(
    r"(?:InternalError: )?Check failed: .*?(?: is false:| \(.*? vs\. .*?\) :) *(?=\S)"
)
_OPERATION = re.compile(r'"?ir\.Op\(.*?name="(?:\w+\.)*(\w+)".*?support_level=\d+\)"?')
# A printed block, all but its last statement.
_BLOCK = re.compile(r"with T\.sblock\(.*\n(?:    (?!.*T\.sblock\().*\n)*    +")
_ADVICE = {
    r"K shape|K dim": "if an operand is stored transposed, pass `transpose_A` or `transpose_B`",
    r"must be divisible by|warp_[mn]|m_warp": "change the tile's shape or the number of threads",
    r"StructuralEqual.*indice|[Ll]ayout (infer )?conflict|different layout": (
        "a fragment has one layout for all its uses; go through shared memory to change it"
    ),
    r"are used, but are not passed in": "a value made in a loop or a branch is used outside it",
    r"directly accessed by host memory": "move the statement into `with T.Kernel(...)`",
    r"Cannot use and / or / not": "in a plain Python function, use `T.if_then_else`, `&` and `|`",
}


def plain(message: str) -> str:
    """Without the failed condition, where the compiler also says why, and without IR dumps."""
    text = _CHECK.sub("", _NOISE.sub("", _SITE.sub("", message))).strip()
    text = text.partition("# from tvm.script import")[0]
    text = _OPERATION.sub(r"`T.\1`", text).removeprefix("[Tilelang Semantic Check] ")
    text = _BLOCK.sub("", text)
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    lines = [line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "..." for line in lines]
    return "\n".join(shortened(lines, _MOST_LINES))


def without_sites(message: str) -> str:
    return _SITE.sub("", message)


def site_in(message: str) -> int:
    found = _SITE.search(message)
    return int(found[1]) if found else 0


def names_in(message: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", message))


def with_advice(finding: Finding, error: BaseException) -> Finding:
    advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, str(error))]
    return finding._replace(notes=[*finding.notes, *(f"help: {text}" for text in advice[:1])])
