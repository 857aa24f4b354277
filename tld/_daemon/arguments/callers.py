"""This module finds arguments for a file's kernels in the tests and scripts of its project.

A driver is a test or a script that may lead to a kernel. To get a few calls, the likeliest drivers
are rehearsed in turn, until each kernel has been called. To get all, every file of tests among the
drivers is rehearsed in full, which serves all the kernels that it reaches. The result depends on
the project alone, and not on what has been checked before.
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
from tld._protocol.model import Finding, Position, RelatedSite, Specialization
from tld._protocol.rehearsal import AS_SCRIPT, ObservedCall, RehearsalGoal
from tld._source import addresses
from tld._source.discovery import SourceFile
from tld._source.usage import Definition, UsageGraph
from tld._store import atomic

_MAX_DRIVERS = 4  # that are tried for one kernel
_EDITOR_REFRESH_SECONDS = 10  # between two searches for an editor, unless a driver changes

_DriversByKernel = dict[str, dict[Definition, int]]  # kernel: its drivers, each with its distance


@dataclass
class FoundCalls:
    """Holds, by kernel, the calls that drivers have made and what came of each driver."""

    calls: dict[str, list[Specialization]] = field(default_factory=dict)
    tried: dict[str, list[RelatedSite]] = field(default_factory=dict)
    drivers: list[str] = field(default_factory=list)  # the files that were rehearsed
    left_out: dict[str, list[Finding]] = field(default_factory=dict)  # if all calls were wanted
    # Also only then: why the tests that surely lead to the kernel have failed or been skipped
    failures: dict[str, list[Finding]] = field(default_factory=dict)


@dataclass
class _EditorSearch:
    """Holds one file's last result for editors, and the background task that renews it."""

    result: FoundCalls = field(default_factory=FoundCalls)
    task: asyncio.Task[None] | None = None
    began: float = 0.0
    state: object = None  # all that the task was started with; a change starts another


