"""Keeps positions beside the TIR, so that one lowering serves every text with the same TIR.

Elaboration lists the position of each statement and buffer, in the order of a walk. Lowering makes
the same walk and gives each its number in that list for a line, in the file `SITE_FILE`. What the
compiler then says about lines, it says about sites.
"""

import os
from typing import Any

import tilelang
from tvm import tirx

from tld._protocol.model import Position, Site
from tld_compiler.frontends.tilelang.private import builder, spans

SITE_FILE = "<site>"
_TILELANG = os.path.dirname(tilelang.__file__) + "/"

record_macro_calls = builder.record_macro_calls


def nodes(func: Any) -> list[Any]:
    """Returns the statements and buffers of a prim_func. Site n is element n - 1."""
    found = [
        func.buffer_map[parameter] for parameter in func.params if parameter in func.buffer_map
    ]

    def visit(node: Any) -> None:
        if isinstance(node, tirx.Stmt):
            found.append(node)
            if isinstance(node, tirx.SBlock):
                found.extend(node.alloc_buffers)
            elif isinstance(node, tirx.AllocBuffer):
                found.append(node.buffer)

    tirx.stmt_functor.post_order_visit(func.body, visit)
    return found


def sites_of(func: Any) -> list[Site]:
    """Returns where each statement and buffer of a prim_func was written."""
    return [_site(spans.span_of(node)) for node in nodes(func)]


def number(func: Any) -> None:
    """Replaces positions with site numbers, in place."""
    for site, node in enumerate(nodes(func), 1):
        stamp(node, site)
    spans.place(func, SITE_FILE, 0)


def stamp(node: Any, site: int) -> None:
    """Sets a node's site."""
    spans.place(node, SITE_FILE, site)


def site_of(node: Any) -> int:
    """Returns the site of a node of a numbered function, or 0 if lowering has lost it."""
    span = spans.span_of(node)
    return int(span.line) if span is not None and span.source_name.name == SITE_FILE else 0


def is_users(file: str) -> bool:
    """Says whether a file is outside TileLang."""
    return not file.startswith(_TILELANG)


def _site(span: Any) -> Site:
    if span is None:
        return Site("", 0)
    chain = [Position(str(span.source_name.name), int(span.line)), *builder.macro_calls(span)]
    # Some of TileLang's own operations are macros, whose insides mean nothing to the user.
    chain = [place for place in chain if is_users(place.file)]
    return Site(chain[0].file, chain[0].line, chain[1:]) if chain else Site("", 0)
