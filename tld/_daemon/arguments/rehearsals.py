"""Runs rehearsals, and remembers what they saw for as long as the calling code stays the same.

One that is cut short may have missed calls, so it is never stored. Only an editor uses it again,
for a while, since it cannot wait for a time-out after every keystroke.
"""

import asyncio
import os
import time
from collections import Counter
from functools import partial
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
from tld._protocol.model import Finding
from tld._protocol.rehearsal import ObservedCall, RehearsalGoal
from tld._source import outline
from tld._source.discovery import SourceFile, may_hold_kernels
from tld._store.records import RecordedCall

_OF_THE_TERMINAL = ("COLUMNS", "LINES", "TERM", "PYTEST_CURRENT_TEST")
_CUT_SHORT_SECONDS = 600  # how long an editor uses a rehearsal that was cut short


class Rehearsal(NamedTuple):
    calls: list[ObservedCall] = []
    inputs: Inputs = Inputs()
    failures: dict[str, Finding] = {}  # by test
    anchors: list[int] = []  # of the text that the calls' origins refer to
    outlines: dict[str, str] = {}  # the digests of the inputs that hold kernels
    texts: dict[str, str] = {}  # the digest of each file in which a call failed

    def calls_of(self, file: str) -> list[RecordedCall]:
        """List the calls of a file's kernels, under whichever name the script imported it."""
        real = os.path.realpath(file)
        names = {name for name in {s.file for s in self.calls} if os.path.realpath(name) == real}
        return [
            RecordedCall(seen.kernel, seen.specialization)
            for seen in self.calls
            if seen.file in names and seen.specialization
        ]


class Rehearsals:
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
        return scope.settings.rehearse and source.frontend == "tilelang" and source.outline.drives

    async def known(
        self, scope: Scope, source: SourceFile, goal: RehearsalGoal | None = None
    ) -> Rehearsal | None:
        """What can be said without a rehearsal."""
        if not self.applies(scope, source):
            return Rehearsal()
        toolchain, program, key = await self._setting(scope, source, goal)
        stored = self._cache.get("rehearsal", key, Rehearsal)
        if scope.in_editor and (last := self._cut_short.get(key)) and time.monotonic() < last[1]:
            stored = last[0]
        if stored is None or (fresh := await self._if_fresh(stored, scope, program)) is None:
            return None
        placed = _placed(fresh, source)
        if await self._is_mended(placed, scope, toolchain, source):
            return None
        scope.note_inputs(placed.inputs.files)
        return placed

    async def of(
        self, scope: Scope, source: SourceFile, goal: RehearsalGoal | None = None
    ) -> Rehearsal:
        found = await self.known(scope, source, goal)
        if found is None:
            toolchain, program, key = await self._setting(scope, source, goal)

            async def run(flight: Flight[Rehearsal]) -> Rehearsal:
                self._counters["rehearsals"] += 1
                progress = await self._script_runs.run(
                    scope, toolchain, program, goal, flight.ticket
                )
                inputs = _worth_rehearsing_for(progress, source.path)
                result = Rehearsal(list(progress.calls.values()), inputs, progress.failures)
                result = await self._with_digests(result, scope, source)
                if progress.has_died or progress.inputs.unkeyed == access_log.MACHINE_FAILED:
                    self._cut_short.put(key, (result, time.monotonic() + _CUT_SHORT_SECONDS))
                else:
                    self._cut_short.drop(key)
                    self._cache.put("rehearsal", key, result)
                return result

            flight = fingerprints.key_of(key, dict(scope.overlays), scope.context)
            found = _placed(await self._flights.join(flight, scope.urgency, run), source)
            scope.note_inputs(found.inputs.files)
        return found

    async def _setting(
        self, scope: Scope, source: SourceFile, goal: RehearsalGoal | None
    ) -> tuple[Toolchain, Program, str]:
        toolchain = await self._executor.toolchain(scope, source.frontend)
        program = await program_for(scope, source)
        key = fingerprints.key_of(
            toolchain.info.python_identity,
            [program.file, source.outline.digest, program.module, program.search_path],
            [program.default_target, scope.settings.timeout, program.unconfined, goal],
        )
        return toolchain, program, key

    async def _with_digests(self, found: Rehearsal, scope: Scope, source: SourceFile) -> Rehearsal:
        outlines, texts = {}, {}
        for path, fingerprint in found.inputs.files.items():
            if path.endswith(".py") and fingerprint.startswith(fingerprints.CONTENT):
                data = self._files.read(path, scope.overlays) or b""
                has_insides = may_hold_kernels(data) or b".macro" in data
                other = await self._sources.read_if_there(scope, path) if has_insides else None
                if other and fingerprints.CONTENT + other.digest == fingerprint:
                    outlines[path] = other.outline.digest
        for path in {seen.file for seen in found.calls if seen.state != "done"}:
            if failed := await self._text_of(path, scope, source):
                texts[path] = failed.digest
        return found._replace(anchors=source.outline.anchors, outlines=outlines, texts=texts)

    async def _if_fresh(
        self, stored: Rehearsal, scope: Scope, program: Program
    ) -> Rehearsal | None:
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

    async def _is_mended(
        self, stored: Rehearsal, scope: Scope, toolchain: Toolchain, source: SourceFile
    ) -> bool:
        """Whether a kernel that failed works now, so that a rehearsal would get further."""
        attempts = []
        for seen in stored.calls:
            if seen.state != "done" and seen.specialization:
                now = await self._text_of(seen.file, scope, source)
                if now and now.digest != stored.texts.get(seen.file):
                    task = Task(seen.kernel, seen.specialization)
                    now = source if seen.specialization.marks.replay else now
                    attempts.append(
                        partial(self._elaborations.elaborate, scope, toolchain, now, task)
                    )
        results = await asyncio.gather(*(attempt() for attempt in attempts))
        return any(result.unit for result in results)

    async def _text_of(self, path: str, scope: Scope, script: SourceFile) -> SourceFile | None:
        return script if path == script.path else await self._sources.read_if_there(scope, path)


