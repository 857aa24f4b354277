"""Runs rehearsals, and remembers what they saw for as long as the calling code stays the same."""

import asyncio
import logging
import os
from collections import Counter
from functools import partial
from typing import NamedTuple

from tld import _paths
from tld._daemon.base.files import Files
from tld._daemon.base.scheduler import Flight, Flights, Ticket
from tld._daemon.base.scope import Scope
from tld._daemon.base.source_files import SourceFiles
from tld._daemon.caching.cache import Cache
from tld._daemon.diagnostics import crashes
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied
from tld._daemon.stages.elaborations import Elaborations, program_for
from tld._daemon.stages.freshness import is_fresh
from tld._protocol import fingerprints
from tld._protocol.jobs import Inputs, Program, Task
from tld._protocol.model import Finding
from tld._protocol.rehearsal import Rehearse, Rehearsed, Seen
from tld._source import outline
from tld._source.discovery import SourceFile
from tld._store.records import Records, Remembered

FORMAT = 1
_ATTEMPTS = 3  # each without the kernels that ended the earlier ones

_log = logging.getLogger(__name__)


class Rehearsal(NamedTuple):
    calls: list[Seen] = []
    inputs: Inputs = Inputs()
    stumble: Finding | None = None
    anchors: list[int] = []  # of the text that the calls' origins refer to
    outlines: dict[str, str] = {}  # the digests of the inputs that hold kernels
    texts: dict[str, str] = {}  # the digest of each file in which a call failed

    def calls_of(self, file: str) -> list[Remembered]:
        return [
            Remembered(seen.kernel, seen.specialization)
            for seen in self.calls
            if seen.file == file and seen.specialization
        ]


