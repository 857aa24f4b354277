"""Code lenses above each kernel, and document symbols."""

from collections.abc import Iterator
from functools import partial

from lsprotocol import types

from tld import _resources
from tld._protocol import editing, targets
from tld_lsp.analysis import KernelState
from tld_lsp.documents import Document, Documents
from tld_lsp.features import commands

_MAX_LABEL = 60


def lenses(documents: Documents, document: Document) -> list[types.CodeLens]:
    outline, text, found = document.analysis.outline, document.text, []
    for kernel in document.analysis.kernels.values():
        if outline and (line := outline.line_in(text, kernel.extent.first_line)):
            place = documents.lines(text, line, line)
            found += [types.CodeLens(place, command) for command in _commands(document, kernel)]
    return found


def _commands(document: Document, kernel: KernelState) -> Iterator[types.Command]:
    report, arguments = kernel.report, [document.uri, kernel.extent.name]
    if report is None or report.status == "unspecialized":
        return
    label = editing.label(report)
    title = label if len(label) <= _MAX_LABEL else f"{label[:_MAX_LABEL]}..."
    if report.args_from == "guess":
        title += " (guessed)"
    labels = commands.specializations(document, kernel.extent.name)
    if len(labels) > 1 and label in labels:
        title += f" ({labels.index(label) + 1} of {len(labels)})"
    yield types.Command(title, commands.CHOOSE, arguments=arguments)
    if kernel.shown is None:
        return
    if report.launches and report.target != targets.CPU:
        used = "; ".join(_resources.summary(launch, report.target) for launch in report.launches)
        title = f"last good build: {used}" if kernel.broken else used
        yield types.Command(title, commands.SHOW_CUDA, arguments=arguments)
    yield types.Command("show TIR", commands.SHOW_TIR, arguments=arguments)
    if kernel.shown.code.device_source:
        title = "show C" if report.target == targets.CPU else "show CUDA"
        yield types.Command(title, commands.SHOW_CUDA, arguments=arguments)


def symbols(documents: Documents, document: Document) -> list[types.DocumentSymbol]:
    """Kernels, with their buffers. Python's own symbols are another server's."""
    if not document.may_hold_kernels:
        return []
    text, outline = document.text, document.analysis.outline or document.text
    extents = [(k.name, k.line, k.first_line, k.end_line) for k in document.source().kernels]
    if not extents:  # the text does not parse
        moved = partial(outline.nearest_in, text)
        known = (kernel.extent for kernel in document.analysis.kernels.values())
        extents = [(k.name, moved(k.line), moved(k.first_line), moved(k.end_line)) for k in known]
    found = []
    for name, line, first, last in extents:
        kernel = document.analysis.kernels.get(name)
        children = list(_buffers(documents, document, kernel)) if kernel else []
        found.append(
            types.DocumentSymbol(
                name,
                types.SymbolKind.Function,
                documents.lines(text, first, last),
                documents.lines(text, line, line),
                detail="kernel",
                children=[
                    child for child in children if first <= child.range.start.line + 1 <= last
                ],
            )
        )
    return found


def _buffers(
    documents: Documents, document: Document, kernel: KernelState
) -> Iterator[types.DocumentSymbol]:
    if not (shown := kernel.shown):
        return
    sites = dict(enumerate(shown.view.sites, 1))
    for buffer in shown.code.facts.buffers:
        site = sites.get(buffer.site)
        line = site and site.file == document.path and shown.text.line_in(document.text, site.line)
        if line and buffer.name.strip():
            place = documents.lines(document.text, line, line)
            detail = f"{buffer.scope} {buffer.dtype}[{', '.join(buffer.shape)}]"
            yield types.DocumentSymbol(buffer.name, types.SymbolKind.Array, place, place, detail)
