"""This module keeps one editor's buffers, and decides when each of them is checked.

A change stops all of the editor's checks. The kernel under edit then has the workers to itself
until it is lowered, and whatever else is unfinished follows.
"""

import asyncio
import json
import os
from collections.abc import Callable
from typing import NoReturn

from pathspec import GitIgnoreSpec

from tld import _paths
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Client, Requester, Scope, Scopes
from tld._daemon.diagnostics import locate
from tld._daemon.incremental.file_check import FileCheck, OpenFile, Snapshot
from tld._daemon.incremental.inputs import InputTracker
from tld._daemon.incremental.watched_file import BuildTools
from tld._errors import UsageError
from tld._protocol import fingerprints
from tld._protocol.editing import Checked, Checking, Edit, Outdated, Working
from tld._protocol.model import Diagnostic
from tld._source.discovery import may_hold_kernels


class EditorSession:
    """Starts a `FileCheck` for each buffer that is out of date, and sends on what it finds."""

    def __init__(self, tools: BuildTools, scopes: Scopes, send: Callable[[object], None]) -> None:
        self._tools = tools
        self._scopes = scopes
        self._send = send
        self._files: dict[str, OpenFile] = {}  # the one edited last comes last
        self._digests: dict[str, str] = {}
        self._checks: dict[OpenFile, FileCheck] = {}  # those that are under way
        self._tracker: InputTracker[OpenFile] = InputTracker(tools.files)

    def edit(self, request: Edit) -> None:
        """Takes in changed and closed buffers, and checks all that depends on them."""
        for path in request.closed:
            self._close(path)
        edited = set()
        for buffer in request.buffers:
            known = self._files.get(buffer.path)
            if known and known.buffer.opening != buffer.opening:
                self._close(buffer.path)
            file = self._files.pop(buffer.path, None) or OpenFile(buffer)
            file.buffer = buffer
            self._files[buffer.path] = file
            self._digests[buffer.path] = fingerprints.digest(buffer.data)
            edited.add(file)
        self._tracker.overlays = {
            os.path.realpath(path): file.buffer.data for path, file in self._files.items()
        }
        self._check(edited | self._tracker.look(anywhere=True).outdated)

    def check_again(self, path: str) -> None:
        """Checks a buffer again though its inputs are unchanged, as when it has a new profile."""
        if path in self._files:
            self._check({self._files[path]})

    async def run(self) -> NoReturn:
        """Follows changes on disk until it is cancelled."""
        try:
            while True:
                self._check((await self._tracker.changes()).outdated)
        finally:
            self._tracker.close()
            for path in list(self._files):
                self._close(path)

    def _close(self, path: str) -> None:
        if file := self._files.pop(path, None):
            self._cancel(file)
            self._tracker.end(file)
            del self._digests[path]

    def _cancel(self, file: OpenFile) -> None:
        if check := self._checks.pop(file, None):
            check.cancel()

    def _check(self, outdated: set[OpenFile]) -> None:
        """Checks these files from the start, and restarts the unfinished checks behind them."""
        to_run: list[OpenFile] = []
        not_run: dict[OpenFile, list[Diagnostic]] = {}
        for file in filter(outdated.__contains__, self._files.values()):
            self._cancel(file)
            file.scope, file.finished_kernels, faults = None, set(), []
            try:
                file.scope = self._scope_for(file)
            except UsageError as error:
                faults = [locate.of_fault(file.buffer.path, error)]
            if file.scope:
                to_run.append(file)
                self._send(Outdated(file.buffer.path))
            else:
                file.kernels.clear()
                not_run[file] = faults
        if to_run:
            snapshot = Snapshot(self._tracker.overlays, dict(self._digests), asyncio.Event())
            for file in dict.fromkeys([*self._checks, *to_run]):
                self._cancel(file)
                leads = file is to_run[-1]
                self._checks[file] = FileCheck(self._tools, file, snapshot, leads, self._deliver)
        # These come last, so that the editor knows of any importer's new check before they end.
        for file, faults in not_run.items():
            path = file.buffer.path
            self._send(Checking(path, self._digests[path], [], []))
            self._send(Checked(path, self._digests[path], faults, self._users_inputs(file)))

    def _scope_for(self, file: OpenFile) -> Scope | None:
        """Begins to track a file's inputs anew. Returns None if it is not to be run at all."""
        buffer, note_inputs = file.buffer, self._tracker.begin(file)
        if not buffer.path.endswith(".py") or not may_hold_kernels(buffer.data):
            return None
        requester = Requester(
            buffer.context,
            Urgency.EDIT,
            client=Client.EDITOR,
            guesses=True,
            overrides=json.loads(buffer.settings),
            overrides_from="the editor's settings",
            note_inputs=note_inputs,
            note_job=lambda job: self._send(Working(buffer.path, job)),
        )
        scope = self._scopes.at(buffer.path, requester)
        excluded = GitIgnoreSpec.from_lines(scope.settings.exclude)
        is_excluded = excluded.match_file(os.path.relpath(buffer.path, scope.settings.root))
        return None if is_excluded else scope

    def _deliver(self, check: FileCheck, message: object) -> bool:
        """Sends a check's message and returns True, unless the check is out of date.

        A check learns which modules it has read only from its results. An edit of one of them may
        have come before that, so the inputs are looked at again first.
        """
        if self._checks.get(check.file) is check and not self._tracker.is_quiet:
            self._check(self._tracker.look().outdated)
        if self._checks.get(check.file) is not check:
            return False
        if isinstance(message, Checked):
            del self._checks[check.file]
            message = message._replace(inputs=self._users_inputs(check.file))
        self._send(message)
        return True

    def _users_inputs(self, file: OpenFile) -> list[str]:
        return [path for path in self._tracker.inputs_of(file) if not _paths.is_installed(path)]
