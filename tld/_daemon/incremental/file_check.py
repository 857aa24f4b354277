"""This module runs one check of one buffer, and reports each kernel's results as they come."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tld._daemon.base import source_files
from tld._daemon.base.files import Overlays
from tld._daemon.base.scope import Scope
from tld._daemon.diagnostics import locate
from tld._daemon.incremental import kernel_results
from tld._daemon.incremental.kernel_results import KernelMemory, KernelResults
from tld._daemon.incremental.watched_file import BuildTools
from tld._daemon.stages.outcome import BuildSpec, Outcome
from tld._errors import ToolchainFault, UsageError
from tld._protocol.benching import Sass
from tld._protocol.editing import Buffer, Checked, Checking, Code, Extent
from tld._protocol.jobs import Facts
from tld._protocol.model import Stage
from tld._source.discovery import KernelDef, SourceFile

# The wait for another keystroke is this share of the time that a lowering took lately.
_DEBOUNCE_SHARE = 0.1
_DEBOUNCE_SECONDS = (0.02, 0.3)
_HEAD_START_SECONDS = 3  # a kernel that hangs must not hold up the others


@dataclass(eq=False)
class OpenFile:
    """Holds a buffer, and what is kept of it from one check to the next."""

    buffer: Buffer
    scope: Scope | None = None  # None for a file without kernels, or one that the settings exclude
    source: SourceFile | None = None  # the text that was parsed last
    kernels: dict[str, KernelMemory] = field(default_factory=dict)
    edited_kernels: set[str] = field(default_factory=set)
    finished_kernels: set[str] = field(default_factory=set)  # an interrupted check skips these
    lowering_seconds: float = 0.0  # a running average


class Snapshot(NamedTuple):
    """Holds the editor's buffers as they were when a set of checks began."""

    overlays: Overlays
    digests: dict[str, str]
    edit_is_lowered: asyncio.Event  # the check that leads sets this, and the others wait for it


