"""Answers `tld/code` with the generated code that an editor shows beside the source."""

import contextlib
import os
import re
from typing import Any

from tld._protocol import editing
from tld._protocol.benching import Sass
from tld_lsp.documents import Document, Documents
from tld_lsp.features import choices
from tld_lsp.features.lookup import SourceStatement, statement_at, statement_in

STAGES = ("tir", "lowered", "cuda", "sass")
_LANGUAGES = {"cuda": "cuda", "sass": "asm"}

# What differs between a statement printed alone and within its function.
_CONTEXTUAL = re.compile(r"(_\d+)+\b|\.data\b")


def pane(
    documents: Documents, document: Document, stage: str, line: int, kernel: str | None
) -> dict[str, Any] | None:
    """Returns the code of the kernel at `line`, or else the one named, or else the file's first."""
    here = statement_at(documents, document, line) if line else None
    if here is None:
        kernels = document.analysis.kernels
        state = document.analysis.kernel_at(document.text, line) or kernels.get(kernel or "")
        state = state or next((kernel for kernel in kernels.values() if kernel.shown), None)
        if state is None or state.shown is None:
            return None
        here = statement_in(state, state.shown, document, 0)
    code, report = here.shown.code, here.shown.view.report
    if stage == "sass":
        sass, sites = here.kernel.sass or Sass("", []), here.sites_within()
        text, lines = sass.text, [row for row, site in enumerate(sass.row_sources) if site in sites]
    elif stage == "cuda":
        text, lines = code.device_source, here.device_lines()
    else:
        text = code.tir if stage == "tir" else code.lowered
        lines = _printed(here, text, stage)
    if not text:
        return None
    return {
        "kernel": report.name,
        "file": os.path.basename(report.file),
        "specialization": editing.label(report),
        "title": choices.current_title(here.kernel),
        "language": _LANGUAGES.get(stage, "python"),
        "text": text,
        "lines": lines,
        "focus": _focus(text, lines),
        "stale": bool(here.staleness),
    }


def _focus(text: str, lines: list[int]) -> int | None:
    """Returns the line to scroll to. It avoids a copy's prefetch, which is far from the copy."""
    rows = text.split("\n")
    return min(lines, key=lambda line: "prefetch" in rows[line].lower(), default=None)


def _printed(here: SourceStatement, script: str, stage: str) -> list[int]:
    """Returns the statement's lines in printed TIR.

    The printer keeps no positions, so they are found by their text.
    """
    lines = _comparable(script)
    found: set[int] = set()
    for statement in here.statements():
        printed = getattr(statement, stage)
        own = [line for line in _comparable(printed) if line]
        runs = [
            _match_from(lines, start, own) for start, line in enumerate(lines) if [line] == own[:1]
        ]
        best = min(map(_looseness, runs), default=None)
        runs = [run for run in runs if _looseness(run) == best]
        everything = here.shown.code.facts.statements
        twins = [facts.site for facts in everything if getattr(facts, stage) == printed]
        if len(twins) == len(runs):
            runs = [runs[twins.index(statement.site)]]
        found.update(*runs)
    return sorted(found)


def _comparable(script: str) -> list[str]:
    return [line.strip() for line in _CONTEXTUAL.sub("", script).split("\n")]


def _match_from(lines: list[str], start: int, wanted: list[str]) -> list[int]:
    """Returns the indices of those wanted lines that follow `start` in their order."""
    run = [start]
    for line in wanted[1:]:
        with contextlib.suppress(ValueError):
            run.append(lines.index(line, run[-1] + 1))
    return run


def _looseness(run: list[int]) -> tuple[int, int]:
    """Ranks a match, lowest first: the more lines and the closer together, the better."""
    return -len(run), run[-1] - run[0]