def _worth_rehearsing_for(progress: RehearsalProgress, script: str) -> Inputs:
    """A rehearsal is slow and only proposes arguments, so a mere doubt does not repeat it."""
    inputs, called = progress.inputs, {seen.file for seen in progress.calls.values()}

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
        is_glance = is_neighbour and known.startswith((fingerprints.STAT, fingerprints.LINK))
        return path != script and not is_glance and not _paths.is_virtual(path)

    surroundings = {k: v for k, v in inputs.surroundings.items() if k in ("cwd", "device")}
    files = fingerprints.without_times(inputs.files)
    files = {path: known for path, known in files.items() if matters(path, known)}
    environ = {k: v for k, v in inputs.environ.items() if k not in _OF_THE_TERMINAL}
    return inputs._replace(files=files, environ=environ, surroundings=surroundings, unkeyed="")


def _placed(found: Rehearsal, source: SourceFile) -> Rehearsal:
    """With its positions moved to where their statements are now."""

    def follow(seen: ObservedCall) -> ObservedCall:
        if seen.specialization is None or (origin := seen.specialization.args_at) is None:
            return seen
        line = outline.moved(origin.line, found.anchors, source.outline.anchors)
        moved = seen.specialization._replace(args_at=origin._replace(line=line))
        return seen._replace(specialization=moved)

    def moved(stumble: Finding) -> Finding:
        if (at := stumble.position) is None or at.file != source.path:
            return stumble
        line = outline.moved(at.line, found.anchors, source.outline.anchors)
        return stumble._replace(position=at._replace(line=line, column=0))

    failures = {test: moved(stumble) for test, stumble in found.failures.items()}
    calls = list(map(follow, found.calls))
    return found._replace(calls=calls, failures=failures, anchors=source.outline.anchors)
