"""Runs `tld lsp`, and routes each LSP method to the code that answers it."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException, JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer
from pygls.protocol import LanguageServerProtocol

import tld
from tld._errors import ToolchainFault
from tld_lsp.documents import Document
from tld_lsp.features import (
    actions,
    choices,
    commands,
    hints,
    hover,
    lenses,
    markdown,
    panes,
    symbols,
)
from tld_lsp.folders import table
from tld_lsp.session import STATUS, Session

CODE = "tld/code"
SPECIALIZATIONS = "tld/specializations"


class _Protocol(LanguageServerProtocol):
    """Frees the future of each notification, which pygls would keep for ever."""

    def _execute_handler(
        self,
        msg_id: Any,
        handler: Any,
        callback: Callable[[Future[Any]], None],
        *rest: Any,
        **named: Any,
    ) -> None:

        def finish(future: Future[Any]) -> None:
            self._request_futures.pop(msg_id, None)
            callback(future)

        super()._execute_handler(msg_id, handler, finish, *rest, **named)


# Incremental sync miscounts lines in a text that holds a form feed or U+2028.
server = LanguageServer(
    "tld", tld.__version__, types.TextDocumentSyncKind.Full, protocol_cls=_Protocol
)
session = Session(server)
documents = session.documents


def main() -> None:
    logging.basicConfig(level=logging.ERROR, format="tld lsp: %(message)s")
    server.start_io()


@server.feature(types.INITIALIZE)
def _initialize(params: types.InitializeParams) -> None:
    session.publisher.links_related = session.editor_supports(
        "text_document.publish_diagnostics.related_information"
    )
    documents.codec = server.workspace.position_codec
    session.folders.options = table(params.initialization_options)
    session.folders.editor_trusts = session.folders.options.get("trusted") is True
    uris = [folder.uri for folder in params.workspace_folders or []]
    root = params.root_uri or (params.root_path and Path(params.root_path).absolute().as_uri())
    session.change_folders(uris or ([root] if root else []), [])


@server.feature(types.INITIALIZED)
def _initialized(params: types.InitializedParams) -> None:
    session.start()


@server.feature(types.SHUTDOWN)
def _shutdown(params: None) -> None:
    session.stop()


@server.feature(types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS)
def _folders_changed(params: types.DidChangeWorkspaceFoldersParams) -> None:
    added, removed = params.event.added, params.event.removed
    session.change_folders([folder.uri for folder in added], [folder.uri for folder in removed])
    session.reconfigure()


@server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)
def _configuration_changed(params: types.DidChangeConfigurationParams) -> None:
    pushed = table(params.settings).get("tld")
    if pushed is not None and not (
        session.editor_supports("workspace.configuration") and documents.spellings
    ):
        session.folders.pushed = table(pushed)
    session.reconfigure()


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
def _opened(params: types.DidOpenTextDocumentParams) -> None:
    opened = params.text_document
    if document := documents.put(opened.uri, opened.version, opened.text):
        session.edited(document)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def _changed(params: types.DidChangeTextDocumentParams) -> None:
    changed = params.text_document
    if (document := documents.get(changed.uri)) and params.content_changes:
        documents.edit(document, changed.version, params.content_changes[-1].text)
        session.typed(document)


@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
def _saved(params: types.DidSaveTextDocumentParams) -> None:
    session.paused()


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def _closed(params: types.DidCloseTextDocumentParams) -> None:
    if documents.remove(params.text_document.uri):
        session.closed()


@server.feature(types.TEXT_DOCUMENT_HOVER)
def _hover(params: types.HoverParams) -> types.Hover | None:
    document = documents.get(params.text_document.uri)
    found = hover.hover(documents, document, params.position) if document else None
    if found is None:
        return None
    text, place = found
    # Formats come in the order of preference. An editor that names none gets Markdown.
    formats = session.editor_capability("text_document.hover.content_format")
    if not formats or formats[0] == types.MarkupKind.Markdown:
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text), place)
    return types.Hover(types.MarkupContent(types.MarkupKind.PlainText, markdown.plain(text)), place)


@server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
def _hints(params: types.InlayHintParams) -> list[types.InlayHint]:
    document = documents.get(params.text_document.uri)
    return hints.hints(documents, document, params.range) if document else []


@server.feature(types.TEXT_DOCUMENT_CODE_LENS)
def _lenses(params: types.CodeLensParams) -> list[types.CodeLens]:
    document = documents.get(params.text_document.uri)
    return lenses.lenses(documents, document) if document else []


@server.feature(types.TEXT_DOCUMENT_DOCUMENT_SYMBOL, types.DocumentSymbolOptions(label="tld"))
def _symbols(
    params: types.DocumentSymbolParams,
) -> list[types.DocumentSymbol] | list[types.SymbolInformation]:
    document = documents.get(params.text_document.uri)
    found = symbols.symbols(documents, document) if document else []
    if session.editor_supports(
        "text_document.document_symbol.hierarchical_document_symbol_support"
    ):
        return found
    return symbols.flattened(found, params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_CODE_ACTION)
def _actions(params: types.CodeActionParams) -> Sequence[types.CodeAction | types.Command]:
    document = documents.get(params.text_document.uri)
    found = actions.actions(session, document, params) if document else []
    if session.editor_supports("text_document.code_action.code_action_literal_support"):
        return found
    return [action.command for action in found if action.command]


@server.feature(STATUS)
def _status(params: Any) -> dict[str, Any]:
    return session.status()


@server.feature(CODE)
def _code(params: Any) -> dict[str, Any] | None:
    stage, line = getattr(params, "stage", None), getattr(params, "line", -1)
    if stage not in panes.STAGES or not isinstance(line, int):
        raise JsonRpcInvalidParams(
            f"{CODE} takes a `line` and a `stage`: {', '.join(panes.STAGES)}"
        )
    document = documents.get(str(getattr(params, "uri", "")))
    kernel = str(getattr(params, "kernel", ""))
    if document and stage == "sass" and not document.wants_sass:
        document.wants_sass = True
        session.recheck()
    return panes.pane(documents, document, stage, line + 1, kernel) if document else None


@server.feature(SPECIALIZATIONS)
def _specializations(params: Any) -> list[str] | list[dict[str, Any]]:
    document = _open_document(getattr(params, "uri", ""))
    found = choices.of(document.analysis.kernels.get(str(getattr(params, "kernel", ""))))
    if getattr(params, "detailed", False):
        return [choice._asdict() for choice in found]
    return [choice.label for choice in found]


@server.command(commands.SHOW_TIR)
async def _show_tir(uri: str, kernel: str) -> str | None:
    return await commands.show(session, _open_document(uri), kernel, "tir")


@server.command(commands.SHOW_CUDA)
async def _show_cuda(uri: str, kernel: str) -> str | None:
    return await commands.show(session, _open_document(uri), kernel, "cuda")


@server.command(commands.CHOOSE)
async def _choose(uri: str, kernel: str, *label: str) -> None:
    await commands.choose(session, _open_document(uri), kernel, label[0] if label else None)


@server.command(commands.TRUST)
def _trust(uri: str) -> None:
    try:
        commands.trust(session, _open_document(uri))
    except ToolchainFault as error:
        raise JsonRpcException(str(error), types.LSPErrorCodes.RequestFailed.value) from None


def _open_document(uri: object) -> Document:
    if document := documents.get(str(uri)):
        return document
    raise JsonRpcInvalidParams(f"{uri} is not open")