class CallerSearch:
    """Rehearses a project's drivers to find calls of kernels that have no arguments."""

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
        self._folder = f"{scratch}/callers"
        self._editor_searches: Lru[str, _EditorSearch] = Lru(256)

    async def of(self, scope: Scope, source: SourceFile, uncalled: list[str]) -> FoundCalls:
        """Returns a few of the calls that the project makes of these kernels of a file."""
        if not (uncalled and (root := _root_to_search(scope, source))):
            return FoundCalls()
        if scope.in_editor:
            return self._last_result(scope, root, source.path, uncalled)
        return await self._search(scope, root, source.path, uncalled)

    async def all_of(
        self, scope: Scope, source: SourceFile, kernels: list[str], uncalled: list[str]
    ) -> FoundCalls:
        """Returns all the calls that the project's tests make of these kernels of a file.

        Those tests must lead to a kernel through imports. Any other driver, which may merely have a
        name in common with it, is tried only for one in `uncalled` that no such test calls.
        """
        result = FoundCalls()
        if not (kernels and (root := _root_to_search(scope, source))):
            return result
        question = partial(_importers_by_kernel, source.path, kernels)
        importers_by_kernel = await self._projects.ask(scope, root, question)

        async def search(kernel: str, drivers: dict[Definition, int]) -> None:
            tests = sorted({driver.file for driver in drivers if _is_test(driver)})
            async with asyncio.TaskGroup() as group:
                running = {path: group.create_task(rehearse(path, drivers)) for path in tests}
            calls = []
            for path, task in running.items():
                found = task.result()
                calls += take(kernel, path, drivers, found)
                result.failures.setdefault(kernel, []).extend(
                    failure
                    for test, failure in found.failures.items()
                    if test == AS_SCRIPT or Definition(path, test) in drivers
                )
            if _keep_calls(result, kernel, calls) or kernel not in uncalled:
                return
            question = partial(_drivers_by_kernel, source.path, [kernel])
            drivers = (await self._projects.ask(scope, root, question))[kernel]
            others = {one: steps for one, steps in drivers.items() if one.file not in tests}
            for path in _likeliest(source.path, kernel, others):
                calls = take(kernel, path, drivers, await rehearse(path, drivers))
                if _keep_calls(result, kernel, calls):
                    return

        async def rehearse(path: str, drivers: dict[Definition, int]) -> Rehearsal:
            driver = await self._sources.read_if_there(scope, path)
            only_tests = Definition(path, AS_SCRIPT) not in drivers
            if driver is None:
                return Rehearsal()
            return await self._rehearsals.of(scope, driver, skips_top_level=only_tests)

        def take(
            kernel: str, path: str, drivers: dict[Definition, int], found: Rehearsal
        ) -> list[ObservedCall]:
            tests = sorted(driver.name for driver in drivers if driver.file == path)
            result.tried.setdefault(kernel, []).append(_describe_attempt(path, tests, found))
            result.left_out.setdefault(kernel, []).extend(cut_short_warnings(path, found, tests))
            return [call for call in found.calls_of(source.path) if call.kernel == kernel]

        async with asyncio.TaskGroup() as searches:
            for kernel, drivers in importers_by_kernel.items():
                searches.create_task(search(kernel, drivers))
        return result

    async def _search(self, scope: Scope, root: str, file: str, uncalled: list[str]) -> FoundCalls:
        drivers_by_kernel = await self._projects.ask(
            scope, root, partial(_drivers_by_kernel, file, uncalled)
        )
        queues = {
            kernel: _likeliest(file, kernel, found) for kernel, found in drivers_by_kernel.items()
        }
        result = FoundCalls()
        while queues := {kernel: queue for kernel, queue in queues.items() if queue}:
            path = next(iter(queues.values()))[0]
            wanted = [kernel for kernel, queue in queues.items() if path in queue]
            goal = _goal(file, path, {kernel: drivers_by_kernel[kernel] for kernel in wanted})
            found = Rehearsal()
            with contextlib.suppress(UsageError):  # the file has just been deleted
                found = await self._rehearsals.of(
                    scope, await self._sources.read(scope, path), goal
                )
            result.drivers.append(path)
            for kernel in wanted:
                queues[kernel].remove(path)
                tests = [test for test, kernels in goal.kernels.items() if kernel in kernels]
                result.tried.setdefault(kernel, []).append(_describe_attempt(path, tests, found))
            for kernel in queues:
                if _keep_calls(
                    result, kernel, [call for call in found.calls if call.kernel == kernel]
                ):
                    queues[kernel].clear()
        return result

    def _last_result(self, scope: Scope, root: str, file: str, uncalled: list[str]) -> FoundCalls:
        """Returns an editor the last result at once, and renews it in the background if it is old.

        A new result is written to a stamp file, which is among the editor's inputs and so causes a
        new check.
        """
        known = self._editor_searches.get(file) or _EditorSearch()
        self._editor_searches.put(file, known)
        drivers = {path: fingerprints.of_path(path) for path in known.result.drivers}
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
            earlier, known.result = known.result, await self._search(on_disk, root, file, uncalled)
            if known.result != earlier:
                atomic.write(stamp, repr(known.result).encode(errors="replace"))

        state = (drivers, uncalled, scope.settings)
        is_old = time.monotonic() - known.began > _EDITOR_REFRESH_SECONDS
        if state != known.state or (is_old and known.task and known.task.done()):
            if known.task:
                known.task.cancel()
            known.state, known.began = state, time.monotonic()
            known.task = self._background.start(renew())
        return known.result


def cut_short_warnings(
    path: str, found: Rehearsal, tests: list[str] | None = None
) -> list[Finding]:
    """Returns a warning for each of these tests of a file, or of all, that was cut short."""
    warnings = []
    for test, why in found.cut_short.items():
        if tests is None or test == AS_SCRIPT or test in tests:
            cause = why.message.partition("\n")[0]
            warnings.append(
                Finding(
                    "calls-left-out",
                    f"{_test_name(path, test)} was cut short, so any later calls that it makes "
                    f"are not checked: {cause}",
                    "warning",
                    position=why.position or Position(path, 1),
                    notes=[
                        "help: raise `timeout`, split it up, or state those calls in directives"
                    ],
                )
            )
    return warnings


