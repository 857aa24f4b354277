"""Watched paths. The watcher makes things early; it does not make them right."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.build import selection
from tld._daemon.diagnostics import locate
from tld._daemon.incremental.watched_file import TrackedFile, fault_diagnostic
from tld._daemon.incremental.watcher import Watcher
from tld._errors import ToolchainFault, UsageError
from tld._protocol import fingerprints
from tld._protocol.model import Context, Diagnostic
from tld._protocol.requests import Report
from tld._source import scan
from tld._source.addresses import Place

if TYPE_CHECKING:
    from tld._daemon.app import Daemon

_QUIET_SECONDS = 0.01  # one save is several events
_SHAPES_THE_TREE = ("/.gitignore", "/pyvenv.cfg", ".toml")  # settings and records files


class Workspace:
    """Keeps the kernels at one place built."""

    def __init__(self, daemon: "Daemon", context: Context, place: Place) -> None:
        self._daemon = daemon
        self._context = context
        self.place = place
        self.generation = 0
        self._names: dict[str, set[str | None]] = {}  # kernel file: the kernels wanted of it
        self._python_files: dict[str, tuple[str, bool]] = {}  # stat signature, holds kernels
        self._folders: set[str] = set()
        self._tracked: dict[str, TrackedFile] = {}
        self._faults: dict[str, Diagnostic] = {}
        self._dirty: set[str | None] = {None}
        self._wake = asyncio.Event()
        self._changed = asyncio.Event()
        self._looking = True
        self._inputs_grew = False
        self._watcher = Watcher(self.notice)
        self._task = asyncio.create_task(self._keep_up())

    @property
    def settled(self) -> bool:
        busy = (each.task and not each.task.done() for each in self._tracked.values())
        pending = self._dirty or self._looking or self._inputs_grew or any(busy)
        return self._task.done() or not pending

    def report(self) -> Report:
        tracked = [self._tracked[path] for path in sorted(self._tracked)]
        diagnostics = [*self._faults.values(), *(d for each in tracked for d in each.diagnostics)]
        return Report([r for each in tracked for r in each.reports], locate.merged(diagnostics))

    def notice(self, path: str | None) -> None:
        """Something may have happened at `path`, or with None, anywhere."""
        self._dirty.add(path)
        self._wake.set()

    async def changes(self) -> AsyncIterator[None]:
        """Yields now, and then whenever the report may have changed."""
        while True:
            changed = self._changed
            yield
            await changed.wait()

    async def catch_up(self) -> None:
        """Return once what is on disk now is built, whether or not its events have arrived."""
        self.notice(None)
        while not self.settled:
            await self._changed.wait()

    def close(self) -> None:
        self._task.cancel()
        self._task.add_done_callback(lambda _: self._announce())
        self._watcher.close()
        for tracked in self._tracked.values():
            tracked.cancel()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _on_progress(self) -> None:
        self._inputs_grew = True
        self._wake.set()
        self._announce()

    async def _keep_up(self) -> None:
        while True:
            dirty, self._dirty, self._looking = self._dirty, set(), True
            self._inputs_grew = False
            self._wake.clear()
            try:
                await self._look(dirty)
            except (UsageError, ToolchainFault) as error:
                self._faults[self.place.path] = fault_diagnostic(self.place.path, error)
            self._looking = False
            if self._watcher.watch(self._folders_to_watch()):
                self.notice(None)
            self._announce()
            await self._wake.wait()
            await asyncio.sleep(_QUIET_SECONDS)

    async def _look(self, dirty: set[str | None]) -> None:
        paths = {path for path in dirty if path}
        everything = None in dirty or any(map(self._shapes_the_tree, paths))
        if everything:
            self._folders.add(
                self.place.path
                if os.path.isdir(self.place.path)
                else os.path.dirname(self.place.path)
            )
            await self._scan(self._scope(self.place.path))
            self._faults.clear()
        for path in self._tracked.keys() - self._names.keys():
            self._tracked.pop(path).cancel()
            self.generation += 1
        for path in self._names:
            tracked = self._tracked.get(path)
            touched = (
                everything or path in paths or not tracked or not paths.isdisjoint(tracked.inputs)
            )
            if touched or (tracked and tracked.missed_a_change()):
                self._refresh(path)

    def _shapes_the_tree(self, path: str) -> bool:
        is_new = path.endswith(".py") and path not in self._names and selection.is_kernel_file(path)
        is_gone = path in self._names and not os.path.exists(path)
        return is_new or is_gone or path.endswith(_SHAPES_THE_TREE)

    def _refresh(self, path: str) -> None:
        tracked = self._tracked.setdefault(path, TrackedFile(self._daemon, path, self._on_progress))
        try:
            self.generation += tracked.refresh(self._scope(path), self._names[path])
            self._faults.pop(path, None)
        except UsageError as error:
            self._tracked.pop(path).cancel()
            self._faults[path] = fault_diagnostic(path, error)

    async def _scan(self, scope: Scope) -> None:
        root, places = self.place.path, [self.place]
        if os.path.isdir(root):
            self._folders, places = await asyncio.to_thread(self._walk, scope)
            if scope.settings.root == root:
                places += [
                    place for place, _ in await self._daemon.specializations.stated_places(scope)
                ]
        self._folders.add(scope.settings.root)
        self._names = {}
        for path, name in places:
            if os.path.isfile(path):
                self._names.setdefault(path, set()).add(name)

    def _walk(self, scope: Scope) -> tuple[set[str], list[Place]]:
        folders, files = set(), {}
        for folder, paths in scan.walk(self.place.path, scope.settings):
            folders.add(folder)
            for path in paths:
                signature, known = fingerprints.of_path(path), self._python_files.get(path)
                files[path] = (
                    known
                    if known and known[0] == signature
                    else (signature, selection.is_kernel_file(path))
                )
        self._python_files = files
        return folders, [
            Place(os.path.realpath(path), None) for path, (_, holds) in files.items() if holds
        ]

    def _folders_to_watch(self) -> set[str]:
        paths = {path for each in self._tracked.values() for path in (each.path, *each.inputs)}
        # Installed packages rarely change, and requests check them anyway.
        outside = {os.path.dirname(path) for path in paths}
        return self._folders | {
            each for each in outside if "-packages" not in each and not each.startswith("/dev")
        }

    def _scope(self, path: str) -> Scope:
        return self._daemon.scopes.at(path, self._context, Urgency.BACKGROUND)


class Workspaces:
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon
        self.served: dict[Place, Workspace] = {}
        self._open: set[Workspace] = set()

    def open(self, context: Context, place: Place) -> Workspace:
        workspace = Workspace(self._daemon, context, place)
        self._open.add(workspace)
        return workspace

    def release(self, workspace: Workspace) -> None:
        self._open.discard(workspace)
        workspace.close()

    def serve(self, context: Context, place: Place) -> None:
        """Serving a place again takes on the new client's surroundings."""
        if place in self.served:
            self.release(self.served[place])
        self.served[place] = self.open(context, place)

    def notice(self, path: str) -> None:
        """For a change that no event announces, as when a specialization is recorded."""
        for workspace in self._open:
            workspace.notice(path)

    async def catch_up(self) -> None:
        await asyncio.gather(*(workspace.catch_up() for workspace in self._open))

    def close(self) -> None:
        for workspace in list(self._open):
            self.release(workspace)


def combined(workspaces: list[Workspace]) -> Report:
    reports = [workspace.report() for workspace in workspaces]
    return Report(
        [kernel for report in reports for kernel in report.kernels],
        locate.merged(each for report in reports for each in report.diagnostics),
    )
