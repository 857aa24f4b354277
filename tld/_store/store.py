"""Implements the content-addressed store, with one checksummed file `v1/KIND/KEY` for each entry.

There is no index to damage. A file's modification time is its last use, and the least recently
used go first. Folders of other format versions are never touched.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from tld._store import atomic, entries

DEFAULT_LIMIT = 10 << 30
LIBRARY, UNVERIFIED = "library", "unverified"

_KIND = re.compile(r"[a-z]+")
_KEY = re.compile(r"[0-9a-f]{64}")


class Entry(NamedTuple):
    """One entry in a listing of the store."""

    kind: str
    key: str
    size: int
    used: float


class Store:
    """A folder of entries, which several processes may use at once."""

    def __init__(self, folder: str) -> None:
        self.root = folder
        self.folder = f"{folder}/v{entries.FORMAT}"

    @property
    def z3_answers(self) -> str:
        """Returns the file that keeps Z3's answers. It is not an entry, and has a fixed size."""
        return f"{self.root}/z3-answers"

    def path(self, kind: str, key: str) -> str:
        if not _KIND.fullmatch(kind) or not _KEY.fullmatch(key):
            raise ValueError(f"not the name of an entry: {kind!r}, {key!r}")
        return f"{self.folder}/{kind}/{key}{'.so' if kind == LIBRARY else ''}"

    def read(self, kind: str, key: str) -> bytes | None:
        """Returns an entry's bytes, unchecked, or None if they cannot be read."""
        try:
            with open(self.path(kind, key), "rb") as file:
                return file.read()
        except OSError:
            return None

    def record(self, kind: str, key: str, expected: type[entries.Record]) -> entries.Record | None:
        """Returns an entry's record, or None if the entry is absent or damaged."""
        try:
            return entries.decode(kind, key, self.read(kind, key) or b"", expected)
        except entries.Damaged:
            return None

    def write(self, kind: str, key: str, data: bytes) -> None:
        atomic.write(self.path(kind, key), data)

    def touch(self, kind: str, key: str) -> None:
        """Marks an entry as just used."""
        with contextlib.suppress(OSError):
            os.utime(self.path(kind, key))

    def remove(self, kind: str, key: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path(kind, key))

    def keys(self, kind: str) -> list[str]:
        names = (name.removesuffix(".so") for name in _names_in(f"{self.folder}/{kind}"))
        return list(filter(_KEY.fullmatch, names))

    def entries(self) -> Iterator[Entry]:
        """Yields every entry, and removes the temporary files of writers that have died."""
        for kind in filter(_KIND.fullmatch, _names_in(self.folder)):
            for name in _names_in(f"{self.folder}/{kind}"):
                path, key = f"{self.folder}/{kind}/{name}", name.removesuffix(".so")
                with contextlib.suppress(OSError):
                    if _KEY.fullmatch(key):
                        status = os.stat(path)
                        yield Entry(kind, key, status.st_size, status.st_mtime)
                    elif atomic.is_abandoned(name):
                        os.unlink(path)

    def verify(self) -> tuple[int, list[tuple[Entry, str]]]:
        """Removes damaged entries. Returns how many are sound, and the others with their faults."""
        sound, damaged = 0, []
        for entry in self.entries():
            try:
                entries.check(entry.kind, entry.key, self.read(entry.kind, entry.key) or b"")
                sound += 1
            except entries.Damaged as error:
                self.remove(entry.kind, entry.key)
                damaged.append((entry, str(error)))
        return sound, damaged

    def prune(self, limit: int, down_to: float = 1.0) -> tuple[int, list[Entry]]:
        """Evicts the oldest entries if the store is over `limit`, until it is `down_to` that share.

        Returns the size that is left, and the entries that were evicted.
        """
        oldest_first = sorted(self.entries(), key=lambda entry: entry.used)
        size, evicted = sum(entry.size for entry in oldest_first), []
        for entry in oldest_first if size > limit else []:
            if size <= limit * down_to:
                break
            self.remove(entry.kind, entry.key)
            size -= entry.size
            evicted.append(entry)
        return size, evicted

    def clear(self) -> list[Entry]:
        """Removes every entry, and returns them."""
        _, evicted = self.prune(limit=-1)
        return evicted


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
