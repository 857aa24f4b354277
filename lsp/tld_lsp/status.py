"""Says in words what the server is doing, and what it has left unchecked."""

import os
from collections.abc import Iterator

from tld._protocol import editing
from tld._source.discovery import MAX_FILE_BYTES
from tld_lsp.documents import Document

_STAGE_NAMES = ("elaborating", "lowering", "compiling", "dry-running", "finishing")


def of_work(pending: list[Document], working: editing.Working | None) -> tuple[str, int] | None:
    """Returns a message and a percentage for the checks under way, or None if there are none."""
    if not pending:
        return None
    reached = [
        kernel.through if document.analysis.is_about(document.text) else 0
        for document in pending
        for kernel in document.analysis.kernels.values()
    ] or [0]
    message = f"{_STAGE_NAMES[min(reached)]} {os.path.basename(pending[-1].path)}"
    if working and any(document.path == working.path for document in pending):
        message = working.job
    percentage = 100 * sum(reached) // (len(editing.STAGES) * len(reached))
    return message + _and_more(len(pending) - 1), percentage


def of_results(documents: list[Document]) -> str:
    """Returns the message for an idle server, which names any kernel that is not checked."""
    gaps = [gap for document in documents for gap in _unchecked(document)]
    if not gaps:
        return "every open kernel is checked"
    return f"not checked: {gaps[0]}{_and_more(len(gaps) - 1)}"


def _unchecked(document: Document) -> Iterator[str]:
    name, analysis = os.path.basename(document.path), document.analysis
    if document.is_too_large:
        yield f"{name} (it is over {MAX_FILE_BYTES >> 20} MiB)"
    elif any(found.diagnostic.code == "syntax" for found in analysis.file_diagnostics):
        yield f"{name} (it does not parse)"
    elif not analysis.kernels and document.source().kernels:
        yield f"{name} (the settings exclude it)"
    else:
        for kernel in analysis.kernels.values():
            if kernel.reports and all(report.reason for report in kernel.reports):
                yield f"{name}:{kernel.extent.name} ({kernel.reports[0].reason})"


def _and_more(count: int) -> str:
    return f" and {count} more" if count else ""
