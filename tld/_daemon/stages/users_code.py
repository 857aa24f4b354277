"""Finds the C that a user has put into a kernel's generated source."""

import json
import re

from tld._protocol.jobs import Lowered, Unit

_STRING_NODE = re.compile(rb'"data":\s*("(?:[^"\\]++|\\.)*+")')  # in the TIR's JSON graph
_C_SYNTAX = re.compile(r"[;#({]")
_STRING_LITERAL = re.compile(r'"(?:[^"\\\n]|\\.)*"')


def of(unit: Unit, lowered: Lowered) -> str:
    """Return the user's lines of the device source, or all of it if a callback had a say.

    A prelude, a source kernel and an external call all start as strings in the TIR. So does a
    message to print, but that ends up inside a string literal.
    """
    if lowered.is_customized:
        return lowered.device_source
    nodes = b",".join(set(_STRING_NODE.findall(unit.tir))).decode(errors="replace")
    texts = filter(_C_SYNTAX.search, json.loads(f"[{nodes}]", strict=False))
    lines = [line.strip() for text in texts for line in _without_strings(text).split("\n")]
    if not (lines := list(filter(_C_SYNTAX.search, lines))):
        return ""
    code = _without_strings(lowered.device_source)
    return "\n".join(line for line in lines if line in code)


def _without_strings(code: str) -> str:
    return _STRING_LITERAL.sub('""', code)
