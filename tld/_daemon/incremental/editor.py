"""One editor: its buffers, and the order in which they are checked.

A change stops all of the editor's jobs. The kernel under edit then has the workers to itself until
it is lowered, and whatever else is unfinished follows.
"""

import asyncio
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from tld import _settings
from tld._daemon.incremental.open_file import OpenFile
from tld._daemon.incremental.watcher import Watcher
from tld._protocol import fingerprints
from tld._protocol.editing import Checked, Checking, Edit, Outdated

if TYPE_CHECKING:
    from tld._daemon.app import Daemon

_QUIET_SECONDS = 0.01  # one save is several events


class Session:
    def __init__(self, daemon: "Daemon", send: Callable[[object], None]) -> None:
        self._daemon = daemon
        self._send = send
        self._files: dict[str, OpenFile] = {}  # the one edited last comes last
        self._digests: dict[str, str] = {}
        self._watcher = Watcher(self._notice)
        self._look_soon: asyncio.TimerHandle | None = None

    def edit(self, request: Edit) -> None:
        for path in request.closed:
            if path in self._files:
                self._files.pop(path).cancel()
                del self._digests[path]
        for buffer in request.buffers:
            file = self._files.pop(buffer.path, None)
            if file and file.buffer.opening != buffer.opening:
                file.cancel()
                file = None
            file = file or OpenFile(self._daemon, buffer, self._send, self._on_inputs)
            file.buffer = buffer
            self._files[buffer.path] = file
            self._digests[buffer.path] = fingerprints.digest(buffer.data)
        self._disturb()
        self._look()

    def close(self) -> None:
        if self._look_soon:
            self._look_soon.cancel()
        self._watcher.close()
        for file in self._files.values():
            file.cancel()
        self._files.clear()

    def _look(self) -> None:
        files = list(self._files.values())
        overlays = {path: file.buffer.data for path, file in self._files.items()}
        changed = [file for file in files if file.refresh(overlays)]
        if stale := [file for file in changed if file.is_run]:
            lowered = asyncio.Event()
            for file in stale:
                self._send(Outdated(file.buffer.path))
            for file in files:
                file.resume(overlays, dict(self._digests), lowered, leads=file is stale[-1])
        for path in (file.buffer.path for file in changed if not file.is_run):
            self._send(Checking(path, self._digests[path], [], []))
            self._send(Checked(path, self._digests[path]))
        self._watch()

    def _notice(self, path: str | None) -> None:
        self._disturb()
        if (
            path is None
            or os.path.basename(path) in _settings.FILE_NAMES
            or any(file.depends_on(path) for file in self._files.values())
        ):
            self._schedule_look()

    def _disturb(self) -> None:
        for file in self._files.values():
            file.disturbed = True

    def _on_inputs(self, file: OpenFile) -> None:
        """An input may have changed between a worker's reading it and our learning of it."""
        self._watch()
        if file.disturbed:
            self._schedule_look()

    def _watch(self) -> None:
        folders = {folder for file in self._files.values() for folder in file.folders}
        if self._watcher.watch(folders):
            self._notice(None)

    def _schedule_look(self) -> None:
        def look() -> None:
            self._look_soon = None
            self._look()

        if not self._look_soon:
            self._look_soon = asyncio.get_running_loop().call_later(_QUIET_SECONDS, look)