def _root_to_search(scope: Scope, source: SourceFile) -> str | None:
    may_rehearse = scope.settings.rehearse and source.frontend == "tilelang"
    return projects.root_of(scope, source.path) if may_rehearse else None


def _is_test(driver: Definition) -> bool:
    return driver.name != AS_SCRIPT and "bench" not in os.path.basename(driver.file)


def _test_name(path: str, test: str) -> str:
    return f"{os.path.basename(path)}::{test}" if test else os.path.basename(path)


def _drivers_by_kernel(file: str, kernels: list[str], usage: UsageGraph) -> _DriversByKernel:
    """Returns the drivers that lead to each kernel, or else those named after the file."""
    file = projects.as_walked(file, usage)
    return {
        name: usage.drivers_of(Definition(file, name.partition(".")[0])) or usage.namesakes_of(file)
        for name in kernels
    }


def _importers_by_kernel(file: str, kernels: list[str], usage: UsageGraph) -> _DriversByKernel:
    """Returns the drivers that lead to each kernel by importing its package."""
    file = projects.as_walked(file, usage)
    module = addresses.module_of(file)
    package = f"{module.root}/{module.name.partition('.')[0]}/"
    return {
        name: usage.drivers_of(Definition(file, name.partition(".")[0]), package)
        for name in kernels
    }


def _likeliest(file: str, kernel: str, drivers: dict[Definition, int]) -> list[str]:
    """Returns the files to rehearse for a kernel, the likeliest first.

    Tests come before benchmarks, and those before scripts. Among equals, a name like the kernel's
    counts first, and then a short chain of calls.
    """
    words = _words(f"{os.path.basename(file)} {kernel}")

    def rank(driver: Definition) -> tuple[object, ...]:
        name = os.path.basename(driver.file)
        is_script = driver.name == AS_SCRIPT
        is_benchmark = not (is_script or _is_test(driver))
        shared_words, distance = len(words & _words(name)), drivers[driver]
        return is_script, is_benchmark, -shared_words, distance, driver.file

    return list(dict.fromkeys(driver.file for driver in sorted(drivers, key=rank)))[:_MAX_DRIVERS]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower())) - {"py", "kernel"}


def _goal(file: str, driver: str, drivers_by_kernel: _DriversByKernel) -> RehearsalGoal:
    """Returns which of a driver file's tests are to be run, and for which kernels."""
    kernels: dict[str, list[str]] = {}
    for kernel, drivers in drivers_by_kernel.items():
        for test in sorted(found.name for found in drivers if found.file == driver):
            kernels.setdefault(test, []).append(kernel)
    return RehearsalGoal(os.path.realpath(file), kernels)


def _keep_calls(result: FoundCalls, kernel: str, calls: list[ObservedCall]) -> bool:
    """Keeps a driver's calls, and returns whether they are so certain that no other need run."""
    found = [call.specialization for call in calls if call.specialization]
    conclusive = (call.specialization for call in calls if call.is_conclusive)
    certain = [call for call in conclusive if call and not call.marks.may_be_wrong]
    if certain or (found and kernel not in result.calls):
        result.calls[kernel] = certain or found
    return bool(certain)


def _describe_attempt(path: str, tests: list[str], found: Rehearsal) -> RelatedSite:
    """Says where a driver's tests stopped, or that they ran without calling the kernel."""
    name = os.path.basename(path)
    for test in [*tests, AS_SCRIPT]:
        if failure := found.failures.get(test):
            cause = failure.message.partition("\n")[0]
            where = _test_name(path, test)
            return RelatedSite(
                f"{where} stopped here: {cause}", position=failure.position or Position(path, 1)
            )
    return RelatedSite(f"{name} ran, and did not call it", position=Position(path, 1))
