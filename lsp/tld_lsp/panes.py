"""The generated code that an editor shows beside the source."""

from typing import Any

from tld._protocol import editing
from tld_lsp.documents import Document, Documents
from tld_lsp.lookup import Spot, spot_at, spot_in

STAGES = ("tir", "lowered", "cuda")


def pane(
    documents: Documents, document: Document, stage: str, line: int, kernel: str | None
) -> dict[str, Any] | None:
    """That of the kernel at `line`, or else of the one named, or else of the file's first."""
    spot = spot_at(documents, document, line) if line else None
    if spot is None:
        kernels = document.analysis.kernels
        state = document.analysis.kernel_at(document.text, line) or kernels.get(kernel or "")
        state = state or next((each for each in kernels.values() if each.shown), None)
        if state is None or state.shown is None:
            return None
        spot = spot_in(state, state.shown, document, 0)
    code, report = spot.shown.code, spot.shown.view.report
    text = {"tir": code.tir, "lowered": code.lowered, "cuda": code.device_source}[stage]
    if not text:
        return None
    return {
        "kernel": report.name,
        "specialization": editing.label(report),
        "language": "cuda" if stage == "cuda" else "python",
        "text": text,
        "lines": spot.device_lines() if stage == "cuda" else _printed(spot, text, stage),
        "stale": spot.kernel.broken,
    }


def _printed(spot: Spot, script: str, stage: str) -> list[int]:
    """The printer keeps no positions, so a statement is found by its own text."""
    lines = [line.strip() for line in script.split("\n")]
    everything = spot.shown.code.facts.statements
    found: set[int] = set()
    for statement in spot.statements():
        printed = getattr(statement, stage)
        own = [line.strip() for line in printed.split("\n") if line.strip()]
        starts = [n for n, line in enumerate(lines) if own and line == own[0]]
        starts = [n for n in starts if lines[n : n + len(own)] == own] or starts
        twins = [each.site for each in everything if getattr(each, stage) == printed]
        if len(twins) == len(starts):
            starts = [starts[sorted(twins).index(statement.site)]]
        found.update(starts)
    return sorted(found)