class FileCheck:
    """Builds a buffer's kernels, in a task that starts at once.

    If the check `leads`, its edited kernels are built before all else. `deliver` sends a message
    to the editor, and returns False instead if a newer check has replaced this one.
    """

    def __init__(
        self,
        tools: BuildTools,
        file: OpenFile,
        snapshot: Snapshot,
        leads: bool,
        deliver: Callable[["FileCheck", object], bool],
    ) -> None:
        assert file.scope is not None
        self.file = file
        self._tools = tools
        self._buffer = file.buffer
        self._scope = replace(file.scope, overlays=snapshot.overlays)
        self._snapshot = snapshot
        self._leads = leads
        self._deliver = deliver
        self._results: dict[str, KernelResults] = {}
        self._unreported: set[KernelResults] = set()
        self._group = asyncio.TaskGroup()
        self._is_cancelled = False
        self._task = asyncio.create_task(self._run())

    def cancel(self) -> None:
        self._is_cancelled = True
        self._task.cancel()

    async def _run(self) -> None:
        path, faults = self._buffer.path, []
        try:
            async with self._group:
                await self._check_kernels(await self._parse_and_debounce())
        except Exception as error:
            faults.append(locate.of_fault(path, error))
        finally:
            if self._leads:
                self._snapshot.edit_is_lowered.set()
        self._deliver(self, Checked(path, self._snapshot.digests[path], faults))

    async def _parse_and_debounce(self) -> SourceFile:
        """Parses the buffer while it waits for another keystroke."""
        file, buffer = self.file, self._buffer
        shortest, longest = _DEBOUNCE_SECONDS
        debounce = min(max(_DEBOUNCE_SHARE * file.lowering_seconds, shortest), longest)
        quiet_at = time.monotonic() + debounce
        source = file.source
        # `SourceFiles` is not used, since its cache would fill with the text of every keystroke.
        if source is None or source.data != buffer.data:
            source = file.source = await source_files.parse(self._scope, buffer.path, buffer.data)
        _note_edits(file, source)
        await asyncio.sleep(quiet_at - time.monotonic())
        return source

    async def _check_kernels(self, source: SourceFile) -> None:
        diagnostics = locate.of_file(source, self._scope, self._tools.files)
        extents = [Extent(k.name, k.line, k.first_line, k.end_line) for k in source.kernels]
        checking = Checking(source.path, source.digest, diagnostics, extents, source.parses)
        kernels = [k for k in source.kernels if k.name not in self.file.finished_kernels]
        if not self._deliver(self, checking) or not kernels:
            return
        self._tools.executor.warm(self._scope, source.frontend)
        self._results = {
            k.name: KernelResults(self.file.kernels[k.name], self._buffer.chosen.get(k.name))
            for k in kernels
        }
        first: list[KernelDef] = []
        if self._leads:
            first = [k for k in kernels if k.name in self.file.edited_kernels] or kernels
            self._group.create_task(self._build(source, first, leads=True))
        # Python 3.11's `wait_for` would swallow a cancellation that comes as the event is set.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEAD_START_SECONDS):
                await self._snapshot.edit_is_lowered.wait()
        others = [kernel for kernel in kernels if kernel not in first]
        self._group.create_task(self._build(source, others, leads=False))

    async def _build(self, source: SourceFile, kernels: list[KernelDef], leads: bool) -> None:
        started = time.monotonic()

        def observe(outcome: Outcome) -> None:
            results = self._results[outcome.kernel.name]
            results.outcomes[outcome] = None
            self._update(results)

        def on_lowered(outcomes: list[Outcome]) -> None:
            for kernel in kernels:
                results = self._results[kernel.name]
                results.complete([one for one in outcomes if one.kernel.name == kernel.name])
                self._update(results)
            if leads:
                self._snapshot.edit_is_lowered.set()
                if not all(one.was_stored or one.has_errors for one in outcomes):
                    seconds = time.monotonic() - started
                    self.file.lowering_seconds = (self.file.lowering_seconds + seconds) / 2

        spec = BuildSpec(source, kernels, Stage.LINK, dry_runs=True, finds_fixes=True)
        await self._tools.builder.build(self._scope, spec, observe, on_lowered)

    def _update(self, results: KernelResults) -> None:
        """Fetches the code of the specialization that is shown, and schedules a report."""
        if self._is_cancelled:
            return
        outcome = kernel_results.to_show(results)
        if outcome and outcome is not results.shown and outcome.is_past_lowering:
            results.shown, results.unsent_code, results.sass = outcome, None, None
            results.fetching.add(self._group.create_task(self._fetch_code(results, outcome)))
        shown = results.shown
        if self._buffer.wants_sass and shown and shown.library and shown is not results.sass_of:
            results.sass_of = shown
            results.fetching.add(self._group.create_task(self._fetch_sass(results, shown)))
        if results not in self._unreported:  # results that arrive together make one message
            self._unreported.add(results)
            self._group.create_task(self._report(results))

    async def _fetch_code(self, results: KernelResults, outcome: Outcome) -> None:
        unit, lowered = outcome.elaborated.unit, outcome.lowered
        code = unit and Code(unit.script)
        if unit and lowered:
            lowerings = self._tools.compilation.lowerings
            facts = await lowerings.facts(self._scope, outcome.toolchain, unit) or Facts()
            code = Code(
                unit.script, lowered.script, lowered.device_source, lowered.device_sites, facts
            )
        if outcome is results.shown:
            results.unsent_code = code
        self._update(results)

    async def _fetch_sass(self, results: KernelResults, outcome: Outcome) -> None:
        try:
            sass = await self._tools.machine_code.sass(self._scope, outcome)
        except (ToolchainFault, UsageError) as error:
            sass = Sass(f"// {error}".replace("\n", " "), [0])
        if outcome is results.shown:
            results.sass = sass
        self._update(results)

    async def _report(self, results: KernelResults) -> None:
        self._unreported.remove(results)
        if not results.outcomes:
            return
        plan = results.shown.plan if results.shown else None
        profile = self._tools.machine_code.profile(plan.key) if plan else None
        update = kernel_results.message(results, self._snapshot.digests, profile)
        if self._deliver(self, update):
            results.memory.code = results.unsent_code or results.memory.code
            results.unsent_code = None
            if results.is_finished:
                self.file.finished_kernels.add(update.kernel)


def _note_edits(file: OpenFile, source: SourceFile) -> None:
    """Works out which kernels an edit has changed.

    An edit outside all kernels is most likely for the sake of the kernel that was edited before.
    """
    if not source.parses:
        return
    file.kernels = {k.name: file.kernels.get(k.name) or KernelMemory() for k in source.kernels}
    edited = {k.name for k in source.kernels if file.kernels[k.name].text_digest != k.text_digest}
    file.edited_kernels = edited or file.edited_kernels
    for kernel in source.kernels:
        file.kernels[kernel.name].text_digest = kernel.text_digest
