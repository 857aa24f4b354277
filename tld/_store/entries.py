"""Encodes and checks store entries.

An entry is one file, so that a rename publishes it whole:

    code | record (msgpack) | record length (8 bytes, big-endian) | checksum (32) | magic (8)

`code` is the record's field of that name, if it has one. It comes first, and loaders ignore
trailing bytes, so a library's entry is itself a loadable library. The checksum is the SHA-256 of
the entry's kind and key and of all that precedes it, so an entry under another name is damaged too.
"""

import hashlib
from typing import Any, TypeVar

from tld._protocol import wire

FORMAT = 1
MAGIC = b"TLDSTOR%d" % FORMAT
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 32
_TRAILER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES + len(MAGIC)

Record = TypeVar("Record")


class Damaged(Exception):
    """An entry is cut short, fails its checksum, or does not hold the expected record."""


def encode(kind: str, key: str, record: Any) -> bytes:
    code = getattr(record, "code", b"")
    packed = wire.pack(record._replace(code=b"") if code else record)
    body = code + packed + len(packed).to_bytes(_LENGTH_BYTES, "big")
    return body + _checksum(kind, key, body) + MAGIC


def check(kind: str, key: str, data: bytes) -> None:
    """Raises Damaged unless `data` is a whole entry of this kind and key."""
    if len(data) < _TRAILER_BYTES or not data.endswith(MAGIC):
        raise Damaged("it is cut short or is no entry")
    body_end = len(data) - len(MAGIC) - _CHECKSUM_BYTES
    body, checksum = memoryview(data)[:body_end], data[body_end : -len(MAGIC)]
    if checksum != _checksum(kind, key, body):
        raise Damaged("its checksum is wrong")


def decode(kind: str, key: str, data: bytes, expected: type[Record]) -> Record:
    """Returns an entry's record, with its code. Raises Damaged."""
    check(kind, key, data)
    end = len(data) - _TRAILER_BYTES
    start = end - int.from_bytes(data[end : end + _LENGTH_BYTES], "big")
    try:
        record: Any = wire.unpack(data[max(start, 0) : end], expected)
        decoded: Record = record._replace(code=data[:start]) if start > 0 else record
    except (wire.ProtocolError, ValueError) as error:
        raise Damaged(str(error)) from None
    return decoded


def _checksum(kind: str, key: str, body: bytes | memoryview) -> bytes:
    checksum = hashlib.sha256(f"{kind}/{key}\n".encode())
    checksum.update(body)
    return checksum.digest()
