"""This module has a client's connection and its requests, as handlers see them."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from tld._protocol import wire

MAX_UNREAD_BYTES = 64 << 20


@dataclass(eq=False)
class Peer:
    """Sends replies to one client, and holds what handlers keep for its connection."""

    writer: asyncio.StreamWriter
    state: dict[type, Any] = field(default_factory=dict)  # what handlers keep, by its type

    def send(self, request_id: int, record: object) -> None:
        """Sends a reply without waiting. A client that has left too much unread is disconnected."""
        transport = self.writer.transport
        if transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            transport.abort()
        if not transport.is_closing():
            self.writer.write(wire.encode_frame(request_id, record))


@dataclass(frozen=True)
class Exchange:
    """Stands for one request. Its handler returns the last reply, and may `send` others first."""

    peer: Peer
    request_id: int

    def send(self, record: object) -> None:
        self.peer.send(self.request_id, record)
