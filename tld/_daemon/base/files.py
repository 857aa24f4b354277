"""The user's files as they are now. Every request looks for itself; none trusts the watcher."""

import os
import stat
from collections.abc import Callable, Mapping

from tld import _paths
from tld._daemon.base.lru import Lru
from tld._protocol import fingerprints

Overlays = Mapping[str, bytes]  # unsaved buffers, by real path
NoteInputs = Callable[[Mapping[str, str]], None]  # takes paths, each with its fingerprint


class Files:
    def __init__(self) -> None:
        self._contents: Lru[str, tuple[str, bytes, str]] = Lru(12 << 20)
        self.polled: set[str] = set()  # folders whose settings say that events cannot be trusted
        self._digests: Lru[str, tuple[str, str]] = Lru(50_000)

    def read(self, path: str, overlays: Overlays) -> bytes | None:
        """None if there is no such file, or none that can be read."""
        return self.read_with_fingerprint(path, overlays)[0]

    def read_as_input(self, path: str, note_inputs: NoteInputs) -> bytes | None:
        """As it is on disk."""
        data, fingerprint = self.read_with_fingerprint(path, {})
        note_inputs({path: fingerprint})
        return data

    def changed(self, fingerprinted: Mapping[str, str], overlays: Overlays) -> str | None:
        """The first of these paths that no longer has its fingerprint."""
        for path, known in fingerprinted.items():
            for aspect in known.split():
                if self.look(path, fingerprints.kind_of(aspect), overlays) != aspect:
                    return path
        return None

    def look(self, path: str, kind: str, overlays: Overlays) -> str:
        """As `fingerprints.look`, but it sees unsaved buffers, and hashes a file only once."""
        if kind != fingerprints.CONTENT:
            return fingerprints.look(path, kind)
        if (unsaved := _overlay(path, overlays)) is not None:
            return fingerprints.of_bytes(unsaved)
        if (status := _status_of_file(path)) is None:
            return fingerprints.ABSENT
        signature, known = fingerprints.of_status(status), self._digests.get(path)
        if known and known[0] == signature:
            return known[1]
        is_lasting = _is_lasting(path, status)
        fingerprint = fingerprints.look(path, kind)
        if is_lasting:
            self._digests.put(path, (signature, fingerprint))
        return fingerprint

    def read_with_fingerprint(self, path: str, overlays: Overlays) -> tuple[bytes | None, str]:
        if (unsaved := _overlay(path, overlays)) is not None:
            return unsaved, fingerprints.of_bytes(unsaved)
        if (status := _status_of_file(path)) is None:
            return None, fingerprints.ABSENT
        signature, known = fingerprints.of_status(status), self._contents.get(path)
        if known and known[0] == signature:
            return known[1:]
        is_lasting = _is_lasting(path, status)
        try:
            with open(path, "rb") as file:
                data = file.read()
        except OSError:
            return None, fingerprints.ABSENT
        fingerprint = fingerprints.of_bytes(data)
        if is_lasting:
            self._contents.put(path, (signature, data, fingerprint), len(data) + 512)
        return data, fingerprint


def _status_of_file(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _is_lasting(path: str, status: os.stat_result) -> bool:
    """Whether what is read now may be trusted for as long as the status stays the same."""
    return fingerprints.is_settled(status) and not _paths.is_virtual(path)


def _overlay(path: str, overlays: Overlays) -> bytes | None:
    if not overlays:
        return None
    return overlays[path] if path in overlays else overlays.get(os.path.realpath(path))
