"""Looks up the instruction that a tool names by its function and offset."""

import re
from typing import NamedTuple

from tld._protocol.benching import Sass

_ROW = re.compile(r"\s*/\*([0-9a-f]+)\*/(.*)")
_OPCODE = re.compile(r"\s*(?:@\S+\s+)?(\w*)")
_CONSTANT = re.compile(r"-?\b\d[\w.]*")


class Instruction(NamedTuple):
    """Holds what identifies a SASS instruction, and the site that it comes from."""

    opcode: str
    site: int
    constants: list[str]


def opcode_of(text: str) -> str:
    """Returns an instruction's opcode, without its predicate and modifiers."""
    return _OPCODE.findall(text)[0]  # type: ignore[no-any-return]


def constants_of(text: str) -> list[str]:
    """Returns the numbers in an instruction's text."""
    return _CONSTANT.findall(text)


def by_function(sass: Sass) -> dict[str, dict[int, Instruction]]:
    """Returns each function's instructions by offset. Its subroutines count as part of it."""
    functions: dict[str, dict[int, Instruction]] = {}
    label, instructions = "", dict[int, Instruction]()
    for row, site in zip(sass.text.split("\n"), sass.row_sources, strict=True):
        if found := _ROW.match(row):
            if (offset := int(found[1], 16)) == 0:
                instructions = functions[label] = {}
            instructions[offset] = Instruction(opcode_of(found[2]), site, constants_of(found[2]))
        elif not row.startswith("."):
            label = row.removesuffix(":")
    return functions
