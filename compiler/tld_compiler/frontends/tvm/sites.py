"""Keeps positions beside the TIR, so that one lowering serves every text with the same TIR.

Elaboration lists the place of each statement and buffer of a module. Lowering lists them in the
same order, and writes each one's number into its span, which TVM's passes mostly keep.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from tvm import tirx

from tld._protocol.jobs import Unit
from tld._protocol.model import Site
from tld_compiler.frontends import line_map
from tld_compiler.frontends.tvm import nodes, parsing, serialization

_SITES = "<site>"
_MARKER = "tld_site_marker"
_MARKER_CALL = re.compile(rf"{_MARKER}\((\d+)\)")


def listed(module: Any) -> Iterator[Any]:
    """Yields the statements and buffers of a module, in the order of their sites."""
    for func in nodes.functions(module).values():
        yield from filter(nodes.is_buffer, nodes.parameters(func))
        for statement, _ in nodes.statements(func.body):
            yield statement
            yield from nodes.allocations(statement)


def sites_of(module: Any) -> list[Site]:
    """Returns where each statement and buffer of a module was written."""
    return [parsing.site_of(node) for node in listed(module)]


def numbered(unit: Unit) -> Any:
    """Returns a new copy of a unit's module, with each node's site in its span."""
    module = serialization.unpack(unit.tir)
    for site, node in enumerate(listed(module), 1):
        nodes.assign(node, "span", nodes.span(_SITES, site))
    return module


def site_of(node: Any) -> int:
    """Returns a node's site, or 0 if lowering has lost it."""
    return nodes.line_in(_SITES, node) or 0


def of_lines(source: str, module: Any, generate: Callable[[Any], str]) -> list[int]:
    """Returns the site of each line of `source`, which `generate` made from `module`.

    TVM writes no line directives, so this inserts a marker before each statement, which spoils the
    module, and generates the code again.
    """
    for statement, _ in list(nodes.all_statements(module)):
        _insert_markers(statement)
    lines, found, site = [], [], 0
    for line in generate(module).split("\n"):
        if _MARKER in line:
            site = int(call[1]) if (call := _MARKER_CALL.search(line)) else site
        else:
            site = site if line.startswith(" ") else 0
            lines.append(line.strip())
            found.append(site)
    return line_map.align(lines, found, [line.strip() for line in source.split("\n")])


def _insert_markers(parent: Any) -> None:
    for field in nodes.nested_fields(parent):
        nested = getattr(parent, field)
        if field == "seq":
            nodes.assign(parent, field, [below for child in nested for below in _marked(child)])
        elif nodes.kind(nested) != "SeqStmt" and site_of(nested):
            nodes.assign(parent, field, tirx.SeqStmt(_marked(nested)))


def _marked(statement: Any) -> list[Any]:
    if site := site_of(statement):
        return [tirx.Evaluate(tirx.call_extern("int32", _MARKER, site)), statement]
    return [statement]
