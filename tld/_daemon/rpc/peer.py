"""A client's connection, as a request's handler sees it."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from tld._protocol import wire

MAX_UNREAD_BYTES = 64 << 20


@dataclass(eq=False)
class Peer:
    writer: asyncio.StreamWriter
    state: dict[type, Any] = field(default_factory=dict)  # what handlers keep, by its type

    def send(self, request_id: int, record: object) -> None:
        """Never waits. A client that does not read is dropped instead."""
        transport = self.writer.transport
        if transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            transport.abort()
        if not transport.is_closing():
            self.writer.write(wire.encode_frame(request_id, record))


@dataclass(frozen=True)
class Exchange:
    """One request. Its handler returns the last reply, and may `send` others before that."""

    peer: Peer
    request_id: int

    def send(self, record: object) -> None:
        self.peer.send(self.request_id, record)
