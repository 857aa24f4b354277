"""Collects what each statement and buffer became, for an editor to show."""

import re
from typing import Any

from tvm import tirx

from tld._protocol.jobs import BufferFacts, Facts, StatementFacts
from tld._rendering import shortened
from tld_compiler.frontends.tilelang.ir import layouts, sites
from tld_compiler.frontends.tilelang.ir.tree import Node, Tree, callee, shown, size_in_bytes
from tld_compiler.frontends.tilelang.lower.attempt import Attempt

_MOST_LINES = 40
_MOST_STATEMENTS = 2000
_DECLARATION = re.compile(r" *(#|\w+ = T\.(Buffer\(|handle\(|\w+\d\((is_size_var=True)?\)$))")
_INSTRUCTIONS = {
    re.compile(pattern): name
    for pattern, name in {
        r"ptx_wgmma": "WGMMA",
        r"ptx_tcgen05_mma": "tcgen05 MMA",
        r"ptx_mma": "MMA",
        r"tma_load": "TMA load",
        r"tma_store(?!_arrive|_wait)": "TMA store",
        r"ptx_cp_async(?!_barrier)": "cp.async",
        r"ptx_ldmatrix": "ldmatrix",
        r"ptx_stmatrix": "stmatrix",
        r"AllReduce": "all-reduce",
        r"(?i)atomic": "atomic",
    }.items()
}
_IN_CUDA = {
    "WGMMA": "tl::wgmma_",
    "tcgen05 MMA": "tl::tcgen05mma",
    "MMA": "tl::mma_",
    "TMA load": "tl::tma_load",
    "TMA store": "tl::tma_store(",
    "cp.async": "tl::cp_async_gs",
    "ldmatrix": "tl::ptx_ldmatrix",
    "stmatrix": "tl::ptx_stmatrix",
    "atomic": "Atomic",
}


def kinds_of_instruction(cuda: str) -> list[str]:
    """Returns the notable kinds of instruction in CUDA. A library cannot wait for the facts."""
    return [name for name, spelling in _IN_CUDA.items() if spelling in cuda]


def facts_of(attempt: Attempt) -> Facts:
    """Returns the facts of a lowering, as far as it got."""
    became: dict[int, list[Node]] = {}
    for tree in attempt.furthest:
        for node in tree.nodes:
            became.setdefault(node.site, []).append(node)
    written = attempt.written
    return Facts(
        [_statement(node, became) for node in _shown_statements(written)],
        [_buffer(placed_buffer) for placed_buffer in layouts.placed(written, attempt.laid_out)],
    )


def _shown_statements(written: Tree) -> list[Node]:
    def is_shown(node: Node) -> bool:
        if isinstance(node.stmt, tirx.Bind):
            return callee(node.stmt.value) != "tl.launch_thread_idx"
        branches = isinstance(node.stmt, tirx.IfThenElse | tirx.While)
        return node.is_action or node.is_loop() or branches

    return [node for node in written.nodes if node.site and is_shown(node)][:_MOST_STATEMENTS]


def _statement(node: Node, became: dict[int, list[Node]]) -> StatementFacts:
    inner_sites = [inner.site for inner in node.walk() if inner.site and inner is not node]
    own = [node.site, *inner_sites]
    lowered = dict.fromkeys(counterpart for site in own for counterpart in became.get(site, []))
    outermost = [piece for piece in lowered if not any(up in lowered for up in piece.ancestors())]
    outermost.sort(key=lambda piece: piece.index)
    return StatementFacts(
        node.site,
        _text([node]),
        _text(outermost),
        _instructions([piece for piece in lowered if not piece.children]),
        shown(node.stmt.extent) if node.is_loop() else "",
        inner_sites,
    )


def _text(nodes: list[Node]) -> str:
    lines: list[str] = []
    for node in nodes:
        if len(lines) > _MOST_LINES:
            break
        printed = node.stmt.script().splitlines()
        lines += [line for line in printed if line and not _DECLARATION.match(line)]
    return "\n".join(shortened(lines, _MOST_LINES))


def _instructions(nodes: list[Node]) -> list[str]:
    found = []
    for call in (call for node in nodes for call in node.calls):
        for pattern, name in _INSTRUCTIONS.items():
            if pattern.search(callee(call)):
                found.append(" ".join([name, *_detail(name, call)]))
    bits, lanes = max((width for node in nodes for width in _widths(node)), default=(0, 1))
    if lanes > 1:
        found.append(f"vector width {lanes} ({bits} bits)")
    elif bits and not found:
        found.append("scalar")
    return list(dict.fromkeys(found))


def _detail(name: str, call: Any) -> list[str]:
    texts = (str(argument.value) for argument in call.args if isinstance(argument, tirx.StringImm))
    return [text for text in texts if "MMA" in name and re.fullmatch(r"m\d+n\d+k\d+", text)]


def _widths(node: Node) -> list[tuple[int, int]]:
    """Returns the bits and lanes of a statement's store, and of its vector loads."""
    kinds = [node.stmt.value.dtype] if isinstance(node.stmt, tirx.BufferStore) else []
    for part in node.parts:
        if isinstance(part, tirx.BufferLoad) and part.dtype.lanes > 1:
            kinds.append(part.dtype)
    return [(kind.bits * kind.lanes, kind.lanes) for kind in kinds]


def _buffer(placed: layouts.Placed) -> BufferFacts:
    buffer = placed.buffer
    return BufferFacts(
        sites.site_of(buffer),
        str(buffer.name),
        [shown(extent) for extent in buffer.shape],
        str(buffer.dtype),
        str(buffer.scope()),
        size_in_bytes(buffer),
        placed.stages,
        layouts.describe(placed.layout),
        layouts.thread_map(placed.layout),
    )
