"""This module keeps the paths of `tld serve` and `tld watch` built.

It only makes results ready early. Every request still checks its own inputs.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable

from tld import _paths
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Requester
from tld._daemon.diagnostics import locate
from tld._daemon.incremental.inputs import Changes, InputTracker
from tld._daemon.incremental.watched_file import BuildTools, WatchedFile
from tld._protocol import fingerprints
from tld._protocol.model import Context, Diagnostic
from tld._protocol.requests import Report
from tld._source import scan
from tld._source.addresses import Place

_EXCLUDING_FILES = ("/.gitignore", "/pyvenv.cfg")


class Workspace:
    """Keeps the kernels at one place built: a folder, a file or a single kernel."""

    def __init__(self, tools: BuildTools, context: Context, place: Place) -> None:
        self._tools = tools
        self._context = context
        self.place = place
        self.generation = 0
        self._names: dict[str, list[str | None]] = {}  # kernel file: the kernels wanted of it
        self._files: dict[str, WatchedFile] = {}
        self._fault: Diagnostic | None = None
        self._outdated: set[object] = set()
        self._is_looking = False
        self._changed = asyncio.Event()
        self._tracker: InputTracker[object] = InputTracker(tools.files)
        self._tracker.invalidate(None)
        self._task = asyncio.create_task(self._follow_changes())

    @property
    def settled(self) -> bool:
        """Tells whether every change that has been noticed is built."""
        is_building = any(file.is_busy for file in self._files.values())
        return self._task.done() or (
            self._tracker.is_quiet and not (self._is_looking or is_building)
        )

    def report(self) -> Report:
        files = [self._files[path] for path in sorted(self._files)]
        diagnostics = [diagnostic for file in files for diagnostic in file.diagnostics]
        diagnostics += filter(None, [self._fault])
        return Report([r for file in files for r in file.reports], locate.merged(diagnostics))

    async def changes(self) -> AsyncIterator[None]:
        """Yields now, and then whenever the report may have changed."""
        while True:
            changed = self._changed
            yield
            await changed.wait()

    async def catch_up(self) -> None:
        """Returns once what is on disk now is built, whether or not its events have arrived."""
        self._tracker.invalidate(None)
        while not self.settled:
            await self._changed.wait()

    def close(self) -> None:
        self._task.cancel()
        self._task.add_done_callback(lambda _: self._announce())
        self._tracker.close()
        for file in self._files.values():
            file.cancel()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _follow_changes(self) -> None:
        while True:
            try:
                changes = await self._tracker.changes()
                self._is_looking = True
                await self._apply(changes)
            except Exception as error:
                self._fault = locate.of_fault(self.place.path, error)
            self._is_looking = False
            self._announce()

    async def _apply(self, changes: Changes[object]) -> None:
        """Searches the tree again if need be, and rebuilds the new and the outdated files."""
        self._outdated |= changes.outdated
        if (
            changes.anywhere
            or self in changes.outdated
            or any(map(self._changes_file_list, changes.paths))
        ):
            await self._scan()
        if self._fault:
            return
        for path in self._files.keys() - self._names.keys():
            self._tracker.end(gone := self._files.pop(path))
            gone.cancel()
            self.generation += 1
        for path, names in self._names.items():
            file = self._files.get(path) or WatchedFile(self._tools, path, self._announce)
            self._files[path] = file
            is_retried = file.has_fault and changes.anywhere
            if file in self._outdated or names != file.names or is_retried:
                file.rebuild(self._requester(file), names)
                self.generation += 1
        self._outdated.clear()

    def _changes_file_list(self, path: str) -> bool:
        """Tells whether an event at this path may change which kernel files there are."""
        is_new = path.endswith(".py") and path not in self._names and scan.is_kernel_file(path)
        is_gone = path in self._names and not os.path.exists(path)
        is_link_to_folder = os.path.islink(path) and os.path.isdir(path)
        return is_new or is_gone or is_link_to_folder or path.endswith(_EXCLUDING_FILES)

    async def _scan(self) -> None:
        """Finds the kernel files at the workspace's place, and watches their folders."""
        root, requester = self.place.path, self._requester(self)
        folders, places = {os.path.dirname(root)}, [self.place]
        _note_links(requester, [root])
        if os.path.isdir(root):
            folders, places = await self._tools.selector.below(requester, root)
        _note_links(requester, folders)
        self._tracker.watch_tree(folders)
        self._names, self._fault = {}, None
        for path, name in dict.fromkeys(places):
            if os.path.isfile(path):
                self._names.setdefault(path, []).append(name)

    def _requester(self, work: object) -> Requester:
        return Requester(self._context, Urgency.BACKGROUND, note_inputs=self._tracker.begin(work))


def _note_links(requester: Requester, paths: Iterable[str]) -> None:
    """Notes the links on the way to these paths as inputs, so that moving one is noticed."""
    for path in paths:
        *links, end = _paths.deciding_entries(path)
        requester.note_inputs({link: fingerprints.look(link, fingerprints.LINK) for link in links})
        if links:
            requester.note_inputs({end: fingerprints.look(end, fingerprints.PRESENT)})


class Workspaces:
    """Holds the open workspaces. Those in `served` outlive the request that opened them."""

    def __init__(self, tools: BuildTools) -> None:
        self._tools = tools
        self.served: dict[Place, Workspace] = {}
        self._open: set[Workspace] = set()

    def open(self, context: Context, place: Place) -> Workspace:
        workspace = Workspace(self._tools, context, place)
        self._open.add(workspace)
        return workspace

    def release(self, workspace: Workspace) -> None:
        self._open.discard(workspace)
        workspace.close()

    def serve(self, context: Context, place: Place) -> None:
        """Keeps a place built for this client, in place of any client that served it before."""
        if place in self.served:
            self.release(self.served[place])
        self.served[place] = self.open(context, place)

    async def catch_up(self) -> None:
        await asyncio.gather(*(workspace.catch_up() for workspace in self._open))

    def close(self) -> None:
        for workspace in list(self._open):
            self.release(workspace)


def combined(workspaces: list[Workspace]) -> Report:
    """Returns one report for several workspaces."""
    reports = [workspace.report() for workspace in workspaces]
    return Report(
        [kernel for report in reports for kernel in report.kernels],
        locate.merged(diagnostic for report in reports for diagnostic in report.diagnostics),
    )
