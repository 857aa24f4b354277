"""Keeps one buffer's kernels checked."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from pathspec import GitIgnoreSpec

from tld import _paths
from tld._daemon.base import source_files
from tld._daemon.base.files import NoteInputs, Overlays
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Requester, Scope, Scopes
from tld._daemon.diagnostics import locate
from tld._daemon.incremental.verdicts import KernelCheck, KernelMemory
from tld._daemon.incremental.watched_file import BuildTools
from tld._daemon.stages.outcome import BuildSpec, Outcome
from tld._errors import UsageError
from tld._protocol.editing import Buffer, Checked, Checking, Extent, Working
from tld._protocol.model import Stage
from tld._source.discovery import KernelDef, SourceFile, may_hold_kernels

# The wait for another keystroke is this share of the time that a lowering took lately.
_DEBOUNCE_SHARE = 0.1
_DEBOUNCE_SECONDS = (0.02, 0.3)
_HEAD_START_SECONDS = 3  # a kernel that hangs must not hold up the others


class OpenFile:
    def __init__(self, tools: BuildTools, buffer: Buffer, send: Callable[[object], None]) -> None:
        self._tools = tools
        self._send = send
        self.buffer = buffer
        self._scope: Scope | UsageError | None = None
        self._source: SourceFile | None = None
        self._unfinished = False
        self._task: asyncio.Task[None] | None = None
        self._memories: dict[str, KernelMemory] = {}
        self._done: set[str] = set()  # the kernels that this check is through with
        self._edited: set[str] = set()
        self._lowering_seconds = 0.0
        self._inputs: set[str] = set()

    @property
    def is_run(self) -> bool:
        """False for a file without kernels, and for one that the settings exclude."""
        return self._scope is not None

    def start_over(self, scopes: Scopes, note_inputs: NoteInputs) -> None:
        """Forget the last check. `resume` begins the next."""

        def note(read: Mapping[str, str]) -> None:
            inputs.update(read)
            note_inputs(read)

        self.cancel()
        inputs = self._inputs = set()
        try:
            self._scope = self._make_scope(scopes, note)
        except UsageError as error:
            self._scope = error
        self._done, self._unfinished = set(), self.is_run
        if not isinstance(self._scope, Scope):
            self._memories.clear()

    def resume(
        self, overlays: Overlays, digests: dict[str, str], lowered: asyncio.Event, leads: bool
    ) -> None:
        """The file that `leads` sets `lowered`, and all other work waits for that."""
        self.cancel()
        if self._unfinished:
            self._task = asyncio.create_task(self._check(overlays, digests, lowered, leads))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    def _make_scope(self, scopes: Scopes, note_inputs: NoteInputs) -> Scope | None:
        path = self.buffer.path
        if not path.endswith(".py") or not may_hold_kernels(self.buffer.data):
            return None
        requester = Requester(
            self.buffer.context,
            Urgency.EDIT,
            guesses=True,
            overrides=json.loads(self.buffer.settings),
            overrides_from="the editor's settings",
            note_inputs=note_inputs,
            note_job=lambda job: self._send(Working(path, job)),
        )
        scope = scopes.at(path, requester)
        excluded = GitIgnoreSpec.from_lines(scope.settings.exclude)
        return None if excluded.match_file(os.path.relpath(path, scope.settings.root)) else scope

    async def _check(
        self, overlays: Overlays, digests: dict[str, str], lowered: asyncio.Event, leads: bool
    ) -> None:
        path, faults = self.buffer.path, []
        try:
            if not isinstance(self._scope, Scope):
                self._send(Checking(path, digests[path], [], []))
                raise UsageError(str(self._scope))
            scope = replace(self._scope, overlays=overlays)
            await self._check_kernels(scope, digests, lowered, leads)
        except Exception as error:
            faults.append(locate.of_fault(path, error))
        finally:
            if leads:
                lowered.set()
        if self._task is asyncio.current_task():
            self._unfinished = False
            own = [
                one
                for one in self._inputs
                if not (_paths.is_installed(one) or _paths.is_virtual(one))
            ]
            self._send(Checked(path, digests[path], faults, own))

    async def _check_kernels(
        self, scope: Scope, digests: dict[str, str], lowered: asyncio.Event, leads: bool
    ) -> None:
        shortest, longest = _DEBOUNCE_SECONDS
        debounce = min(max(_DEBOUNCE_SHARE * self._lowering_seconds, shortest), longest)
        quiet_at = time.monotonic() + debounce
        # Not through `SourceFiles`, whose cache would fill with the text after every keystroke.
        if self._source is None or self._source.data != self.buffer.data:
            self._source = await source_files.parse(scope, self.buffer.path, self.buffer.data)
        source = self._source
        self._note_edits(source)
        await asyncio.sleep(quiet_at - time.monotonic())
        self._send(
            Checking(
                source.path,
                source.digest,
                locate.of_file(source, scope, self._tools.files),
                [Extent(k.name, k.line, k.first_line, k.end_line) for k in source.kernels],
                source.parses,
            )
        )
        left = [kernel for kernel in source.kernels if kernel.name not in self._done]
        if not left:
            return
        self._tools.executor.warm(scope, source.frontend)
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
        if not source.parses:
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
        kernels: list[KernelDef],
        digests: dict[str, str],
        group: asyncio.TaskGroup,
    ) -> list[Outcome]:
        """Returns when these are lowered. What comes after that goes on in `group`."""
        task = self._task

        def send(verdict: object) -> bool:
            if self._task is task:
                self._send(verdict)
            return self._task is task

        checks = {
            kernel.name: KernelCheck(
                tools=self._tools,
                scope=scope,
                memory=self._memories[kernel.name],
                chosen=self.buffer.chosen.get(kernel.name),
                wants_sass=self.buffer.wants_sass,
                digests=digests,
                group=group,
                send=send,
                on_done=self._done.add,
            )
            for kernel in kernels
        }

        def observe(outcome: Outcome) -> None:
            checks[outcome.kernel.name].observe(outcome)

        outcomes = await self._tools.builder.build(
            scope, BuildSpec(source, kernels, Stage.LOWER), observe
        )
        for name, check in checks.items():
            check.conclude([outcome for outcome in outcomes if outcome.kernel.name == name])
        return outcomes
