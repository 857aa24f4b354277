"""Specializations that programs have asked for or rehearsals have seen, kept by kernel file.

`records/v1/DIGEST.json` holds those of one file. They cannot be rebuilt, so they live apart from
the store, and a change is merged under a lock with what other daemons have written.
"""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import msgpack
from filelock import FileLock

from tld._protocol import fingerprints, wire
from tld._protocol.model import Specialization
from tld._store import atomic

FORMAT = 1
MAX_PER_KERNEL = 256

_log = logging.getLogger(__name__)


class RecordedCall(NamedTuple):
    kernel: str
    specialization: Specialization


Change = Callable[[list[RecordedCall]], list[RecordedCall]]


class _RecordFile(NamedTuple):
    format: int
    file: str
    calls: list[RecordedCall]  # oldest first


class Records:
    def __init__(self, state_folder: str) -> None:
        self._folder = f"{state_folder}/records/v{FORMAT}"

    def of(self, file: str) -> list[RecordedCall]:
        found = _read_if_possible(self.path(file))
        return list(found.calls) if found else []

    def all(self) -> Iterator[tuple[str, list[RecordedCall]]]:
        with contextlib.suppress(FileNotFoundError):
            for name in sorted(os.listdir(self._folder)):
                if name.endswith(".json") and (
                    found := _read_if_possible(f"{self._folder}/{name}")
                ):
                    yield found.file, found.calls

    async def add(self, file: str, call: RecordedCall) -> bool:
        return await self.update(file, lambda calls: calls if call in calls else [*calls, call])

    async def update(self, file: str, change: Change) -> bool:
        """Returns whether anything changed. A disk that cannot be written costs only the record."""
        if change(calls := self.of(file)) == calls:
            return False
        try:
            await asyncio.to_thread(self._write, file, change)  # another daemon may hold the lock
        except OSError as error:
            _log.warning("cannot record the specializations of %s: %s", file, error)
            return False
        return True

    def _write(self, file: str, change: Change) -> None:
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        with FileLock(f"{self._folder}/lock", timeout=10):
            known = _read(self.path(file))
            record = _RecordFile(FORMAT, file, _bounded(change(known.calls if known else [])))
            plain = msgpack.unpackb(wire.pack(record), unicode_errors="surrogateescape")
            atomic.write(self.path(file), json.dumps(plain, indent=1).encode(), durable=True)

    def path(self, file: str) -> str:
        return f"{self._folder}/{fingerprints.digest(os.fsencode(file))[:32]}.json"


def _read_if_possible(path: str) -> _RecordFile | None:
    try:
        return _read(path)
    except OSError as error:
        _log.warning("cannot read %s for now: %s", path, error.strerror)
        return None


def _read(path: str) -> _RecordFile | None:
    """Raises OSError for a file that is there and may well be sound."""
    try:
        with open(path, "rb") as file:
            return _parse(file.read())
    except FileNotFoundError:
        return None
    except (ValueError, wire.ProtocolError) as error:
        _log.warning("%s is damaged, and is kept as .damaged: %s", path, error)
        with contextlib.suppress(OSError):
            os.replace(path, f"{path}.damaged")
        return None


@lru_cache(maxsize=16)
def _parse(data: bytes) -> _RecordFile:
    return wire.unpack(wire.pack(json.loads(data)), _RecordFile)


def _bounded(calls: list[RecordedCall]) -> list[RecordedCall]:
    counts: dict[str, int] = {}
    kept = []
    for call in reversed(calls):
        counts[call.kernel] = counts.get(call.kernel, 0) + 1
        if counts[call.kernel] <= MAX_PER_KERNEL:
            kept.append(call)
    return kept[::-1]
