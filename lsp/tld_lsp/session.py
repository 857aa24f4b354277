"""The server's state, and what happens to it when the editor or the daemon speaks."""

import asyncio
import contextlib
import functools
import logging
import os
import shlex
from collections.abc import Coroutine
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

import tld
from tld._protocol.editing import Buffer, Checked, Checking, Outdated, Verdict, Working
from tld._protocol.model import Diagnostic, Stage
from tld_lsp import status, typing_watch
from tld_lsp.abilities import Abilities
from tld_lsp.analysis import Analysis, TextOf
from tld_lsp.diagnostics import Publisher
from tld_lsp.documents import Document, Documents, path_of
from tld_lsp.folders import Folders, table
from tld_lsp.link import Link
from tld_lsp.progress import ProgressBar
from tld_lsp.text import Text

STATUS = "tld/status"
CODE_CHANGED = "tld/codeChanged"

_POLL_SECONDS = 0.5
_CONFIGURATION_SECONDS = 5
_REFRESH_SECONDS = 0.05

_log = logging.getLogger(__name__)


class Session:
    def __init__(self, server: LanguageServer) -> None:
        self.server = server
        self.documents = Documents()
        self.folders = Folders()
        self.abilities = Abilities()
        self.publisher = Publisher(
            self.documents, self.abilities, server.text_document_publish_diagnostics
        )
        self._link = Link(self._buffers, self._has_work, self._receive, self._on_link)
        self._working: Working | None = None
        self._progress = ProgressBar(server, self._describe_work)
        self._tasks: set[asyncio.Task[None]] = set()
        self._folder_uris: dict[str, str] = {}
        self._configuring = 0
        self._trusted: set[Document] = set()
        self._refresh: asyncio.TimerHandle | None = None
        self._pause: asyncio.TimerHandle | None = None
        self._last_status: dict[str, Any] | None = None

    def start(self) -> None:
        self.folders.reread_trust()
        self.reconfigure()
        self._spawn(self._link.run())
        self._spawn(self._poll())
        if self.abilities.has("window.work_done_progress"):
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
        if self.abilities.has("workspace.configuration") and self._folder_uris:
            self._configuring += 1
            self._spawn(self._ask_configuration())
        self.review()

    def typed(self, document: Document, before: Text) -> None:
        typing = typing_watch.after_edit(before, document.text, document.typing)
        for other in self.documents:
            other.typing = None
        document.typing = typing
        if self._pause:
            self._pause.cancel()
        self._pause = asyncio.get_running_loop().call_later(typing_watch.PAUSE_SECONDS, self.paused)
        self.edited(document)

    def paused(self) -> None:
        """Show what has waited for the typing to end."""
        was_held = any(document.is_held for document in self.documents)
        for document in self.documents:
            document.typing, document.is_held = None, False
        if was_held:
            self.publisher.publish()
            self._announce(results=True)

    def edited(self, document: Document) -> None:
        self._admit(document)
        if document.is_checked:
            self.publisher.publish()
        self._wake()

    def closed(self, document: Document) -> None:
        self._trusted.discard(document)
        self.publisher.publish()
        self._wake()

    def review(self) -> None:
        """After a change to the trust, the settings or a choice of specialization."""
        for document in self.documents:
            self._admit(document)
            if document in self._trusted and not self._link.connected:
                document.analysis.expect_check()
        self._wake()

    def status(self) -> dict[str, Any]:
        documents = [document for document in self.documents if document.may_hold_kernels]
        untrusted = {
            self.folders.folder_to_trust(d.path)
            for d in documents
            if not self.folders.surroundings(d.path)
        }
        faults = [found.diagnostic.message for d in documents for found in d.analysis.faults]
        problem = self._link.problem or next(iter(faults), "")
        work = self._describe_work()
        if work:
            state, message = "busy", work[0]
        elif any(document.is_held for document in self.documents):
            state, message = "busy", "waiting for a pause in the typing"
        elif problem:
            state, message = "error", problem
        elif untrusted:
            state, message = "untrusted", f"{min(untrusted)} is not trusted"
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
        """For changes to the trust list, and to the kernels' inputs while no daemon watches."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            unwatched = [] if self._link.connected else list(self._trusted)
            is_outdated = any(document.analysis.inputs_have_changed() for document in unwatched)
            if self.folders.reread_trust() or is_outdated:
                self.review()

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
        self.review()

    def _admit(self, document: Document) -> None:
        """Decide whether the daemon gets a file. One that it does not is only read."""
        if self.folders.reread_trust():
            self.review()
        if self.folders.surroundings(document.path) and not document.is_too_large:
            if document not in self._trusted:
                self._trusted.add(document)
                document.analysis = Analysis()
            return
        self._trusted.discard(document)
        document.analysis = Analysis()
        self._report(document, self._read_only(document))

    def _read_only(self, document: Document) -> list[Diagnostic]:
        if document.is_too_large or not document.may_hold_kernels:
            return []
        source, folder = document.source(), self.folders.folder_to_trust(document.path)
        found = [
            Diagnostic(*at._replace(end_line=at.end_line or at.line), "error", *finding[:2])
            for finding in source.findings
            if (at := finding.position)
        ]
        if source.kernels:
            line = source.kernels[0].line
            message = "kernels are not checked here, since that runs code from an untrusted folder"
            notes = [self.folders.problem or f"help: tld trust {shlex.quote(folder)}"]
            place = (document.path, line, 0, line, 0)
            found.append(Diagnostic(*place, "info", "untrusted", message, notes=notes))
        return found

    def _report(self, document: Document, found: list[Diagnostic]) -> None:
        checking = Checking(document.path, document.text.digest, found, [])
        document.analysis.begin(checking, document.text, lambda _: document.text)
        document.analysis.end([], lambda _: document.text)
        self.publisher.publish()

    def _wake(self) -> None:
        if not self._configuring:
            self._link.touch()
        self._announce()

    def _pending(self) -> list[Document]:
        """Of a file that is open under two names, the daemon has the text edited last."""
        latest = {
            document.path: document for document in self.documents if document in self._trusted
        }
        if not any(document.may_hold_kernels for document in latest.values()):
            return []
        return [document for document in latest.values() if not document.is_checked]

    def _has_work(self) -> bool:
        return not self._configuring and bool(self._pending())

    def _buffers(self) -> dict[str, Buffer]:
        buffers: dict[str, Buffer] = {}
        for document in self.documents:
            if document in self._trusted and (found := self.folders.surroundings(document.path)):
                for twin in self.documents.at(document.path):
                    twin.note_sent(document.text)
                buffers.pop(document.path, None)
                buffers[document.path] = Buffer(
                    document.path,
                    document.text.data,
                    *found,
                    document.analysis.serial,
                    dict(document.chosen),
                    document.wants_sass,
                )
        return buffers

    def _receive(self, result: object) -> None:
        self._working = result if isinstance(result, Working) else None
        if self._working:
            self._announce()
            return
        if isinstance(result, Outdated):
            for document in self._trusted.intersection(self.documents.at(result.path)):
                document.analysis.expect_check()
            self._announce()
            return
        assert isinstance(result, Checking | Verdict | Checked)
        digests = result.digests if isinstance(result, Verdict) else {result.path: result.digest}
        text_of = self._texts(digests)
        for document in self.documents.at(result.path):
            analysis, text = document.analysis, document.sent_text(digests[result.path])
            if document not in self._trusted or text is None:
                continue
            confirms = False
            if isinstance(result, Checking):
                analysis.begin(result, text, text_of)
            elif isinstance(result, Checked):
                analysis.end(result.faults, text_of)
                analysis.note_inputs(result.inputs)
            elif kernel := analysis.kernels.get(result.kernel):
                kernel.accept(result, text_of)
                confirms = result.through >= Stage.LOWER
            self.publisher.publish(confirm=document if confirms else None)
        self._announce(results=True)

    def _texts(self, digests: dict[str, str]) -> TextOf:
        @functools.cache
        def text_of(path: str) -> Text:
            opened = self.documents.at(path)
            sent = opened[-1].sent_text(digests.get(path)) if opened else None
            return sent or (opened[-1].text if opened else Text.on_disk(path))

        return text_of

    def _on_link(self) -> None:
        for document in self._pending() if self._link.problem else []:
            fault = Diagnostic(document.path, 1, 0, 1, 0, "error", "toolchain", self._link.problem)
            document.analysis.text = document.text
            document.analysis.end([fault] if document.may_hold_kernels else [], self._texts({}))
        self.publisher.publish()
        self._announce()

    def _describe_work(self) -> tuple[str, int] | None:
        return status.of_work(self._pending(), self._working)

    def _announce(self, results: bool = False) -> None:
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
        if self.abilities.has("workspace.code_lens.refresh_support"):
            self.server.workspace_code_lens_refresh(None)
        if self.abilities.has("workspace.inlay_hint.refresh_support"):
            self.server.workspace_inlay_hint_refresh(None)
