"""The generated code that an editor shows beside the source."""

import contextlib
import os
import re
from typing import Any

from tld._protocol import editing
from tld._protocol.benching import Sass
from tld_lsp.documents import Document, Documents
from tld_lsp.features import choices
from tld_lsp.features.lookup import Spot, spot_at, spot_in

STAGES = ("tir", "lowered", "cuda", "sass")
_LANGUAGES = {"cuda": "cuda", "sass": "asm"}

# What differs between a statement printed alone and within its function.
_CONTEXTUAL = re.compile(r"(_\d+)+\b|\.data\b")


def pane(
    documents: Documents, document: Document, stage: str, line: int, kernel: str | None
) -> dict[str, Any] | None:
    """That of the kernel at `line`, or else of the one named, or else of the file's first."""
    spot = spot_at(documents, document, line) if line else None
    if spot is None:
        kernels = document.analysis.kernels
        state = document.analysis.kernel_at(document.text, line) or kernels.get(kernel or "")
        state = state or next((kernel for kernel in kernels.values() if kernel.shown), None)
        if state is None or state.shown is None:
            return None
        spot = spot_in(state, state.shown, document, 0)
    code, report = spot.shown.code, spot.shown.view.report
    if stage == "sass":
        sass, sites = spot.kernel.sass or Sass("", []), spot.sites_within()
        text, lines = sass.text, [row for row, site in enumerate(sass.row_sources) if site in sites]
    elif stage == "cuda":
        text, lines = code.device_source, spot.device_lines()
    else:
        text = code.tir if stage == "tir" else code.lowered
        lines = _printed(spot, text, stage)
    if not text:
        return None
    return {
        "kernel": report.name,
        "file": os.path.basename(report.file),
        "specialization": editing.label(report),
        "title": choices.current_title(spot.kernel),
        "language": _LANGUAGES.get(stage, "python"),
        "text": text,
        "lines": lines,
        "focus": _focus(text, lines),
        "stale": bool(spot.staleness),
    }


def _focus(text: str, lines: list[int]) -> int | None:
    """A copy's descriptor is prefetched at the top of the kernel, far from the copy."""
    rows = text.split("\n")
    return min(lines, key=lambda line: "prefetch" in rows[line].lower(), default=None)


def _printed(spot: Spot, script: str, stage: str) -> list[int]:
    """The printer keeps no positions, so a statement is found by its own text."""
    lines = _comparable(script)
    found: set[int] = set()
    for statement in spot.statements():
        printed = getattr(statement, stage)
        own = [line for line in _comparable(printed) if line]
        runs = [_run(lines, start, own) for start, line in enumerate(lines) if [line] == own[:1]]
        best = min(map(_looseness, runs), default=None)
        runs = [run for run in runs if _looseness(run) == best]
        everything = spot.shown.code.facts.statements
        twins = [facts.site for facts in everything if getattr(facts, stage) == printed]
        if len(twins) == len(runs):
            runs = [runs[twins.index(statement.site)]]
        found.update(*runs)
    return sorted(found)


def _comparable(script: str) -> list[str]:
    return [line.strip() for line in _CONTEXTUAL.sub("", script).split("\n")]


def _run(lines: list[str], start: int, wanted: list[str]) -> list[int]:
    """Where those of the wanted lines are that follow `start` in their order."""
    run = [start]
    for line in wanted[1:]:
        with contextlib.suppress(ValueError):
            run.append(lines.index(line, run[-1] + 1))
    return run


def _looseness(run: list[int]) -> tuple[int, int]:
    return -len(run), run[-1] - run[0]
