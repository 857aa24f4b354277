"""This module says which pieces of work are out of date. Their owner decides when to redo them.

File events only tell where to look. A piece of work is out of date when a file that it has read no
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
_RELEASE_SECONDS = 2.0  # work that begins again mostly reads the same files again

Work = TypeVar("Work", bound=Hashable)


@dataclass(frozen=True)
class Changes(Generic[Work]):
    """Says what has happened since the tracker last looked."""

    outdated: set[Work]
    paths: set[str]  # where something has happened, be it an input or not
    anywhere: bool  # something may have happened elsewhere too


class InputTracker(Generic[Work]):
    """Records which files each piece of work has read, and watches the folders of those files."""

    def __init__(self, files: Files, with_installed: bool = False) -> None:
        """Makes a tracker, which by default does not watch the many installed packages."""
        self.overlays: Overlays = {}
        self._files = files
        self._with_installed = with_installed
        self._inputs: dict[Work, dict[str, str]] = {}
        self._begun_since_last_event: set[Work] = set()
        self._entries: dict[str, list[str]] = {}  # by input: the links and the file it leads to
        self._new_paths: set[str] = set()  # inputs whose entries are still to be found
        self._listed: set[str] = set()  # inputs that are folders, and whose contents count
        self._affected: dict[str, set[str]] = {}  # by entry: the inputs that lead through it
        self._folders: set[str] = set()
        self._release: asyncio.TimerHandle | None = None
        self._is_closed = False
        self._tree: set[str] = set()
        self._pending_paths: set[str | None] = set()
        self._wake = asyncio.Event()
        self._watcher = Watcher(self.invalidate)

    @property
    def is_quiet(self) -> bool:
        """Tells whether nothing has happened that `look` has yet to see."""
        return not self._wake.is_set()

    def begin(self, work: Work) -> NoteInputs:
        """Forgets what `work` has read, and returns the function to report its new inputs to."""
        inputs = self._inputs[work] = {}
        self._begun_since_last_event.add(work)
        self._release_later()

        def note(read: Mapping[str, str]) -> None:
            if self._inputs.get(work) is inputs:
                for path, fingerprint in read.items() - inputs.items():
                    self._note(work, path, fingerprint)

        return note

    def inputs_of(self, work: Work) -> dict[str, str]:
        return self._inputs[work]

    def end(self, work: Work) -> None:
        self._inputs.pop(work, None)
        self._begun_since_last_event.discard(work)
        self._release_later()

    def watch_tree(self, folders: set[str]) -> None:
        """Watches these folders too, and reports their events though no work has read them."""
        if folders != self._tree:
            self._tree = folders
            self._wake.set()

    def invalidate(self, path: str | None) -> None:
        """Makes the next `look` check the inputs at `path`, or all inputs if it is None."""
        self._begun_since_last_event.clear()
        self._pending_paths.add(path)
        self._wake.set()

    async def changes(self) -> Changes[Work]:
        """Waits until something has happened and has settled, then looks."""
        await self._wake.wait()
        await asyncio.sleep(_QUIET_SECONDS)
        return self.look()

    def look(self, anywhere: bool = False) -> Changes[Work]:
        """Checks the inputs that events have touched, or all of them with `anywhere`."""
        self._wake.clear()
        pending, self._pending_paths = self._pending_paths, set()
        paths = set(filter(None, pending))
        places = paths | set(map(os.path.dirname, paths))
        suspects = places.union(*(self._affected.get(place, ()) for place in places))
        # Folders may have come or gone, and links may lead elsewhere.
        self._new_paths |= (
            self._entries.keys() if None in pending else suspects & self._entries.keys()
        )
        is_rerouted = self._find_entries()
        if anywhere := self._watch() or anywhere or is_rerouted or None in pending:
            self._begun_since_last_event.clear()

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
        self._is_closed = True
        self._watcher.close()

    def _note(self, work: Work, path: str, fingerprint: str) -> None:
        if _paths.is_virtual(path):
            return
        inputs = self._inputs[work]
        inputs[path] = fingerprints.combined(inputs.get(path, ""), fingerprint)
        is_newly_listed = fingerprints.LISTING in fingerprint and path not in self._listed
        if is_newly_listed:
            self._listed.add(path)
        if is_newly_listed or path not in self._entries:
            self._entries[path] = []
            self._new_paths.add(path)
            self._wake.set()
        if work not in self._begun_since_last_event:  # it may have changed since a worker read it
            self._pending_paths.add(path)
            self._wake.set()

    def _find_entries(self) -> bool:
        """Follows the links on the new paths, and returns whether a known path has moved."""
        real_folder, is_rerouted = cache(os.path.realpath), False
        while self._new_paths:
            path = self._new_paths.pop()
            if not self._with_installed and _paths.is_installed(path):
                folder, name = os.path.split(path)  # a link may lead out of `site-packages`
                if _paths.is_installed(os.path.join(real_folder(folder), name)):
                    continue
            known, self._entries[path] = self._entries[path], _paths.deciding_entries(path)
            if known and known != self._entries[path]:
                is_rerouted = True
                self._release_later()
            self._index(path)
        return is_rerouted

    def _index(self, path: str) -> None:
        for entry in self._entries[path]:
            self._affected.setdefault(entry, set()).add(path)
            self._folders.add(os.path.dirname(entry))
        if path in self._listed:
            the_folder_itself = self._entries[path][-1:]
            self._folders.update(the_folder_itself)

    def _watch(self) -> bool:
        """Watches the folders that are needed now, and returns whether any is new."""
        folders, polled = self._folders | self._tree, self._files.polled
        must_poll = not folders.isdisjoint([*polled, *map(os.path.realpath, polled)])
        return self._watcher.watch(folders, must_poll)

    def _release_later(self) -> None:
        if self._release:
            self._release.cancel()
        self._release = asyncio.get_running_loop().call_later(
            _RELEASE_SECONDS, self._release_unused
        )

    def _release_unused(self) -> None:
        """Stops watching for the files that no work reads any more."""
        used = {path for inputs in self._inputs.values() for path in inputs}
        self._entries = {path: found for path, found in self._entries.items() if path in used}
        self._new_paths &= used
        self._listed &= used
        self._affected, self._folders = {}, set()
        for path in self._entries:
            self._index(path)
        if not self._is_closed and self._watch():
            self.invalidate(None)
