"""Lists a document's symbols for the editor's outline."""

from collections.abc import Iterator
from functools import partial

from lsprotocol import types

from tld_lsp.analysis import KernelState
from tld_lsp.documents import Document, Documents


def symbols(documents: Documents, document: Document) -> list[types.DocumentSymbol]:
    """Returns the kernels with their buffers. Python's own symbols are left to another server."""
    if not document.is_kernel_file:
        return []
    text, parsed_text = document.text, document.analysis.parsed_text or document.text
    extents = [(k.name, k.line, k.first_line, k.end_line) for k in document.source().kernels]
    if not extents:  # the text does not parse
        moved = partial(parsed_text.nearest_in, text)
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


def flattened(kernels: list[types.DocumentSymbol], uri: str) -> list[types.SymbolInformation]:
    """Returns the symbols as a flat list, for an editor that takes no hierarchy."""
    return [
        types.SymbolInformation(
            types.Location(uri, symbol.range),
            symbol.name,
            symbol.kind,
            container_name=None if symbol is kernel else kernel.name,
        )
        for kernel in kernels
        for symbol in (kernel, *(kernel.children or []))
    ]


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