class Rehearsals:
    def __init__(
        self,
        files: Files,
        sources: SourceFiles,
        records: Records,
        cache: Cache,
        executor: Executor,
        elaborations: Elaborations,
        counters: Counter[str],
    ) -> None:
        self._files = files
        self._sources = sources
        self._records = records
        self._cache = cache
        self._executor = executor
        self._elaborations = elaborations
        self._counters = counters
        self._flights = Flights()

    def applies(self, scope: Scope, source: SourceFile) -> bool:
        return scope.settings.rehearse and source.frontend == "tilelang" and source.outline.drives

    async def known(self, scope: Scope, source: SourceFile) -> Rehearsal | None:
        """What can be said without a rehearsal."""
        if not self.applies(scope, source):
            return Rehearsal()
        toolchain, program, key = await self._setting(scope, source)
        stored = self._cache.get("rehearsal", key, Rehearsal)
        if stored is None or (fresh := await self._if_fresh(stored, scope, program)) is None:
            return None
        placed = _placed(fresh, source)
        if await self._is_mended(placed, scope, toolchain, source):
            return None
        scope.note_inputs(placed.inputs.files)
        return placed

    async def of(self, scope: Scope, source: SourceFile) -> Rehearsal:
        found = await self.known(scope, source)
        if found is None:
            toolchain, program, key = await self._setting(scope, source)

            async def run(flight: Flight[Rehearsal]) -> Rehearsal:
                result = await self._run(scope, toolchain, program, flight.ticket)
                result = await self._with_digests(result, scope, source)
                self._cache.put("rehearsal", key, result)
                return result

            flight = fingerprints.key_of(key, dict(scope.overlays), scope.context)
            found = _placed(await self._flights.join(flight, scope.urgency, run), source)
            scope.note_inputs(found.inputs.files)
            if not scope.in_editor:
                await self.remember_for_others(source.path, found)
        return found

    async def remember_for_others(self, script: str, found: Rehearsal) -> None:
        """Keep a script's calls of other files' kernels with those files, in place of its last."""
        for file in {seen.file for seen in found.calls} - {script}:
            if new := found.calls_of(file):
                await self._records.update(file, partial(_replaced, script, new))

    async def _setting(self, scope: Scope, source: SourceFile) -> tuple[Toolchain, Program, str]:
        toolchain = await self._executor.toolchain(scope, source.frontend)
        program = await program_for(scope, source)
        key = fingerprints.key_of(
            FORMAT,
            toolchain.info.python_identity,
            [program.file, source.outline.digest, program.module, program.search_path],
            [program.default_target, scope.settings.timeout, program.unconfined],
        )
        return toolchain, program, key

    async def _run(
        self, scope: Scope, toolchain: Toolchain, program: Program, ticket: Ticket
    ) -> Rehearsal:
        self._counters["rehearsals"] += 1
        calls: dict[int, Seen] = {}
        news, fatal = Rehearsed(Inputs()), list[str]()

        def receive(result: object) -> None:
            nonlocal news
            if isinstance(result, Seen):
                calls[result.number] = result._replace(file=os.path.realpath(result.file))
                running.pop(result.number, None)
                if result.state == "running":
                    running[result.number] = f"{result.file}:{result.kernel}"
            elif isinstance(result, Rehearsed):
                news = result

        for _ in range(_ATTEMPTS):
            running: dict[int, str] = {}
            try:
                job = Rehearse(program, fatal)
                await self._executor.run(scope, toolchain, job, ticket, receive)
                break
            except JobDied as death:
                _log.info("the rehearsal of %s ended with status %d", program.file, death.status)
                if not running:
                    why = crashes.finding_for(death, "running the file", scope, toolchain)
                    read = news.inputs._replace(files=death.inputs.files | news.inputs.files)
                    news = Rehearsed(read, why)
                    break
                fatal = [*fatal, running.popitem()[1]]
        news.inputs.files.pop(program.file, None)  # its outline is in the key
        return Rehearsal(list(calls.values()), _worth_rehearsing_for(news.inputs), news.stumble)

    async def _with_digests(self, found: Rehearsal, scope: Scope, source: SourceFile) -> Rehearsal:
        outlines, texts = {}, {}
        for path, fingerprint in found.inputs.files.items():
            if path.endswith(".py") and fingerprint.startswith(fingerprints.CONTENT):
                other = await self._sources.read_if_there(scope, path)
                if other and other.kernels and fingerprints.CONTENT + other.digest == fingerprint:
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
        return stored._replace(inputs=inputs) if is_fresh(inputs, program, self._files) else None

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
                    attempts.append(
                        partial(self._elaborations.elaborate, scope, toolchain, now, task)
                    )
        results = await asyncio.gather(*(attempt() for attempt in attempts))
        return any(result.unit for result in results)

    async def _text_of(self, path: str, scope: Scope, script: SourceFile) -> SourceFile | None:
        return script if path == script.path else await self._sources.read_if_there(scope, path)


def _worth_rehearsing_for(inputs: Inputs) -> Inputs:
    """A rehearsal is slow and only proposes arguments, so a mere doubt does not repeat it."""
    surroundings = {k: v for k, v in inputs.surroundings.items() if k in ("cwd", "device")}
    files = fingerprints.without_times(inputs.files)
    files = {path: known for path, known in files.items() if not _paths.is_virtual(path)}
    return inputs._replace(files=files, surroundings=surroundings, unkeyed="")


def is_from(remembered: Remembered, script: str) -> bool:
    found = remembered.specialization
    return found.args_from == "rehearsal" and bool(found.origin and found.origin.file == script)


def _replaced(script: str, new: list[Remembered], old: list[Remembered]) -> list[Remembered]:
    return [call for call in old if not is_from(call, script)] + new


def _placed(found: Rehearsal, source: SourceFile) -> Rehearsal:
    """With its positions moved to where their statements are now."""

    def follow(seen: Seen) -> Seen:
        if seen.specialization is None or (origin := seen.specialization.origin) is None:
            return seen
        line = outline.moved(origin.line, found.anchors, source.outline.anchors)
        moved = seen.specialization._replace(origin=origin._replace(line=line))
        return seen._replace(specialization=moved)

    stumble = found.stumble
    if stumble and (at := stumble.position) and at.file == source.path:
        line = outline.moved(at.line, found.anchors, source.outline.anchors)
        stumble = stumble._replace(position=at._replace(line=line, column=0))
    calls = list(map(follow, found.calls))
    return found._replace(calls=calls, stumble=stumble, anchors=source.outline.anchors)
