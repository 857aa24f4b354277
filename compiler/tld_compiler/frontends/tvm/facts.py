"""What an editor shows of each statement and buffer."""

import re
from collections import defaultdict
from typing import Any

from tld._protocol.jobs import BufferFacts, Facts, Lowered, StatementFacts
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
    """What each statement is in the module that the last pass has left."""
    became = defaultdict[int, list[str]](list)
    for func in nodes.functions(final).values():
        for statement, around in nodes.statements(func.body):
            site = sites.site_of(statement)
            is_outermost = all(sites.site_of(outer) != site for outer in around)
            if site and is_outermost and nodes.kind(statement) not in _SHOWN_ELSEWHERE:
                became[site] += _script(statement)
    return became


def gather(written: Any, lowered: Lowered, scripts: dict[int, list[str]]) -> Facts:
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
        tir=_shortened(_script(node)),
        lowered=_shortened(lowered),
        instructions=instructions,
        trip_count=nodes.text(node.extent) if nodes.kind(node) == "For" else "",
    )


def _script(node: Any) -> list[str]:
    """Less the declarations of free variables and buffers, which the printer puts first."""
    lines = str(node.script()).split("\n")
    outermost = [n for n, line in enumerate(lines) if not line.startswith((" ", "else", "elif"))]
    return lines[outermost[-1] :]


def _shortened(lines: list[str]) -> str:
    return "\n".join(lines if len(lines) <= _MAX_LINES else [*lines[:_MAX_LINES], "..."])
