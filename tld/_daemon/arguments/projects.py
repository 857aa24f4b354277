"""This module indexes the Python files of the project around a kernel, and what each one uses."""

import asyncio
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tld import _paths
from tld._daemon.base.lru import Lru
from tld._daemon.base.scheduler import SingleFlight
from tld._daemon.base.scope import Scope
from tld._protocol import fingerprints
from tld._settings import Settings
from tld._source import addresses, scan
from tld._source.discovery import MAX_FILE_BYTES
from tld._source.usage import ModuleText, UsageGraph

_MAX_FILES = 20_000

Answer = TypeVar("Answer")


def root_of(scope: Scope, path: str) -> str | None:
    """Returns the root of a file's project.

    An installed file has none, nor has one that lies directly in a home folder or a temporary one.
    """
    if _paths.is_installed(path):
        return None
    cwd, folder = os.path.realpath(scope.context.cwd), addresses.module_of(path).root
    environ = scope.context.environ
    too_wide = {"/", "/tmp", environ.get("HOME"), environ.get("TMPDIR")}
    roots = [addresses.project_of(path), cwd if _paths.is_within(path, cwd) else None, folder]
    return next((root for root in roots if root and root not in too_wide), None)


def as_walked(file: str, usage: UsageGraph) -> str:
    """Returns the name under which the project has a file that may be reached through a link."""
    return file if file in usage.modules else os.path.realpath(file)


class _Project:
    def __init__(self, root: str) -> None:
        self.usage = UsageGraph({})
        self._root = root
        self._statuses: dict[str, str] = {}

    def refresh(self, settings: Settings) -> None:
        """Reads the files that have changed, and rebuilds the usage graph if there are any."""
        found = (path for _, paths in scan.walk(self._root, settings) for path in paths)
        modules, statuses = {}, {}
        for path in itertools.islice(found, _MAX_FILES):
            try:
                status = os.stat(path)
                if fingerprints.is_settled(status):
                    statuses[path] = fingerprints.of_status(status)
                if path in statuses and statuses[path] == self._statuses.get(path):
                    modules[path] = self.usage.modules[path]
                elif os.path.isfile(path):
                    with open(path, "rb") as file:
                        modules[path] = ModuleText(path, file.read(MAX_FILE_BYTES))
            except OSError:
                statuses.pop(path, None)
        self._statuses = {path: status for path, status in statuses.items() if path in modules}
        if modules != self.usage.modules:
            self.usage = UsageGraph(modules)


class Projects:
    """Keeps the usage graphs of the latest projects, and works on them in a thread."""

    def __init__(self) -> None:
        self._projects: Lru[str, _Project] = Lru(4)
        self._flights = SingleFlight()
        self._thread = ThreadPoolExecutor(1)  # more would only take turns with the event loop

    async def ask(
        self, scope: Scope, root: str, question: Callable[[UsageGraph], Answer]
    ) -> Answer:
        """Brings a project's usage graph up to date with the disk, and calls `question` on it."""
        project = self._projects.get(root) or _Project(root)
        self._projects.put(root, project)

        def refresh(_: object) -> "asyncio.Future[None]":
            return self._in_thread(lambda: project.refresh(scope.settings))

        walk = (root, f"walked without {scope.settings.exclude}")
        if scope.verified is None or walk not in scope.verified or not project.usage.modules:
            await self._flights.join(repr(walk), scope.urgency, refresh)
        if scope.verified is not None:
            scope.verified.add(walk)
        return await self._in_thread(lambda: question(project.usage))

    def _in_thread(self, work: Callable[[], Answer]) -> "asyncio.Future[Answer]":
        return asyncio.get_running_loop().run_in_executor(self._thread, work)
