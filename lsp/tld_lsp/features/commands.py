"""Runs the commands of lenses and actions. An editor's plugin may do all but `TRUST` itself."""

import os
import re
from pathlib import Path

from lsprotocol import types

from tld import _home, _trust
from tld._protocol import editing, fingerprints
from tld._store import atomic
from tld_lsp.documents import Document
from tld_lsp.features import choices, panes
from tld_lsp.session import Session

SHOW_TIR = "tld.showTir"
SHOW_CUDA = "tld.showCuda"
CHOOSE = "tld.chooseSpecialization"
TRUST = "tld.trust"


async def show(session: Session, document: Document, kernel: str, stage: str) -> str | None:
    """Opens a read-only copy of a kernel's code, for an editor without a pane, and returns it."""
    found = panes.pane(session.documents, document, stage, 0, kernel)
    if found is None:
        return None
    if session.editor_supports("window.show_document.support"):
        folder = (
            f"{_home.current().cache}/views/{fingerprints.digest(os.fsencode(document.path))[:16]}"
        )
        name = re.sub(r"\W", "_", found["kernel"])
        path = f"{folder}/{name}.{'cu' if stage == 'cuda' else 'tir'}"
        atomic.write(path, found["text"].encode(errors="replace"))
        os.chmod(path, 0o444)
        await session.server.window_show_document_async(
            types.ShowDocumentParams(Path(path).as_uri(), take_focus=True)
        )
    return str(found["text"])


async def choose(session: Session, document: Document, kernel: str, label: str | None) -> None:
    """Chooses the specialization to show of a kernel. Without a label, it asks the user."""
    found = choices.of(document.analysis.kernels.get(kernel))
    if label is None and found:
        labels = {f"{one.title} (shown)" if one.current else one.title: one.label for one in found}
        answer = await session.server.window_show_message_request_async(
            types.ShowMessageRequestParams(
                types.MessageType.Info,
                "Show which specialization?",
                [types.MessageActionItem(title) for title in labels],
            )
        )
        label = labels.get(answer.title) if answer else None
    if label is not None and any(editing.is_same_label(one.label, label) for one in found):
        document.chosen[kernel] = label
        session.recheck()


def trust(session: Session, document: Document) -> None:
    _trust.grant(session.folders.folder_to_trust(document.path))
    session.folders.reread_trust()
    session.recheck()
