"""Keeps one buffer's kernels checked."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from pathspec import GitIgnoreSpec

from tld._daemon.base.background import first_cause
from tld._daemon.base.files import Overlays
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.build import selection
from tld._daemon.build.builder import Order
from tld._daemon.diagnostics import locate
from tld._daemon.incremental.verdicts import KernelCheck, KernelMemory
from tld._daemon.incremental.watched_file import fault_diagnostic
from tld._daemon.stages.outcome import Outcome, Stage
from tld._errors import ToolchainFault, UsageError
from tld._protocol import fingerprints
from tld._protocol.editing import Buffer, Checked, Checking, Extent, files_of
from tld._settings import Settings
from tld._source.discovery import Kernel, SourceFile, may_hold_kernels, read_source

if TYPE_CHECKING:
    from tld._daemon.app import Daemon

# The wait for another keystroke is this share of the time that a lowering took lately.
_DEBOUNCE_SHARE = 0.1
_DEBOUNCE_SECONDS = (0.02, 0.3)
_HEAD_START_SECONDS = 3  # a kernel that hangs must not hold up the others
_EDITOR_SETTINGS = "the editor's settings"
_SETTINGS_WITH_PATHS = {"python", "exclude", "kernel", "records"}

_log = logging.getLogger(__name__)


class OpenFile:
    def __init__(
        self,
        daemon: "Daemon",
        buffer: Buffer,
        send: Callable[[object], None],
        on_inputs: Callable[["OpenFile"], None],
    ) -> None:
        self._daemon = daemon
        self._send = send
        self._on_inputs = on_inputs
        self.buffer = buffer
        self.folders: set[str] = set()  # where a change on disk may matter
        self.disturbed = False  # whether any file has changed since the check began
        self._basis: object = None
        self._settings: Settings | UsageError | None = None
        self._source: SourceFile | None = None
        self._inputs: dict[str, str] = {}
        self._unfinished = False
        self._task: asyncio.Task[None] | None = None
        self._memories: dict[str, KernelMemory] = {}
        self._done: set[str] = set()  # the kernels that this check is through with
        self._edited: set[str] = set()
        self._lowering_seconds = 0.0

    @property
    def is_run(self) -> bool:
        """False for a file without kernels, and for one that the settings exclude."""
        return self._settings is not None

    def depends_on(self, path: str) -> bool:
        return path in self._inputs or os.path.dirname(path) in self._inputs

    def refresh(self, overlays: Overlays) -> bool:
        """Say whether anything that matters has changed, and if so forget the last check."""
        settings = self._read_settings()
        recorded = settings and [
            each
            for each in self._daemon.records.of(self.buffer.path)
            if each.specialization.args_from == "recorded"
        ]
        basis = (self.buffer, repr(settings), recorded)
        if basis == self._basis and not self._daemon.files.changed(self._inputs, overlays):
            return False
        self.cancel()
        self._basis, self._settings, self._inputs, self._done = basis, settings, {}, set()
        self._unfinished = self.is_run
        if not self.is_run:
            self._memories.clear()
        return True

    def resume(
        self, overlays: Overlays, digests: dict[str, str], lowered: asyncio.Event, leads: bool
    ) -> None:
        """The file that `leads` sets `lowered`, and all other work waits for that."""
        self.cancel()
        if self._unfinished:
            self.disturbed = False
            self._task = asyncio.create_task(self._check(overlays, digests, lowered, leads))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    def _read_settings(self) -> Settings | UsageError | None:
        path, cwd = self.buffer.path, self.buffer.context.cwd
        if not path.endswith(".py") or not may_hold_kernels(self.buffer.data):
            return None
        folder = os.path.dirname(path)
        self.folders |= {folder, cwd}
        while folder.startswith(f"{cwd}/"):  # settings may appear at any level
            self.folders.add(folder := os.path.dirname(folder))
        try:
            settings = self._daemon.scopes.settings(path, cwd)
            stated = json.loads(self.buffer.settings)
            if settings.file:
                self.folders.add(settings.root)
            elif not _SETTINGS_WITH_PATHS.isdisjoint(stated):
                settings = Settings(cwd, _EDITOR_SETTINGS)
            settings = settings.updated(stated, _EDITOR_SETTINGS)
        except UsageError as error:
            return error
        excluded = GitIgnoreSpec.from_lines(settings.exclude)
        return None if excluded.match_file(os.path.relpath(path, settings.root)) else settings

    async def _check(
        self, overlays: Overlays, digests: dict[str, str], lowered: asyncio.Event, leads: bool
    ) -> None:
        path, faults = self.buffer.path, []
        try:
            if not isinstance(self._settings, Settings):
                self._memories.clear()
                self._send(Checking(path, digests[path], [], []))
                raise UsageError(str(self._settings))
            scope = Scope(self.buffer.context, self._settings, Urgency.EDIT, overlays, guesses=True)
            await self._check_kernels(scope, digests, lowered, leads)
        except Exception as error:
            cause = first_cause(error)
            if not isinstance(cause, UsageError | ToolchainFault):
                _log.error("checking %s failed", path, exc_info=error)
                cause = ToolchainFault(f"the daemon failed with {cause!r}; see `tld logs`")
            faults.append(fault_diagnostic(path, cause))
        finally:
            if leads:
                lowered.set()
        if self._task is asyncio.current_task():
            self._unfinished = False
            self._send(Checked(path, digests[path], faults))

    async def _check_kernels(
        self, scope: Scope, digests: dict[str, str], lowered: asyncio.Event, leads: bool
    ) -> None:
        shortest, longest = _DEBOUNCE_SECONDS
        debounce = min(max(_DEBOUNCE_SHARE * self._lowering_seconds, shortest), longest)
        quiet_at = time.monotonic() + debounce
        # Not through `Files`, whose cache would fill with the text after every keystroke.
        if self._source is None or self._source.data != self.buffer.data:
            self._source = read_source(self.buffer.path, self.buffer.data)
        source = self._source
        self._note_edits(source)
        await asyncio.sleep(quiet_at - time.monotonic())
        self._send(
            Checking(
                source.path,
                source.digest,
                locate.of_file(source, scope, self._daemon.files),
                [Extent(k.name, k.line, k.first_line, k.end_line) for k in source.kernels],
                selection.parses(source),
            )
        )
        left = [kernel for kernel in source.kernels if kernel.name not in self._done]
        if not left:
            return
        self._daemon.executor.warm(scope, source.frontend)
        first = ([k for k in left if k.name in self._edited] or left) if leads else []

        async def lead() -> None:
            started = time.monotonic()
            outcomes = await self._lower(scope, source, first, digests, group)
            if any(outcome.status == "checked" for outcome in outcomes):
                seconds = time.monotonic() - started
                self._lowering_seconds = (self._lowering_seconds + seconds) / 2
            lowered.set()

        async with asyncio.TaskGroup() as group:
            if first:
                group.create_task(lead())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(lowered.wait(), _HEAD_START_SECONDS)
            await self._lower(scope, source, [k for k in left if k not in first], digests, group)

    def _note_edits(self, source: SourceFile) -> None:
        """An edit outside all kernels is most likely for the sake of the one edited before."""
        if not selection.parses(source):
            return
        known = self._memories
        self._memories = {k.name: known.get(k.name) or KernelMemory() for k in source.kernels}
        edited = {k.name for k in source.kernels if self._memories[k.name].text != k.text_digest}
        self._edited = edited or self._edited
        for kernel in source.kernels:
            self._memories[kernel.name].text = kernel.text_digest

    async def _lower(
        self,
        scope: Scope,
        source: SourceFile,
        kernels: list[Kernel],
        digests: dict[str, str],
        group: asyncio.TaskGroup,
    ) -> list[Outcome]:
        """Returns when these are lowered. What comes after that goes on in `group`."""
        task = self._task

        def send(verdict: object) -> bool:
            if self._task is task:
                self._send(verdict)
            return self._task is task

        def learn(outcome: Outcome) -> None:
            if self._task is task:
                self._learn_inputs(outcome, scope)

        checks = {
            kernel.name: KernelCheck(
                self._daemon,
                scope,
                self._memories[kernel.name],
                self.buffer.chosen.get(kernel.name),
                digests,
                group,
                send,
                self._done.add,
            )
            for kernel in kernels
        }

        def observe(outcome: Outcome) -> None:
            learn(outcome)
            checks[outcome.kernel.name].observe(outcome)

        outcomes = await self._daemon.builder.build(
            scope, Order(source, kernels, Stage.LOWER), observe
        )
        for name, check in checks.items():
            check.conclude([each for each in outcomes if each.kernel.name == name])
        return outcomes

    def _learn_inputs(self, outcome: Outcome, scope: Scope) -> None:
        inputs = outcome.inputs
        # A worker that died has not said what it read, but its stack has.
        named = {path for each in outcome.diagnostics for path in files_of(each)}
        for path in named - inputs.keys() - {self.buffer.path}:
            if (data := self._daemon.files.read(path, scope.overlays)) is not None:
                inputs[path] = fingerprints.of_bytes(data)
        if new := inputs.keys() - self._inputs.keys():
            self._inputs = inputs | self._inputs
            folders = {os.path.dirname(path) for path in new}
            folders |= {path for path in new if fingerprints.LISTING in inputs[path]}
            # Installed packages rarely change, and the next check looks at them anyway.
            self.folders |= {
                each for each in folders if "-packages" not in each and not each.startswith("/dev")
            }
            self._on_inputs(self)
