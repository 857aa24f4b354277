"""Keeps the specializations that programs have asked for, by kernel file.

`records/v1/DIGEST.json` holds those of one file. They cannot be rebuilt, so they live apart from
the store, and a change is merged under a lock with what other daemons have written.
`DIGEST.sizes/` has a file for each call of a dynamic kernel, with the sizes of a launch.
"""

import asyncio
import contextlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeVar

import msgpack
from filelock import FileLock

from tld._protocol import fingerprints, wire
from tld._protocol.model import Specialization
from tld._store import atomic

FORMAT = 1
MAX_PER_KERNEL = 256

_log = logging.getLogger(__name__)


class RecordedCall(NamedTuple):
    """A specialization of a kernel that a program has asked for."""

    kernel: str
    specialization: Specialization


class OmittedKernel(NamedTuple):
    """A kernel that a program has built, but that no recorded call would give again."""

    kernel: str
    reason: str


Entry = RecordedCall | OmittedKernel
Change = Callable[[list[Entry]], list[Entry]]
_Kind = TypeVar("_Kind", RecordedCall, OmittedKernel)


class _RecordFile(NamedTuple):
    format: int
    file: str
    calls: list[RecordedCall]  # oldest first
    omitted: list[OmittedKernel] = []


class Records:
    """Reads and changes the records in one state folder."""

    def __init__(self, state_folder: str) -> None:
        self._folder = f"{state_folder}/records/v{FORMAT}"

    def of(self, file: str) -> list[RecordedCall]:
        found = _read_if_possible(self.path(file))
        return list(found.calls) if found else []

    def all(self) -> Iterator[tuple[str, list[Entry]]]:
        """Yields each kernel file with its calls and its omitted kernels."""
        with contextlib.suppress(FileNotFoundError):
            for name in sorted(os.listdir(self._folder)):
                if name.endswith(".json") and (
                    found := _read_if_possible(f"{self._folder}/{name}")
                ):
                    yield found.file, _entries(found)

    async def add(self, file: str, entry: Entry) -> bool:
        return await self.update(file, lambda known: known if entry in known else [*known, entry])

    async def update(self, file: str, change: Change) -> bool:
        """Changes a file's entries, and returns whether that wrote anything.

        A disk that cannot be written costs only the record.
        """
        known = _entries(_read_if_possible(self.path(file)))
        if change(known) == known:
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
            entries = change(_entries(_read(self.path(file))))
            record = _RecordFile(
                FORMAT, file, _newest(RecordedCall, entries), _newest(OmittedKernel, entries)
            )
            plain = msgpack.unpackb(wire.pack(record), unicode_errors="surrogateescape")
            atomic.write(self.path(file), json.dumps(plain, indent=1).encode(), durable=True)
            for forgotten in entries:
                if isinstance(forgotten, RecordedCall) and forgotten not in record.calls:
                    with contextlib.suppress(OSError):
                        os.remove(self.sizes_path(file, forgotten))

    def path(self, file: str) -> str:
        return f"{self._folder}/{fingerprints.digest(os.fsencode(file))[:32]}.json"

    def sizes_path(self, file: str, call: RecordedCall) -> str:
        name = fingerprints.key_of(call.kernel, *_identity(call.specialization))
        return f"{self.path(file).removesuffix('.json')}.sizes/{name[:32]}"

    def sizes(self, file: str, call: RecordedCall) -> dict[str, int]:
        """Returns the dynamic sizes with which a program has launched a call's kernel, if any."""
        try:
            with open(self.sizes_path(file, call), "rb") as stored:
                return wire.unpack(wire.pack(json.load(stored)), dict[str, int])
        except (OSError, ValueError, OverflowError, wire.ProtocolError):
            return {}


def _identity(call: Specialization) -> tuple[object, ...]:
    return call.args, call.kwargs, call.options, call.default_target


def _read_if_possible(path: str) -> _RecordFile | None:
    try:
        return _read(path)
    except OSError as error:
        _log.warning("cannot read %s for now: %s", path, error.strerror)
        return None


def _read(path: str) -> _RecordFile | None:
    """Reads one file, and sets it aside if it is damaged.

    Raises OSError for a file that cannot be read now and may well be sound.
    """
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
    stored = wire.unpack(wire.pack(json.loads(data)), _RecordFile)
    calls, omitted = [], list(stored.omitted)
    for call in stored.calls:
        # Older files hold an omitted kernel as a guessed call, with the reason among its options.
        match call.specialization:
            case Specialization(args_from="guess", options=[{"omitted": reason}]):
                omitted.append(OmittedKernel(call.kernel, reason))
            case _:
                calls.append(call)
    return stored._replace(calls=calls, omitted=omitted)


def _entries(stored: _RecordFile | None) -> list[Entry]:
    return [*stored.calls, *stored.omitted] if stored else []


def _newest(kind: type[_Kind], entries: list[Entry]) -> list[_Kind]:
    """Returns the entries of one kind, without those that are over a kernel's limit."""
    counts = Counter[str]()
    kept = []
    for entry in reversed(entries):
        if isinstance(entry, kind):
            counts[entry.kernel] += 1
            if counts[entry.kernel] <= MAX_PER_KERNEL:
                kept.append(entry)
    return kept[::-1]
