"""Makes the compiler's messages fit to read. Nothing here decides where a finding goes."""

import re

from tld._protocol.model import Finding
from tld._rendering import shortened
from tld_compiler.frontends.tilelang.ir import sites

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
_LAYOUT_CONFLICT = re.compile(
    r"StructuralEqual.*indice|[Ll]ayout (infer )?conflict|different layout|no available layout"
)
_UNBOUND = re.compile(r"variables [(\[](.*)[)\]] are used, but are not passed in")
_TRUTH = "Cannot use and / or / not"
_ADVICE = {
    r"K shape|K dim": "if an operand is stored transposed, pass `transpose_A` or `transpose_B`",
    r"are used, but are not passed in": "a value made in a loop or a branch is used outside it",
    r"directly accessed by host memory": "move the statement into `with T.Kernel(...)`",
    _TRUTH: "in a plain Python function, use `T.if_then_else`, `&` and `|`",
}


def plain(message: str) -> str:
    """Returns a message without IR dumps, and without a failed condition that is explained."""
    text = _CHECK.sub("", _NOISE.sub("", _SITE.sub("", message))).strip()
    text = text.partition("# from tvm.script import")[0]
    text = _OPERATION.sub(r"`T.\1`", text).removeprefix("[Tilelang Semantic Check] ")
    text = _BLOCK.sub("", text)
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    lines = [line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "..." for line in lines]
    return "\n".join(shortened(lines, _MOST_LINES))


def without_sites(message: str) -> str:
    """Removes the references to sites from a message."""
    return _SITE.sub("", message)


def site_in(message: str) -> int:
    """Returns the first site that a message names, or 0."""
    found = _SITE.search(message)
    return int(found[1]) if found else 0


def names_in(message: str) -> set[str]:
    """Returns the identifiers in a message."""
    return set(re.findall(r"[A-Za-z_]\w*", message))


def is_layout_conflict(message: str) -> bool:
    """Says whether a message is about uses of a buffer that need different layouts."""
    return bool(_LAYOUT_CONFLICT.search(message))


def is_escape_from_pipeline(message: str) -> bool:
    """Says whether a message is about a pipelined buffer that is used outside its loop."""
    return "escaped pipeline stage" in message


def is_truth_of_expression(message: str) -> bool:
    """Says whether a message is about a TIR expression that was used as a Python condition."""
    return _TRUTH in message


def unbound_names(message: str) -> set[str]:
    """Returns the variables that a message says are used but never given a value."""
    found = _UNBOUND.search(message)
    return names_in(found[1]) if found else set()


def without_own_advice(message: str) -> str:
    """Removes TileLang's advice of shared memory for a layout conflict, where less may do."""
    return re.sub(r"\s*This happens, for example.*", "", message)


def with_advice(finding: Finding, error: BaseException) -> Finding:
    """Adds a help note to a finding, if the error is of a kind that has one."""
    advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, str(error))]
    return finding._replace(notes=[*finding.notes, *(f"help: {text}" for text in advice[:1])])
