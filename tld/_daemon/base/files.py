"""This module reads the user's files as they are now. No request relies on the watcher."""

import os
import stat
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tld import _paths
from tld._daemon.base.lru import Lru
from tld._protocol import fingerprints

Overlays = Mapping[str, bytes]  # unsaved buffers, by real path
NoteInputs = Callable[[Mapping[str, str]], None]  # takes paths, each with its fingerprint


class _Remembered(NamedTuple):
    signature: str  # of the file's status when it was read
    fingerprint: str
    data: bytes = b""


class Files:
    """Reads and fingerprints files, and remembers both while a file's status stays the same."""

    def __init__(self) -> None:
        self._contents: Lru[str, _Remembered] = Lru(12 << 20)
        self.polled: set[str] = set()  # folders whose settings say that events cannot be trusted
        self._digests: Lru[str, _Remembered] = Lru(50_000)

    def read(self, path: str, overlays: Overlays) -> bytes | None:
        """Returns a file's unsaved text or its contents, or None if it cannot be read."""
        return self.read_with_fingerprint(path, overlays)[0]

    def read_as_input(self, path: str, note_inputs: NoteInputs) -> bytes | None:
        """Reads a file from disk, and reports its fingerprint to `note_inputs`."""
        data, fingerprint = self.read_with_fingerprint(path, {})
        note_inputs({path: fingerprint})
        return data

    def changed(self, fingerprinted: Mapping[str, str], overlays: Overlays) -> str | None:
        """Returns the first of these paths that no longer has its fingerprint, if any."""
        for path, known in fingerprinted.items():
            for aspect in known.split():
                if self.look(path, fingerprints.kind_of(aspect), overlays) != aspect:
                    return path
        return None

    def look(self, path: str, kind: str, overlays: Overlays) -> str:
        """Does what `fingerprints.look` does, but sees overlays and hashes a file only once."""
        if kind != fingerprints.CONTENT:
            return fingerprints.look(path, kind)
        if (unsaved := _overlay(path, overlays)) is not None:
            return fingerprints.of_bytes(unsaved)
        if (status := _status_of_file(path)) is None:
            return fingerprints.ABSENT
        signature, known = fingerprints.of_status(status), self._digests.get(path)
        if known and known.signature == signature:
            return known.fingerprint
        is_lasting = _is_lasting(path, status)
        fingerprint = fingerprints.look(path, kind)
        if is_lasting:
            self._digests.put(path, _Remembered(signature, fingerprint))
        return fingerprint

    def read_with_fingerprint(self, path: str, overlays: Overlays) -> tuple[bytes | None, str]:
        """Returns what `read` returns, with the fingerprint of exactly those bytes."""
        if (unsaved := _overlay(path, overlays)) is not None:
            return unsaved, fingerprints.of_bytes(unsaved)
        if (status := _status_of_file(path)) is None:
            return None, fingerprints.ABSENT
        signature, known = fingerprints.of_status(status), self._contents.get(path)
        if known and known.signature == signature:
            return known.data, known.fingerprint
        is_lasting = _is_lasting(path, status)
        try:
            with open(path, "rb") as file:
                data = file.read()
        except OSError:
            return None, fingerprints.ABSENT
        fingerprint = fingerprints.of_bytes(data)
        if is_lasting:
            self._contents.put(path, _Remembered(signature, fingerprint, data), len(data) + 512)
        return data, fingerprint


def _status_of_file(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _is_lasting(path: str, status: os.stat_result) -> bool:
    """Tells whether what is read now may be trusted for as long as the status stays the same."""
    return fingerprints.is_settled(status) and not _paths.is_virtual(path)


def _overlay(path: str, overlays: Overlays) -> bytes | None:
    if not overlays:
        return None
    return overlays[path] if path in overlays else overlays.get(os.path.realpath(path))
