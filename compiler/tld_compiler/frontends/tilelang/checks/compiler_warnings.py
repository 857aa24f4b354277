"""Turns the warnings that TileLang's native code prints into findings."""

import re
from collections.abc import Iterator

from tvm import tirx

from tld._protocol.model import Finding, LineFix
from tld_compiler.frontends.tilelang.ir.tree import Node, shown
from tld_compiler.frontends.tilelang.lower.attempt import Attempt
from tld_compiler.frontends.tilelang.private import pipeline, wording

_ENTRY = re.compile(r"^\[\d\d:\d\d:\d\d\] .*?Warning: ", re.MULTILINE)
# Faults that TileLang suspects, and which the dry run reports if they are real.
_GUESSES = re.compile(r"Buffer read before initialization|Hoisting sync|Data race detected")
_NOT_VECTORIZED = re.compile(r"T\.vectorized loop over `(.*)` with extent (.*?) is lowered as")
# Notes on the compiler's own workings, which ask nothing of the author.
_ROUTINE = re.compile(r"Relaxing|ConstrSet|NoCheck|merging to smaller|Skipping boundary check")


def findings(attempt: Attempt) -> Iterator[Finding]:
    """Yields a finding for each printed warning that asks something of the kernel's author."""
    _before_the_first, *warnings = _ENTRY.split(attempt.output)
    for text in dict.fromkeys(warning.strip() for warning in warnings):
        if loop := _NOT_VECTORIZED.match(text):
            yield from map(_not_vectorized, _serial_loops(attempt, loop[1], loop[2]))
        elif not _ROUTINE.search(text) and not _GUESSES.search(text):
            yield Finding("compiler-note", wording.plain(text), "info", wording.site_in(text))


def _serial_loops(attempt: Attempt, name: str, extent: str) -> list[Node]:
    """Returns the `T.vectorized` loops that a warning is about.

    The warning names only a variable and an extent, which several loops may share.
    """
    kind = tirx.ForKind.VECTORIZED
    loops = [
        node
        for node in attempt.written.nodes
        if node.is_loop(kind) and node.stmt.loop_var.name == name
    ]
    loops = [node for node in loops if shown(node.stmt.extent) == extent] or loops
    if len(loops) < 2:
        return loops
    vectorized = {
        inner.site
        for outline in attempt.after(pipeline.VECTORS)
        for node in outline.nodes
        if node.is_loop(kind)
        for inner in node.walk()
    }
    return [node for node in loops if not any(inner.site in vectorized for inner in node.walk())]


def _not_vectorized(loop: Node) -> Finding:
    return Finding(
        "not-vectorized",
        f"the loop over `{loop.stmt.loop_var.name}` cannot be vectorized, and runs serially",
        "warning",
        loop.site,
        notes=["help: every access must be contiguous and aligned, and nothing may accumulate"],
        fix=LineFix("Make it a serial loop", ".vectorized(", ".serial("),
    )
