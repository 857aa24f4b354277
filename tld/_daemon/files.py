"""The user's files as they are now. Every request looks for itself; none trusts the watcher."""

import os
import stat
import time
from collections.abc import Mapping

from tld._daemon.lru import Lru
from tld._errors import UsageError
from tld._protocol import fingerprints
from tld._source.discovery import MAX_FILE_BYTES, SourceFile, read_source

Overlays = Mapping[str, bytes]  # unsaved buffers, by real path

# A file this young can change again within one tick of the file system's clock, unseen by stat.
_SETTLE_NS = 3_000_000_000


class Files:
    def __init__(self) -> None:
        self._contents: Lru[str, tuple[str, bytes, str]] = Lru(12 << 20)
        self._sources: Lru[tuple[str, str], SourceFile] = Lru(12 << 20)

    def read(self, path: str, overlays: Overlays) -> bytes | None:
        """None if there is no such file, or none that can be read."""
        return self._read(path, overlays)[0]

    def source(self, path: str, overlays: Overlays) -> SourceFile:
        data, fingerprint = self._read(path, overlays)
        if data is None:
            raise UsageError(f"cannot read {path}")
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        source = self._sources.get((path, fingerprint))
        if source is None:
            source = read_source(path, data)
            self._sources.put((path, fingerprint), source, 2 * len(data) + 4096)
        return source

    def changed(self, fingerprinted: Mapping[str, str], overlays: Overlays) -> str | None:
        """The first of these paths that no longer has its fingerprint."""
        for path, known in fingerprinted.items():
            if self._fingerprint(path, known, overlays) != known:
                return path
        return None

    def _fingerprint(self, path: str, like: str, overlays: Overlays) -> str:
        if like.startswith(fingerprints.CONTENT) or _overlay(path, overlays) is not None:
            found = self._read(path, overlays)[1]
            return fingerprints.PRESENT if like == fingerprints.PRESENT else found
        if like.startswith(fingerprints.LISTING):
            try:
                return fingerprints.of_names(os.listdir(path))
            except OSError:
                return fingerprints.ABSENT
        status = fingerprints.of_path(path)
        return like if like == fingerprints.PRESENT and status != fingerprints.ABSENT else status

    def _read(self, path: str, overlays: Overlays) -> tuple[bytes | None, str]:
        if (unsaved := _overlay(path, overlays)) is not None:
            return unsaved, fingerprints.of_bytes(unsaved)
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                return None, fingerprints.of_status(status)
            signature, known = fingerprints.of_status(status), self._contents.get(path)
            if known and known[0] == signature:
                return known[1:]
            now = time.time_ns()
            with open(path, "rb") as file:
                data = file.read()
        except (OSError, ValueError):
            return None, fingerprints.ABSENT
        fingerprint = fingerprints.of_bytes(data)
        if now - status.st_ctime_ns > _SETTLE_NS:
            self._contents.put(path, (signature, data, fingerprint), len(data) + 512)
        return data, fingerprint


def _overlay(path: str, overlays: Overlays) -> bytes | None:
    if not overlays:
        return None
    return overlays[path] if path in overlays else overlays.get(os.path.realpath(path))
