"""Finds the diagnostics of a file whose code may not run, by reading it."""

import shlex

from tld._protocol.model import Diagnostic
from tld_lsp.documents import Document
from tld_lsp.folders import Folders

_NOT_CHECKED = "kernels are not checked here, since that runs code from an untrusted folder"


def diagnostics(document: Document, folders: Folders) -> list[Diagnostic]:
    """Returns a file's syntax errors and bad directives, and a note on how to trust it."""
    if not document.is_kernel_file:
        return []
    source, found = document.source(), []
    for finding in source.findings:
        if place := finding.position:
            place = place._replace(end_line=place.end_line or place.line)
            found.append(Diagnostic(*place, "error", finding.code, finding.message))
    if source.kernels:
        line, folder = source.kernels[0].line, folders.folder_to_trust(document.path)
        note = Diagnostic(document.path, line, 0, line, 0, "info", "untrusted", _NOT_CHECKED)
        advice = folders.problem or f"help: tld trust {shlex.quote(folder)}"
        found.append(note._replace(notes=[advice]))
    return found
