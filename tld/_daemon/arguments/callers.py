"""Finds arguments for a file's kernels in the tests and scripts of its project.

The likeliest of those are rehearsed in turn, until each kernel has been called. The result depends
on the project alone, and not on what has been checked before.
"""

import asyncio
import contextlib
import os
import re
import time
from dataclasses import dataclass, field, replace
from functools import partial

from tld._daemon.arguments import projects
from tld._daemon.arguments.projects import Projects
from tld._daemon.arguments.rehearsals import Rehearsal, Rehearsals
from tld._daemon.base.background import Background
from tld._daemon.base.files import Files
from tld._daemon.base.lru import Lru
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Client, Scope
from tld._daemon.base.source_files import SourceFiles
from tld._errors import UsageError
from tld._protocol import fingerprints
from tld._protocol.model import Position, RelatedSite, Specialization
from tld._protocol.rehearsal import AS_SCRIPT, ObservedCall, RehearsalGoal
from tld._source.discovery import SourceFile
from tld._source.usage import Definition, UsageGraph
from tld._store import atomic

_MOST_DRIVERS = 4  # that are tried for one kernel
_EDITORS_PATIENCE_SECONDS = 10  # between two surveys for an editor, unless a driver changes

_Routes = dict[str, dict[Definition, int]]  # kernel: its drivers, each with its distance


@dataclass
class FoundCalls:
    calls: dict[str, list[Specialization]] = field(default_factory=dict)
    tried: dict[str, list[RelatedSite]] = field(default_factory=dict)  # what came of each driver
    drivers: list[str] = field(default_factory=list)


@dataclass
class _ForEditors:
    survey: FoundCalls = field(default_factory=FoundCalls)
    task: asyncio.Task[None] | None = None
    began: float = 0.0
    state: object = None


class CallerSearch:
    def __init__(
        self,
        files: Files,
        sources: SourceFiles,
        rehearsals: Rehearsals,
        index: Projects,
        background: Background,
        scratch: str,
    ) -> None:
        self._files = files
        self._sources = sources
        self._rehearsals = rehearsals
        self._projects = index
        self._background = background
        self._folder = f"{scratch}/surveys"
        self._for_editors: Lru[str, _ForEditors] = Lru(256)

    async def of(self, scope: Scope, source: SourceFile, lacking: list[str]) -> FoundCalls:
        """An editor gets the last result at once, and is told through its inputs of a new one."""
        root = projects.root_of(scope, source.path)
        if not (lacking and root and scope.settings.rehearse and source.frontend == "tilelang"):
            return FoundCalls()
        if scope.in_editor:
            return self._latest(scope, root, source.path, lacking)
        return await self._survey(scope, root, source.path, lacking)

    async def _survey(self, scope: Scope, root: str, file: str, lacking: list[str]) -> FoundCalls:
        routes = await self._projects.ask(scope, root, partial(_routes, file, lacking))
        queues = {kernel: _likeliest(file, kernel, found) for kernel, found in routes.items()}
        survey = FoundCalls()
        while queues := {kernel: queue for kernel, queue in queues.items() if queue}:
            path = next(iter(queues.values()))[0]
            wanted = [kernel for kernel, queue in queues.items() if path in queue]
            goal = _goal(file, path, {kernel: routes[kernel] for kernel in wanted})
            found = Rehearsal()
            with contextlib.suppress(UsageError):  # it has just gone
                found = await self._rehearsals.of(
                    scope, await self._sources.read(scope, path), goal
                )
            survey.drivers.append(path)
            for kernel in wanted:
                queues[kernel].remove(path)
                survey.tried.setdefault(kernel, []).append(_outcome(path, kernel, goal, found))
            for kernel in queues:
                if _take(survey, kernel, [seen for seen in found.calls if seen.kernel == kernel]):
                    queues[kernel].clear()
        return survey

    def _latest(self, scope: Scope, root: str, file: str, lacking: list[str]) -> FoundCalls:
        known = self._for_editors.get(file) or _ForEditors()
        self._for_editors.put(file, known)
        drivers = {path: fingerprints.of_path(path) for path in known.survey.drivers}
        scope.note_inputs(drivers)
        stamp = f"{self._folder}/{fingerprints.key_of(file)}"
        os.makedirs(self._folder, exist_ok=True)
        self._files.read_as_input(stamp, scope.note_inputs)

        async def renew() -> None:
            on_disk = replace(
                scope,
                client=Client.COMMAND,
                overlays={},
                urgency=Urgency.BACKGROUND,
                note_inputs=lambda _: None,
            )
            earlier, known.survey = known.survey, await self._survey(on_disk, root, file, lacking)
            if known.survey != earlier:
                atomic.write(stamp, repr(known.survey).encode(errors="replace"))

        state = (drivers, lacking, scope.settings)
        is_old = time.monotonic() - known.began > _EDITORS_PATIENCE_SECONDS
        if state != known.state or (is_old and known.task and known.task.done()):
            if known.task:
                known.task.cancel()
            known.state, known.began = state, time.monotonic()
            known.task = self._background.start(renew())
        return known.survey


def _routes(file: str, kernels: list[str], usage: UsageGraph) -> _Routes:
    file = projects.as_walked(file, usage)
    return {
        name: usage.drivers_of(Definition(file, name.partition(".")[0])) or usage.namesakes_of(file)
        for name in kernels
    }


def _likeliest(file: str, kernel: str, drivers: dict[Definition, int]) -> list[str]:
    """Tests before benchmarks and scripts, then those with a like name, then the near ones."""
    words = _words(f"{os.path.basename(file)} {kernel}")

    def rank(driver: Definition) -> tuple[object, ...]:
        name = os.path.basename(driver.file)
        kind = 2 if driver.name == AS_SCRIPT else int("bench" in name)
        return kind, -len(words & _words(name)), drivers[driver], driver.file

    return list(dict.fromkeys(driver.file for driver in sorted(drivers, key=rank)))[:_MOST_DRIVERS]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower())) - {"py", "kernel"}


def _goal(file: str, driver: str, routes: _Routes) -> RehearsalGoal:
    kernels: dict[str, list[str]] = {}
    for kernel, drivers in routes.items():
        for test in sorted(found.name for found in drivers if found.file == driver):
            kernels.setdefault(test, []).append(kernel)
    return RehearsalGoal(os.path.realpath(file), kernels)


def _take(survey: FoundCalls, kernel: str, calls: list[ObservedCall]) -> bool:
    """Keep a driver's calls, and say whether they are so good that no other need run."""
    found = [seen.specialization for seen in calls if seen.specialization]
    conclusive = [seen.specialization for seen in calls if seen.is_conclusive]
    certain = [call for call in found if call in conclusive and not call.marks.may_be_wrong]
    if certain or (found and kernel not in survey.calls):
        survey.calls[kernel] = certain or found
    return bool(certain)


def _outcome(path: str, kernel: str, goal: RehearsalGoal, found: Rehearsal) -> RelatedSite:
    tests = [test for test, kernels in goal.kernels.items() if kernel in kernels]
    name = os.path.basename(path)
    for test in [*tests, AS_SCRIPT]:
        if stumble := found.failures.get(test):
            cause = stumble.message.partition("\n")[0]
            where = f"{name}::{test}" if test else name
            return RelatedSite(
                f"{where} stopped here: {cause}", position=stumble.position or Position(path, 1)
            )
    return RelatedSite(f"{name} ran, and did not call it", position=Position(path, 1))
