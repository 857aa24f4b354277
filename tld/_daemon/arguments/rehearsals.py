"""This module runs rehearsals, and stores what they saw while the calling code stays the same.

A rehearsal runs a script or its tests on a pretend GPU, to learn the arguments of its kernel calls.
A file's *outline* is a summary of its code outside kernels and macros.

A rehearsal that is cut short may have missed calls, so it is never stored. Only an editor uses it
again, for a while, since it cannot wait for a time-out after every keystroke.
"""

import asyncio
import os
import time
from collections import Counter
from typing import NamedTuple

from tld import _paths
from tld._daemon.arguments.script_runs import RehearsalProgress, ScriptRuns
from tld._daemon.base.files import Files
from tld._daemon.base.lru import Lru
from tld._daemon.base.scheduler import Flight, SingleFlight
from tld._daemon.base.scope import Scope
from tld._daemon.base.source_files import SourceFiles
from tld._daemon.caching.cache import Cache
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.stages.elaborations import Elaborations, program_for
from tld._daemon.stages.freshness import is_fresh
from tld._protocol import access_log, fingerprints
from tld._protocol.jobs import Inputs, Program, Task
from tld._protocol.model import Finding, Specialization
from tld._protocol.rehearsal import ObservedCall, RehearsalGoal, ScriptRun
from tld._source import outline
from tld._source.discovery import SourceFile, may_hold_kernels

_TERMINAL_VARIABLES = ("COLUMNS", "LINES", "TERM", "PYTEST_CURRENT_TEST")
_CUT_SHORT_SECONDS = 600  # how long an editor uses a rehearsal that was cut short


class Rehearsal(NamedTuple):
    """Holds the kernel calls that a file made, and the inputs on which those calls depend."""

    calls: list[ObservedCall] = []
    inputs: Inputs = Inputs()
    failures: dict[str, Finding] = {}  # by test
    anchors: list[int] = []  # the outline's line numbers, by which positions follow an edit
    outlines: dict[str, str] = {}  # by path, the outline's digest of each input that holds kernels
    texts: dict[str, str] = {}  # by path, the digest of each file whose kernel failed or launched
    # By test, where and why a limit or a crash ended it. `AS_SCRIPT` stands for the whole file.
    cut_short: dict[str, Finding] = {}

    @property
    def has_faults(self) -> bool:
        """Tells whether some call has launched its kernel wrongly."""
        return any(call.specialization and call.specialization.marks.faults for call in self.calls)

    def calls_of(self, file: str) -> list[ObservedCall]:
        """Lists the calls of a file's kernels, under whichever name the script imported it."""
        real = os.path.realpath(file)
        names = {name for name in {s.file for s in self.calls} if os.path.realpath(name) == real}
        return [call for call in self.calls if call.file in names and call.specialization]


