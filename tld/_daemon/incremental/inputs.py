"""Says which pieces of work are out of date. When to do them again is for their owner to say.

Events only tell where to look. A piece of work is out of date when a file that it has read no
longer has its fingerprint.
"""

import asyncio
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Generic, TypeVar

from tld import _paths
from tld._daemon.base.files import Files, NoteInputs, Overlays
from tld._daemon.incremental.watcher import Watcher
from tld._protocol import fingerprints

_QUIET_SECONDS = 0.01  # one save is several events

Work = TypeVar("Work", bound=Hashable)


@dataclass(frozen=True)
class Changes(Generic[Work]):
    outdated: set[Work]
    paths: set[str]  # where something has happened, be it an input or not
    anywhere: bool  # something may have happened elsewhere too


class InputTracker(Generic[Work]):
    def __init__(self, files: Files, with_installed: bool = False) -> None:
        """Installed packages are many and rarely change, so by default they are not watched."""
        self.overlays: Overlays = {}
        self._files = files
        self._with_installed = with_installed
        self._inputs: dict[Work, dict[str, str]] = {}
        self._undisturbed: set[Work] = set()  # nothing has happened since these began
        self._known_paths: set[str] = set()
        self._new_paths: set[str] = set()
        self._affected: dict[str, set[str]] = {}  # the path of an event: the inputs behind it
        self._folders: set[str] = set()
        self._tree: set[str] = set()
        self._doubts: set[str | None] = set()
        self._wake = asyncio.Event()
        self._watcher = Watcher(self.doubt)

    @property
    def is_quiet(self) -> bool:
        return not self._wake.is_set()

    def begin(self, work: Work) -> NoteInputs:
        """Forget what `work` has read, and return what it is to report to from now on."""
        inputs = self._inputs[work] = {}
        self._undisturbed.add(work)

        def note(read: Mapping[str, str]) -> None:
            if self._inputs.get(work) is inputs:
                for path, fingerprint in read.items() - inputs.items():
                    self._note(work, path, fingerprint)

        return note

    def inputs_of(self, work: Work) -> dict[str, str]:
        return self._inputs[work]

    def end(self, work: Work) -> None:
        self._inputs.pop(work, None)
        self._undisturbed.discard(work)

    def watch_tree(self, folders: set[str]) -> None:
        """Report what happens in these too."""
        if folders != self._tree:
            self._tree = folders
            self._wake.set()

    def doubt(self, path: str | None) -> None:
        """Something may have happened at `path`, or with None, anywhere."""
        self._undisturbed.clear()
        self._doubts.add(path)
        self._wake.set()

    async def changes(self) -> Changes[Work]:
        await self._wake.wait()
        await asyncio.sleep(_QUIET_SECONDS)
        return self.look()

    def look(self, anywhere: bool = False) -> Changes[Work]:
        self._wake.clear()
        doubts, self._doubts = self._doubts, set()
        if None in doubts:  # folders may have come or gone
            self._new_paths |= self._known_paths
        while self._new_paths:
            self._index(self._new_paths.pop())
        folders = self._folders | self._tree
        is_new_watch = self._watcher.watch(folders, not self._files.polled.isdisjoint(folders))
        paths = set(filter(None, doubts))
        if anywhere := anywhere or is_new_watch or None in doubts:
            self._undisturbed.clear()
        suspects = paths | set(map(os.path.dirname, paths))
        suspects.update(*(self._affected.get(path, ()) for path in paths))

        @cache
        def has_changed(path: str, fingerprint: str) -> bool:
            return self._files.changed({path: fingerprint}, self.overlays) is not None

        outdated = {
            work
            for work, inputs in self._inputs.items()
            if any(
                has_changed(p, inputs[p])
                for p in (inputs if anywhere else suspects & inputs.keys())
            )
        }
        return Changes(outdated, paths, anywhere)

    def close(self) -> None:
        self._watcher.close()

    def _note(self, work: Work, path: str, fingerprint: str) -> None:
        if _paths.is_virtual(path):
            return
        inputs = self._inputs[work]
        inputs[path] = fingerprints.combined(inputs.get(path, ""), fingerprint)
        if fingerprints.LISTING in fingerprint and self._is_watched(path):
            self._folders.add(path)
            self._wake.set()
        if path not in self._known_paths:
            self._known_paths.add(path)
            self._new_paths.add(path)
            self._wake.set()
        if work not in self._undisturbed:  # it may have changed since a worker read it
            self._doubts.add(path)
            self._wake.set()

    def _index(self, path: str) -> None:
        """Watch its folder, or the nearest that exists, and those of what a link leads to."""
        if not self._is_watched(path):
            return
        for spelling in {os.path.abspath(path), os.path.realpath(path)}:
            while not os.path.isdir(os.path.dirname(spelling)):
                spelling = os.path.dirname(spelling)
            self._affected.setdefault(spelling, set()).add(path)
            self._folders.add(os.path.dirname(spelling))

    def _is_watched(self, path: str) -> bool:
        return self._with_installed or not _paths.is_installed(path)
