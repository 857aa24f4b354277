"""Keeps floating-point constants exact in C, where TVM writes them with seven digits."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy

from tld_compiler.frontends.tvm import nodes

_STAND_IN = re.compile(r"\b1\.(\d{6})e\+299")


def written_exactly(module: Any, generate: Callable[[], str]) -> str:
    """Calls `generate`, and returns its code with every constant written exactly.

    Each constant that would be rounded is replaced meanwhile by a numbered stand-in, which is then
    replaced in the text.
    """
    found = {
        node.__chandle__(): (node, node.value)
        for statement, _ in nodes.all_statements(module)
        for node in nodes.expressions(statement)
        if nodes.kind(node) == "FloatImm" and _needs_stand_in(node)
    }
    constants = list(found.values())
    try:
        for number, (node, _) in enumerate(constants):
            nodes.assign(node, "value", float(f"1.{number:06}e+299"))
        source = generate()
    finally:
        for node, value in constants:
            nodes.assign(node, "value", value)
    exact = [float.hex(value) for _, value in constants]
    return _STAND_IN.sub(lambda match: exact[int(match[1])], source)


def _needs_stand_in(node: Any) -> bool:
    value, written = node.value, f"{node.value:e}"
    rounded: Any = float if nodes.dtype_of(node) == "float64" else numpy.float32
    is_changed = math.isfinite(value) and rounded(float(written)) != rounded(value)
    return is_changed or bool(_STAND_IN.search(written))