class Rehearsals:
    """Gives a file's rehearsal, from the store or from a new run."""

    def __init__(
        self,
        files: Files,
        sources: SourceFiles,
        cache: Cache,
        executor: Executor,
        elaborations: Elaborations,
        counters: Counter[str],
    ) -> None:
        self._files = files
        self._sources = sources
        self._cache = cache
        self._executor = executor
        self._elaborations = elaborations
        self._counters = counters
        self._flights = SingleFlight()
        self._script_runs = ScriptRuns(executor)
        self._cut_short: Lru[str, tuple[Rehearsal, float]] = Lru(64)  # each with its expiry

    def applies(self, scope: Scope, source: SourceFile) -> bool:
        """Tells whether a file has code to rehearse, and the settings allow that."""
        return scope.settings.rehearse and source.frontend == "tilelang" and source.outline.drives

    async def known(self, scope: Scope, source: SourceFile) -> Rehearsal | None:
        """Returns the stored rehearsal if it still holds, or None if the file must be run."""
        return await self._known(scope, source, ScriptRun(source.path, most_calls=scope.most_calls))

    async def of(
        self,
        scope: Scope,
        source: SourceFile,
        goal: RehearsalGoal | None = None,
        skips_top_level: bool = False,
    ) -> Rehearsal:
        """Returns a file's rehearsal, and runs the file if no stored one holds.

        A command looks each one up only once, since many kernel files share a file of tests.
        `goal` limits the run to finding a few calls of some kernels. With `skips_top_level`, the
        file's tests are run, but it is not run as a script.
        """
        run = ScriptRun(source.path, goal, [], scope.most_calls, skips_top_level)
        if (seen := scope.rehearsed) is None:
            return await self._known_or_new(scope, source, run)
        key = repr((id(seen), run, scope.recorded_target, scope.settings.file))

        async def look_up(_: object) -> None:
            seen[key] = await self._known_or_new(scope, source, run)

        if key not in seen:
            await self._flights.join(key, scope.urgency, look_up)
        found: Rehearsal = seen[key]
        return found

    async def _known(self, scope: Scope, source: SourceFile, run: ScriptRun) -> Rehearsal | None:
        if not self.applies(scope, source):
            return Rehearsal()
        toolchain, program, key = await self._job_and_key(scope, source, run)
        stored = self._cache.get("rehearsal", key, Rehearsal)
        if scope.in_editor and (cut_short := self._cut_short.get(key)):
            partial_result, expiry = cut_short
            if time.monotonic() < expiry:
                stored = partial_result
        if stored is None or (fresh := await self._if_fresh(stored, scope, program)) is None:
            return None
        placed = _with_current_lines(fresh, source)
        if await self._is_outdated(placed, scope, toolchain, source):
            return None
        scope.note_inputs(placed.inputs.files)
        return placed

    async def _known_or_new(self, scope: Scope, source: SourceFile, run: ScriptRun) -> Rehearsal:
        found = await self._known(scope, source, run)
        if found is None:
            toolchain, program, key = await self._job_and_key(scope, source, run)

            async def rehearse(flight: Flight[Rehearsal]) -> Rehearsal:
                self._counters["rehearsals"] += 1
                progress = await self._script_runs.run(
                    scope, toolchain, program, run, flight.ticket
                )
                inputs = _relevant_inputs(progress, source.path)
                result = Rehearsal(list(progress.calls.values()), inputs, progress.failures)
                result = result._replace(cut_short=progress.cut_short)
                result = await self._with_digests(result, scope, source)
                if progress.has_died or progress.inputs.unkeyed == access_log.MACHINE_FAILED:
                    self._cut_short.put(key, (result, time.monotonic() + _CUT_SHORT_SECONDS))
                else:
                    self._cut_short.drop(key)
                    self._cache.put("rehearsal", key, result)
                return result

            flight = fingerprints.key_of(key, dict(scope.overlays), scope.context)
            found = _with_current_lines(
                await self._flights.join(flight, scope.urgency, rehearse), source
            )
            scope.note_inputs(found.inputs.files)
        return found

    async def _job_and_key(
        self, scope: Scope, source: SourceFile, run: ScriptRun
    ) -> tuple[Toolchain, Program, str]:
        """Returns what a rehearsal is run with, and the key under which it is stored.

        The key has the file's outline and not its text, so an edit inside a kernel keeps the
        rehearsal. It has `timeout` as stated, or None, so that a new limit ends an editor's use of
        a rehearsal that the old limit cut short.
        """
        toolchain = await self._executor.toolchain(scope, source.frontend)
        program = await program_for(scope, source)
        key = fingerprints.key_of(
            toolchain.info.python_identity,
            [program.file, source.outline.digest, program.module, program.search_path],
            [program.default_target, scope.settings.timeout, program.unconfined, run],
        )
        return toolchain, program, key

    async def _with_digests(self, found: Rehearsal, scope: Scope, source: SourceFile) -> Rehearsal:
        """Adds the digests by which `_if_fresh` and `_is_outdated` later judge a rehearsal."""
        outlines, texts = {}, {}
        # A fault may be mended inside any kernel, as where one's output is the next one's input.
        forgivable = {} if found.has_faults else found.inputs.files
        for path, fingerprint in forgivable.items():
            if path.endswith(".py") and fingerprint.startswith(fingerprints.CONTENT):
                data = self._files.read(path, scope.overlays) or b""
                has_kernel_code = may_hold_kernels(data) or b".macro" in data
                other = await self._sources.read_if_there(scope, path) if has_kernel_code else None
                if other and fingerprints.CONTENT + other.digest == fingerprint:
                    outlines[path] = other.outline.digest
        for path in {call.file for call in found.calls if call.state != "done" or call.interface}:
            if failed := await self._text_of(path, scope, source):
                texts[path] = failed.digest
        if found.has_faults:
            texts[source.path] = source.digest
        return found._replace(anchors=source.outline.anchors, outlines=outlines, texts=texts)

    async def _if_fresh(
        self, stored: Rehearsal, scope: Scope, program: Program
    ) -> Rehearsal | None:
        """Returns the rehearsal if its inputs are unchanged, but for edits inside kernels."""
        files = dict(stored.inputs.files)
        for path, digest in stored.outlines.items():
            other = await self._sources.read_if_there(scope, path)
            if other and other.outline.digest == digest:
                files[path] = fingerprints.CONTENT + other.digest
        inputs = stored.inputs._replace(files=files)
        return (
            stored._replace(inputs=inputs)
            if is_fresh(inputs, program, self._files, scope.verified)
            else None
        )

    async def _is_outdated(
        self, stored: Rehearsal, scope: Scope, toolchain: Toolchain, source: SourceFile
    ) -> bool:
        """Tells whether an edit inside a kernel would change how the rehearsal goes.

        It does if a kernel that failed works now, if one that was launched takes other tensors, or
        if a launch was at fault. For an editor, a change of tensors is ignored, to save time.
        """
        if stored.has_faults and stored.texts.get(source.path) != source.digest:
            return True
        edited = {}
        for path, digest in stored.texts.items():
            if (now := await self._text_of(path, scope, source)) and now.digest != digest:
                edited[path] = now

        async def has_changed(call: ObservedCall, specialization: Specialization) -> bool:
            text = source if specialization.marks.replay else edited[call.file]
            task = Task(call.kernel, specialization)
            result = await self._elaborations.elaborate(scope, toolchain, text, task)
            is_alike = call.state == "done" and result.interface == call.interface
            return result.unit is not None and not is_alike

        attempts = [
            has_changed(call, call.specialization)
            for call in stored.calls
            if call.file in edited and call.specialization
            if call.state != "done" or (call.interface and not scope.in_editor)
        ]
        return any(await asyncio.gather(*attempts))

    async def _text_of(self, path: str, scope: Scope, script: SourceFile) -> SourceFile | None:
        return script if path == script.path else await self._sources.read_if_there(scope, path)


