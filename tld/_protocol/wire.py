"""Encodes typed records as msgpack, and frames them for sockets.

A frame is a 4-byte big-endian length, then the msgpack array `[id, type name, fields]`. A reply
carries its request's id. Fields go by name, so a reader ignores those it does not know and fills
in defaults for those that are absent: stored records stay readable as their types grow.
"""

import enum
import socket
import struct
import types
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import msgpack

from tld._protocol import stored_names

VERSION = 2
MAX_FRAME_BYTES = 256 << 20
HEADER_BYTES = 4

Record = TypeVar("Record")
_message_types: dict[str, type] = {}


class ProtocolError(Exception):
    """Some bytes are not the record or frame that they should be."""


def message(cls: type[Record]) -> type[Record]:
    """Lets a record travel as a frame of its own."""
    if _message_types.setdefault(cls.__name__, cls) is not cls:
        raise TypeError(f"two messages are named {cls.__name__}")
    return cls


def pack(value: object) -> bytes:
    """Encodes a record, or plain data that holds records."""
    packed: bytes = msgpack.packb(
        value, default=_plain, strict_types=True, unicode_errors="surrogateescape"
    )
    return packed


def unpack(data: bytes, expected: type[Record]) -> Record:
    """Decodes a value of the expected type. Raises ProtocolError if the data is of another."""
    annotation: Any = expected
    record: Record = _decoder(annotation)(_parse(data))
    return record


def encode_frame(request_id: int, record: object) -> bytes:
    body = pack([request_id, type(record).__name__, record])
    if len(body) > MAX_FRAME_BYTES:
        raise ProtocolError(f"a message of {len(body)} bytes is over the {MAX_FRAME_BYTES} limit")
    return len(body).to_bytes(HEADER_BYTES, "big") + body


def body_length(header: bytes, limit: int = MAX_FRAME_BYTES) -> int:
    length = int.from_bytes(header, "big")
    if length > limit:
        raise ProtocolError(f"a frame of {length} bytes is over the {limit} limit")
    return length


def decode_frame(body: bytes) -> tuple[int, object]:
    match _parse(body):
        case [int(request_id), str(name), fields]:
            if name not in _message_types:
                raise ProtocolError(f"unknown message type {name[:80]!r}")
            return request_id, _decoder(_message_types[name])(fields)
    raise ProtocolError("a frame must be [id, type, fields]")


def send(sock: socket.socket, record: object, request_id: int = 0) -> None:
    sock.sendall(encode_frame(request_id, record), socket.MSG_NOSIGNAL)


def receive(sock: socket.socket) -> object:
    """Blocks until the next message arrives. Raises EOFError when the peer has gone."""
    return decode_frame(_read(sock, body_length(_read(sock, HEADER_BYTES))))[1]


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """Returns the process id and user id at the other end.

    The process id is 0 for a peer in another PID namespace.
    """
    pid, user, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def _read(sock: socket.socket, count: int) -> bytes:
    chunks = []
    while count:
        chunk = sock.recv(count, socket.MSG_WAITALL)
        if not chunk:
            raise EOFError("the connection closed")
        chunks.append(chunk)
        count -= len(chunk)
    return b"".join(chunks)


def _plain(value: object) -> object:
    """Converts a value that msgpack does not know into one that it does."""
    if isinstance(value, tuple):
        names = stored_names.BY_TYPE.get(type(value)) or getattr(value, "_fields", None)
        return list(value) if names is None else dict(zip(names, value, strict=True))
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value) + ""
    raise TypeError(f"cannot encode a {type(value).__name__}")


def _parse(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data, unicode_errors="surrogateescape")
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"not msgpack: {error or type(error).__name__}") from None


def _expect(value: Any, kind: type) -> Any:
    if type(value) is kind:
        return value
    if kind is float and type(value) is int:
        return float(value)
    raise ProtocolError(f"expected {kind.__name__}, got {type(value).__name__}")


def _one_of(choices: tuple[Any, ...], value: Any) -> Any:
    if value not in choices:
        raise ProtocolError(f"{str(value)[:80]!r} is none of {', '.join(map(str, choices))}")
    return choices[choices.index(value)]


def _strings(values: Any) -> Any:
    """Checks in bulk that a list or dict holds only strings, as each request's environment must."""
    items = [*values, *values.values()] if isinstance(values, dict) else values
    if others := set(map(type, items)) - {str}:
        raise ProtocolError(f"expected str, got {others.pop().__name__}")
    return values


@cache
def _decoder(annotation: Any) -> Callable[[Any], Any]:
    """Builds the function that checks plain data against a type and converts it."""
    origin, parameters = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        (present,) = (
            _decoder(parameter) for parameter in parameters if parameter is not types.NoneType
        )
        return lambda value: None if value is None else present(value)
    if origin in (list, dict) and set(parameters) == {str}:
        return lambda value: _strings(_expect(value, origin))
    if origin is list:
        item = _decoder(parameters[0])
        return lambda value: [item(element) for element in _expect(value, list)]
    if origin is dict:
        item = _decoder(parameters[1])
        return lambda value: {_expect(k, str): item(v) for k, v in _expect(value, dict).items()}
    if origin is Literal:
        return lambda value: _one_of(parameters, value)
    if isinstance(annotation, enum.EnumType):
        return lambda value: _one_of(tuple(annotation), value)
    if hasattr(annotation, "_fields"):
        return _record_decoder(annotation)
    return lambda value: _expect(value, annotation)


def _record_decoder(cls: Any) -> Callable[[Any], Any]:
    keys = stored_names.BY_TYPE.get(cls, cls._fields)
    fields = [
        (name, key, _decoder(cls.__annotations__[name]))
        for name, key in zip(cls._fields, keys, strict=True)
    ]

    def decode(value: Any) -> Any:
        given = _expect(value, dict)
        try:
            return cls(**{name: read(given[key]) for name, key, read in fields if key in given})
        except (TypeError, ProtocolError) as error:
            raise ProtocolError(f"{cls.__name__}: {error}") from None

    return decode
