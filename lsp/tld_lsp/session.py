"""Holds the language server's state, and updates it on each event of the editor or the daemon."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Coroutine
from operator import attrgetter
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

import tld
from tld._protocol.editing import Buffer, Checked, Checking, KernelUpdate, Outdated, Working
from tld._protocol.model import Diagnostic, Stage
from tld_lsp import status, typing_state, untrusted
from tld_lsp.analysis import Analysis, TextOf
from tld_lsp.daemon_link import DaemonLink
from tld_lsp.diagnostics import Publisher
from tld_lsp.documents import Document, Documents, path_of
from tld_lsp.folders import Folders, table
from tld_lsp.progress import ProgressBar
from tld_lsp.text import Text

STATUS = "tld/status"
CODE_CHANGED = "tld/codeChanged"

_POLL_SECONDS = 0.5
_CONFIGURATION_SECONDS = 5
_REFRESH_SECONDS = 0.05

_log = logging.getLogger(__name__)


class Session:
    """Connects the open documents with the daemon, and tells the editor of every change."""

    def __init__(self, server: LanguageServer) -> None:
        self.server = server
        self.documents = Documents()
        self.folders = Folders()
        self.publisher = Publisher(self.documents, server.text_document_publish_diagnostics)
        self._link = DaemonLink(self._buffers, self._has_work, self._receive, self._on_link_change)
        self._working: Working | None = None
        self._progress = ProgressBar(server, self._describe_work)
        self._tasks: set[asyncio.Task[None]] = set()
        self._folder_uris: dict[str, str] = {}
        self._configuring = 0  # how many requests for the editor's settings are unanswered
        self._refresh: asyncio.TimerHandle | None = None
        self._pause: asyncio.TimerHandle | None = None
        self._last_status: dict[str, Any] | None = None

    def editor_capability(self, path: str) -> Any:
        """Returns what the editor declares at a path such as `window.work_done_progress`."""
        try:
            return attrgetter(path)(self.server.client_capabilities)
        except AttributeError:  # the editor has left out a part of the path
            return None

    def editor_supports(self, path: str) -> bool:
        return bool(self.editor_capability(path))

    def start(self) -> None:
        self.folders.reread_trust()
        self.reconfigure()
        self._spawn(self._link.run())
        self._spawn(self._poll())
        if self.editor_supports("window.work_done_progress"):
            self._spawn(self._progress.run())

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for timer in filter(None, (self._refresh, self._pause)):
            timer.cancel()

    def change_folders(self, added: list[str], removed: list[str]) -> None:
        for uri in removed:
            if (path := path_of(uri)) and (real := os.path.realpath(path)) in self._folder_uris:
                del self._folder_uris[real], self.folders.stated[real]
                del self.documents.spellings[real]
        for uri in added:
            if path := path_of(uri):
                real = os.path.realpath(path)
                self._folder_uris[real], self.documents.spellings[real] = uri, path
                self.folders.add(real)

    def reconfigure(self) -> None:
        """Asks the editor for each folder's settings, and checks again with them."""
        if self.editor_supports("workspace.configuration") and self._folder_uris:
            self._configuring += 1
            self._spawn(self._ask_configuration())
        self.recheck()

    def typed(self, document: Document) -> None:
        """Handles a keystroke, and starts the wait for a pause in the typing again."""
        if self._pause:
            self._pause.cancel()
        self._pause = asyncio.get_running_loop().call_later(typing_state.PAUSE_SECONDS, self.paused)
        self.edited(document)

    def paused(self) -> None:
        """Shows the diagnostics that have waited for the typing to end."""
        was_held = any(document.is_held for document in self.documents)
        for document in self.documents:
            document.typing, document.is_held = None, False
        if was_held:
            self.publisher.publish()
            self._notify_editor(results=True)

    def edited(self, document: Document) -> None:
        """Has a document's new text checked."""
        self._decide_sharing(document)
        if document.is_checked:
            self.publisher.publish()
        self._send_buffers()

    def closed(self) -> None:
        self.publisher.publish()
        self._send_buffers()

    def recheck(self) -> None:
        """Brings every document up to date after a change of trust, settings or specialization."""
        for document in self.documents:
            self._decide_sharing(document)
            if document.is_shared and not self._link.connected:
                document.analysis.expect_check()
        self._send_buffers()

    def status(self) -> dict[str, Any]:
        """Returns the state and the message that an editor's status bar shows."""
        documents = [document for document in self.documents if document.may_hold_kernels]
        to_trust = {
            self.folders.folder_to_trust(d.path)
            for d in documents
            if not self.folders.build_setup(d.path)
        }
        faults = [found.diagnostic.message for d in documents for found in d.analysis.faults]
        problem = self._link.problem or next(iter(faults), "")
        if work := self._describe_work():
            state, (message, _percentage) = "busy", work
        elif any(document.is_held for document in self.documents):
            state, message = "busy", "waiting for a pause in the typing"
        elif problem:
            state, message = "error", problem
        elif to_trust:
            state, message = "untrusted", f"{min(to_trust)} is not trusted"
        elif self._link.connected or any(document.is_too_large for document in documents):
            state, message = "ready", status.of_results(documents)
        else:
            state, message = "idle", "the daemon starts when a kernel needs it"
        return {"state": state, "message": message, "version": tld.__version__}

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                _log.error("a task failed", exc_info=task.exception())

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)

    async def _poll(self) -> None:
        """Polls the trust list, and the kernels' inputs while no daemon watches them."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            is_outdated = not self._link.connected and any(
                document.analysis.inputs_have_changed() for document in self.documents
            )
            if self.folders.reread_trust() or is_outdated:
                self.recheck()

    async def _ask_configuration(self) -> None:
        uris = dict(self._folder_uris)
        items = [types.ConfigurationItem(uri, "tld") for uri in uris.values()]
        with contextlib.suppress(JsonRpcException, TimeoutError):
            asking = self.server.workspace_configuration_async(types.ConfigurationParams(items))
            answers = await asyncio.wait_for(asking, _CONFIGURATION_SECONDS)
            for folder, answer in zip(uris, answers or [], strict=False):
                if folder in self.folders.stated:
                    self.folders.stated[folder] = table(answer)
        self._configuring -= 1
        self.recheck()

    def _decide_sharing(self, document: Document) -> None:
        """Decides whether the daemon gets a file. A file that it does not get is only read."""
        if self.folders.reread_trust():
            self.recheck()
        was_shared, text = document.is_shared, document.text
        is_trusted = self.folders.build_setup(document.path) is not None
        document.is_shared = is_trusted and not document.is_too_large
        if not (was_shared and document.is_shared):
            document.analysis = Analysis()
        if not document.is_shared:
            found = untrusted.diagnostics(document, self.folders)
            checking = Checking(document.path, text.digest, found, [])
            document.analysis.begin(checking, text, lambda _: text)
            document.analysis.end([], lambda _: text)
            self.publisher.publish()

    def _send_buffers(self) -> None:
        if not self._configuring:
            self._link.touch()
        self._notify_editor()

    def _pending(self) -> list[Document]:
        """Returns the documents whose check is not complete.

        Of a file that is open under two URIs, the daemon has only the text that was edited last.
        """
        latest = {document.path: document for document in self.documents if document.is_shared}
        if not any(document.may_hold_kernels for document in latest.values()):
            return []
        return [document for document in latest.values() if not document.is_checked]

    def _has_work(self) -> bool:
        return not self._configuring and bool(self._pending())

    def _buffers(self) -> dict[str, Buffer]:
        """Returns the buffers that the daemon is to have, with the one edited last at the end."""
        buffers: dict[str, Buffer] = {}
        for document in self.documents:
            if document.is_shared and (setup := self.folders.build_setup(document.path)):
                for twin in self.documents.at(document.path):
                    twin.note_sent(document.text)
                buffers.pop(document.path, None)
                buffers[document.path] = Buffer(
                    document.path,
                    document.text.data,
                    setup.context,
                    setup.settings,
                    document.analysis.serial,
                    dict(document.chosen),
                    document.wants_sass,
                )
        return buffers

    def _receive(self, result: object) -> None:
        """Takes in one message of the daemon, and publishes what it changes."""
        self._working = result if isinstance(result, Working) else None
        if self._working:
            self._notify_editor()
            return
        if isinstance(result, Outdated):
            for document in self.documents.at(result.path):
                if document.is_shared:
                    document.analysis.expect_check()
            self._notify_editor()
            return
        assert isinstance(result, Checking | KernelUpdate | Checked)
        digests = (
            result.digests if isinstance(result, KernelUpdate) else {result.path: result.digest}
        )
        text_of = self._texts(digests)
        for document in self.documents.at(result.path):
            analysis, text = document.analysis, document.sent_text(digests[result.path])
            if not document.is_shared or text is None:
                continue
            confirms = False
            if isinstance(result, Checking):
                analysis.begin(result, text, text_of)
            elif isinstance(result, Checked):
                analysis.end(result.faults, text_of)
                analysis.note_inputs(result.inputs)
            elif result.kernel in analysis.kernels:
                analysis.accept(result, text_of)
                confirms = result.through >= Stage.LOWER
            self.publisher.publish(confirm=document if confirms else None)
        self._notify_editor(results=True)

    def _texts(self, digests: dict[str, str]) -> TextOf:
        """Returns a function that gives each file's text as a check saw it."""

        @functools.cache
        def text_of(path: str) -> Text:
            opened = self.documents.at(path)
            sent = opened[-1].sent_text(digests.get(path)) if opened else None
            return sent or (opened[-1].text if opened else Text.on_disk(path))

        return text_of

    def _on_link_change(self) -> None:
        """Ends the pending checks with an error if the daemon cannot be had."""
        for document in self._pending() if self._link.problem else []:
            fault = Diagnostic(document.path, 1, 0, 1, 0, "error", "toolchain", self._link.problem)
            document.analysis.text = document.text
            document.analysis.end([fault] if document.may_hold_kernels else [], self._texts({}))
        self.publisher.publish()
        self._notify_editor()

    def _describe_work(self) -> tuple[str, int] | None:
        return status.of_work(self._pending(), self._working)

    def _notify_editor(self, results: bool = False) -> None:
        """Updates the editor's progress and status, and after `results` its other views."""
        self._progress.touch()
        # Typing in a file that no kernel depends on must not make a status item blink.
        pending = self._pending()
        is_idle_edit = pending and not any(document.may_hold_kernels for document in pending)
        if not is_idle_edit and (now := self.status()) != self._last_status:
            self._last_status = now
            self.server.protocol.notify(STATUS, now)
        if results and not self._refresh:
            self._refresh = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._redraw)

    def _redraw(self) -> None:
        self._refresh = None
        self.server.protocol.notify(CODE_CHANGED, {})
        if self.editor_supports("workspace.code_lens.refresh_support"):
            self.server.workspace_code_lens_refresh(None)
        if self.editor_supports("workspace.inlay_hint.refresh_support"):
            self.server.workspace_inlay_hint_refresh(None)
