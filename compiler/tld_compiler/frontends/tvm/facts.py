"""Collects what an editor shows of each statement and buffer."""

import re
from collections import defaultdict
from typing import Any

from tld._protocol.jobs import BufferFacts, Facts, Lowered, StatementFacts
from tld._rendering import shortened
from tld_compiler.frontends.tvm import nodes, sites

_MAX_LINES = 12
_SHOWN_ELSEWHERE = ("SeqStmt", "SBlock", "AllocBuffer")
_VECTOR = re.compile(r"\*\(\w*[a-z]([248])\*\)")
_INSTRUCTIONS = {
    "wgmma": "WGMMA",
    "mma_sync": "WMMA",
    "mma.sync": "MMA",
    "cp.async.bulk": "TMA",
    "cp.async.c": "cp.async",
    "__shfl": "warp shuffle",
}


def scripts_by_site(final: Any) -> dict[int, list[str]]:
    """Returns the text that each statement has become in the module after the last pass."""
    became = defaultdict[int, list[str]](list)
    for statement, around in nodes.all_statements(final):
        site = sites.site_of(statement)
        is_outermost = all(sites.site_of(outer) != site for outer in around)
        if site and is_outermost and nodes.kind(statement) not in _SHOWN_ELSEWHERE:
            became[site] += _script(statement)
    return became


def gather(written: Any, lowered: Lowered, scripts: dict[int, list[str]]) -> Facts:
    """Returns the facts of a module's statements and buffers."""
    code = defaultdict(list)
    for line, site in zip(lowered.device_source.split("\n"), lowered.device_sites, strict=False):
        if line.strip() != "}":
            code[site].append(line)
    statements, buffers = [], []
    for node in sites.listed(written):
        site = sites.site_of(node)
        if nodes.is_buffer(node):
            shape, size = [nodes.text(extent) for extent in node.shape], nodes.size_in_bytes(node)
            dtype, scope = nodes.dtype_of(node), str(node.scope())
            buffers.append(BufferFacts(site, str(node.name), shape, dtype, scope, size))
        elif nodes.kind(node) not in _SHOWN_ELSEWHERE:
            statements.append(_statement(node, code[site], scripts.get(site, [])))
    return Facts(statements, buffers)


def _statement(node: Any, code: list[str], lowered: list[str]) -> StatementFacts:
    text = "\n".join(code)
    instructions = [name for pattern, name in _INSTRUCTIONS.items() if pattern in text]
    instructions += [f"{width}-wide vectors" for width in sorted(set(_VECTOR.findall(text)))]
    return StatementFacts(
        sites.site_of(node),
        tir="\n".join(shortened(_script(node), _MAX_LINES)),
        lowered="\n".join(shortened(lowered, _MAX_LINES)),
        instructions=instructions,
        trip_count=nodes.text(node.extent) if nodes.kind(node) == "For" else "",
    )


def _script(node: Any) -> list[str]:
    """Prints a statement, without the declarations that the printer puts first."""
    lines = str(node.script()).split("\n")
    outermost = [n for n, line in enumerate(lines) if not line.startswith((" ", "else", "elif"))]
    return lines[outermost[-1] :]
