"""This module finds the C that a user has put into a kernel's generated source."""

import asyncio
import json
import re

from tld._protocol.jobs import Lowered, Unit

_STRING_NODE = re.compile(rb'"data":\s*("(?:[^"\\]++|\\.)*+")')  # in the TIR's JSON graph
_C_SYNTAX = re.compile(r"[;#({]")
_STRING_LITERAL = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_QUICK_BYTES = 256 << 10  # searching more than this on the event loop would hold up other clients


async def find(unit: Unit, lowered: Lowered) -> str:
    """Returns the user's lines of the device source, or all of it if a callback changed it.

    A prelude, a source kernel and an external call all start as strings in the TIR. So does a
    message to print, but that ends up inside a string literal.
    """
    if lowered.is_customized:
        return lowered.device_source
    if len(unit.tir) + len(lowered.device_source) > _QUICK_BYTES:
        return await asyncio.to_thread(_users_lines, unit.tir, lowered.device_source)
    return _users_lines(unit.tir, lowered.device_source)


def _users_lines(tir: bytes, device_source: str) -> str:
    nodes = b",".join(set(_STRING_NODE.findall(tir))).decode(errors="replace")
    texts = filter(_C_SYNTAX.search, json.loads(f"[{nodes}]", strict=False))
    lines = [line.strip() for text in texts for line in _without_strings(text).split("\n")]
    if not (lines := list(filter(_C_SYNTAX.search, lines))):
        return ""
    code = _without_strings(device_source)
    whole_lines = {line.strip() for line in code.split("\n")}  # spares a search for most lines
    return "\n".join(line for line in lines if line in whole_lines or line in code)


def _without_strings(code: str) -> str:
    return _STRING_LITERAL.sub('""', code)
