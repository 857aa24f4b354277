"""One editor: its buffers, and the order in which they are checked.

A change stops all of the editor's jobs. The kernel under edit then has the workers to itself until
it is lowered, and whatever else is unfinished follows.
"""

import asyncio
import os
from collections.abc import Callable
from typing import NoReturn

from tld._daemon.base.scope import Scopes
from tld._daemon.incremental.file_check import OpenFile
from tld._daemon.incremental.inputs import InputTracker
from tld._daemon.incremental.watched_file import BuildTools
from tld._protocol import fingerprints
from tld._protocol.editing import Checked, Checking, Edit, Outdated


class EditorSession:
    def __init__(self, tools: BuildTools, scopes: Scopes, send: Callable[[object], None]) -> None:
        self._tools = tools
        self._scopes = scopes
        self._send = send
        self._files: dict[str, OpenFile] = {}  # the one edited last comes last
        self._digests: dict[str, str] = {}
        self._tracker: InputTracker[OpenFile] = InputTracker(tools.files)

    def edit(self, request: Edit) -> None:
        for path in request.closed:
            self._close(path)
        edited = set()
        for buffer in request.buffers:
            if (
                buffer.path in self._files
                and self._files[buffer.path].buffer.opening != buffer.opening
            ):
                self._close(buffer.path)
            file = self._files.pop(buffer.path, None) or OpenFile(self._tools, buffer, self._tell)
            file.buffer = buffer
            self._files[buffer.path] = file
            self._digests[buffer.path] = fingerprints.digest(buffer.data)
            edited.add(file)
        self._tracker.overlays = {
            os.path.realpath(path): file.buffer.data for path, file in self._files.items()
        }
        self._check(edited | self._tracker.look(anywhere=True).outdated)

    def check_again(self, path: str) -> None:
        if path in self._files:
            self._check({self._files[path]})

    async def run(self) -> NoReturn:
        try:
            while True:
                self._check((await self._tracker.changes()).outdated)
        finally:
            self._tracker.close()
            for path in list(self._files):
                self._close(path)

    def _tell(self, result: object) -> None:
        """A check learns late what it has read, so an edit may have overtaken it unnoticed."""
        if isinstance(result, Checked):
            outdated = self._tracker.look().outdated
            self._check(outdated)
            if self._files[result.path] in outdated:
                return
        self._send(result)

    def _close(self, path: str) -> None:
        if file := self._files.pop(path, None):
            file.cancel()
            self._tracker.end(file)
            del self._digests[path]

    def _check(self, outdated: set[OpenFile]) -> None:
        files = list(self._files.values())
        changed = [file for file in files if file in outdated]
        for file in changed:
            file.start_over(self._scopes, self._tracker.begin(file))
        if stale := [file for file in changed if file.is_run]:
            lowered, overlays = asyncio.Event(), self._tracker.overlays
            for file in stale:
                self._send(Outdated(file.buffer.path))
            for file in files:
                file.resume(overlays, dict(self._digests), lowered, leads=file is stale[-1])
        for path in (file.buffer.path for file in changed if not file.is_run):
            self._send(Checking(path, self._digests[path], [], []))
            self._send(Checked(path, self._digests[path]))