def _relevant_inputs(progress: RehearsalProgress, script: str) -> Inputs:
    """Keeps only the inputs whose change is likely to change which kernels are called.

    A rehearsal is slow and only proposes arguments, so it is not repeated for every possible cause.
    """
    inputs, called = progress.inputs, {call.file for call in progress.calls.values()}

    def matters(path: str, known: str) -> bool:
        if known == fingerprints.ABSENT and path.endswith((".so", ".pyc")):
            return False
        # An upgrade shows in the listing of `site-packages`, or in a package's first file.
        if (packages := _paths.installation_of(path)) and path not in called:
            below = os.path.relpath(path, packages).removesuffix("/__init__.py")
            return "/" not in below and not below.endswith("-info")
        # pytest looks at all that lies on the way to a test. The script's outline is in the key.
        if known.startswith(fingerprints.LISTING):
            return not _paths.is_within(script, path)
        is_neighbour = _paths.is_within(script, os.path.dirname(path))
        is_status_only = is_neighbour and known.startswith((fingerprints.STAT, fingerprints.LINK))
        return path != script and not is_status_only and not _paths.is_virtual(path)

    surroundings = {k: v for k, v in inputs.surroundings.items() if k in ("cwd", "device")}
    files = fingerprints.without_times(inputs.files)
    files = {path: known for path, known in files.items() if matters(path, known)}
    environ = {k: v for k, v in inputs.environ.items() if k not in _TERMINAL_VARIABLES}
    return inputs._replace(files=files, environ=environ, surroundings=surroundings, unkeyed="")


def _with_current_lines(found: Rehearsal, source: SourceFile) -> Rehearsal:
    """Moves a rehearsal's positions to where their statements are in the present text."""

    def follow(call: ObservedCall) -> ObservedCall:
        if call.specialization is None or (args_at := call.specialization.args_at) is None:
            return call
        line = outline.moved(args_at.line, found.anchors, source.outline.anchors)
        moved = call.specialization._replace(args_at=args_at._replace(line=line))
        return call._replace(specialization=moved)

    def moved(failure: Finding) -> Finding:
        if (at := failure.position) is None or at.file != source.path:
            return failure
        line = outline.moved(at.line, found.anchors, source.outline.anchors)
        return failure._replace(position=at._replace(line=line, column=0))

    failures = {test: moved(failure) for test, failure in found.failures.items()}
    calls = list(map(follow, found.calls))
    cut_short = {test: moved(failure) for test, failure in found.cut_short.items()}
    return found._replace(
        calls=calls, failures=failures, cut_short=cut_short, anchors=source.outline.anchors
    )
