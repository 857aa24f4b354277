"""Writes and reads the access log, a file of all that user code looks at, as it happens.

The worker and its observer both append to the file. The worker reads it back for each result. If
the worker dies, the daemon reads it to learn which files' changes should cause another attempt.
"""

import enum
import os

import msgpack

from tld._protocol import fingerprints, wire
from tld._protocol.jobs import Inputs

FILE_NAME = "access-log"
MACHINE_FAILED = "the machine failed while it ran"  # as `Inputs.unkeyed`, it outranks any other


class AccessKind(enum.IntEnum):
    """The kind of an entry in the log. Every entry also has a name and a value."""

    FILE = 1  # a path, and its fingerprint
    SURROUNDING = 2  # a field of the program
    UNKEYED = 3  # what was read that no fingerprint can vouch for
    PRETENCE = 4  # a subject, and how it differs from a real run; an empty value retracts it


def append(descriptor: int, entry: AccessKind, name: str, value: str = "") -> None:
    """Appends one entry in a single write, so that two processes can share the file."""
    record = wire.pack([entry, name, value])
    if os.write(descriptor, record) < len(record):
        raise OSError("the access log's disk is full")


class Reader:
    """Collects the entries of an access log that is fed to it in pieces."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self.surroundings: set[str] = set()
        self.unkeyed = ""
        self.pretences: dict[str, str] = {}
        self._unpacker = msgpack.Unpacker(unicode_errors="surrogateescape")

    def feed(self, data: bytes) -> None:
        self._unpacker.feed(data)
        for entry, name, value in self._unpacker:
            if entry == AccessKind.FILE:
                self.files[name] = fingerprints.combined(self.files.get(name, ""), value)
            elif entry == AccessKind.SURROUNDING:
                self.surroundings.add(name)
            elif entry == AccessKind.UNKEYED:
                self.unkeyed = self.unkeyed or name
            elif value:
                self.pretences.setdefault(name, value)
            else:
                self.pretences.pop(name, None)


def left_behind(folder: str) -> Inputs:
    """Returns what a dead worker had read.

    The inputs are incomplete, so they are marked unkeyed.
    """
    reader = Reader()
    try:
        with open(f"{folder}/{FILE_NAME}", "rb") as file:
            reader.feed(file.read())
    except (OSError, ValueError, TypeError, msgpack.UnpackException):
        pass  # it ran no user code, or that code wrote over the access log
    return Inputs(reader.files, unkeyed="its process died")
