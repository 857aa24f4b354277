"""Makes inlay hints: the shapes and sizes of buffers, loops' trip counts, and profiled costs."""

from collections.abc import Iterator

from lsprotocol import types

from tld import _resources
from tld._protocol.benching import costs_by_line
from tld._source.text import split_comment
from tld_lsp.analysis import CodeView, KernelState
from tld_lsp.documents import Document, Documents

_LEAST_SHARE = 0.01


def hints(documents: Documents, document: Document, within: types.Range) -> list[types.InlayHint]:
    """Returns the hints for a range, from every open kernel that uses those lines."""
    text, found = document.text, dict[int, str]()
    for other in [document, *(other for other in documents if other is not document)]:
        for kernel in other.analysis.kernels.values():
            if not kernel.shown or not (then := kernel.shown.texts.get(document.path)):
                continue
            for line, label in _labels(kernel.shown, document.path):
                statement = then.statement_at(line)
                # A hint on a line that has been edited since would be a wrong number.
                if then.is_intact_in(text, statement[0], statement[-1]):
                    mark = " (stale)" if kernel.is_stale and not other.is_held else ""
                    found.setdefault(then.nearest_in(text, statement[-1]), label + mark)
            for line, label in _profiled(kernel, document.path):
                if then.digest == text.digest and not kernel.is_stale:
                    last = then.statement_at(line)[-1]
                    found[last] = " · ".join(filter(None, (found.get(last), label)))
    return [
        types.InlayHint(
            documents.position(text, line, len(split_comment(text.line(line))[0]) + 1),
            label,
            types.InlayHintKind.Type,
            padding_left=True,
        )
        for line, label in sorted(found.items())
        if within.start.line <= line - 1 <= within.end.line
    ]


def _profiled(kernel: KernelState, path: str) -> Iterator[tuple[int, str]]:
    """Yields each line that takes a noticeable share of the profile, with its label."""
    if kernel.profile and kernel.shown:
        for place, cost in costs_by_line(kernel.profile, kernel.shown.view.sites).items():
            share = cost.samples / max(kernel.profile.samples, 1)
            if place.file == path and share >= _LEAST_SHARE:
                yield place.line, ", ".join([f"{share:.0%} of the time", *cost.bottlenecks()])


def _labels(shown: CodeView, path: str) -> Iterator[tuple[int, str]]:
    """Yields each line that allocates a buffer or starts a loop, with its label."""
    text, facts = shown.texts[path], shown.code.facts
    lines = {n: site.line for n, site in enumerate(shown.view.sites, 1) if site.file == path}
    for buffer in facts.buffers:
        line = lines.get(buffer.site)
        # Parameters state their own shapes, and all belong to the line of the `def`.
        if line and not text.line(text.statement_at(line)[0]).lstrip().startswith(("@", "def ")):
            shape = f"[{', '.join(buffer.shape)}]"
            yield line, " ".join(filter(None, (shape, _resources.footprint(buffer))))
    loops: dict[int, dict[str, list[str]]] = {}  # by line, then by the macro calls that led there
    for statement in facts.statements:
        if statement.trip_count and (line := lines.get(statement.site)):
            calls = str(shown.view.sites[statement.site - 1].calls)
            loops.setdefault(line, {}).setdefault(calls, []).append(statement.trip_count)
    for line, expansions in loops.items():
        counts = next(iter(expansions.values()))
        if text.line(text.statement_at(line)[0]).lstrip().startswith("for "):
            yield line, "1 iteration" if counts == ["1"] else f"{' × '.join(counts)} iterations"
