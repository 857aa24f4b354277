"""This module accepts connections, and runs each request as a task of its own."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Protocol

import tld
from tld._daemon.base.background import as_client_error
from tld._daemon.rpc.peer import Exchange, Peer
from tld._daemon.rpc.upgrades import UpgradeCheck
from tld._errors import UsageError
from tld._protocol import fingerprints, streams, wire
from tld._protocol.requests import Fault, Hello, Ping, Pong, Refusal

MAX_REQUEST_BYTES = 64 << 20
MAX_OPEN_REQUESTS = 256  # on one connection
_SEND_BUFFER_BYTES = 1 << 20  # so that a library goes out in one write
_HELLO_BYTES = 8192
_HELLO_SECONDS = 30

_log = logging.getLogger(__name__)


class Host(Protocol):
    """Says what a server needs of its daemon."""

    stopping: asyncio.Event

    @property
    def keeps_running(self) -> bool: ...

    def on_connection(self) -> None: ...


class Server:
    """Serves clients, and cancels a client's requests when its connection closes."""

    def __init__(self, host: Host, answer: Callable[[object, Exchange], Awaitable[object]]) -> None:
        self._host = host
        self._handle = answer
        self._upgrades = UpgradeCheck()
        self._open_requests = 0
        self._last_active = time.monotonic()

    async def listen(self, listener: socket.socket, path: str, idle_seconds: float) -> None:
        """Serves until it is told to stop, is idle, or finds the socket's file replaced."""
        inode = os.stat(path).st_ino

        def is_ours() -> bool:
            return fingerprints.of_path(path).startswith(f"{fingerprints.STAT}{inode}:")

        server = await asyncio.start_unix_server(self._serve, sock=listener, backlog=1024)
        while is_ours() and not self._is_idle(idle_seconds):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._host.stopping.wait(), min(idle_seconds / 4, 30))
                break
        if is_ours():
            os.unlink(path)
        server.close()

    async def serve_socket(self, connection: socket.socket) -> None:
        await self._serve(*await asyncio.open_unix_connection(sock=connection))

    def _is_idle(self, seconds: float) -> bool:
        if self._open_requests or self._host.keeps_running:
            self._last_active = time.monotonic()
        return time.monotonic() - self._last_active > seconds

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = Peer(writer)
        requests: set[asyncio.Task[None]] = set()
        try:
            hello = await asyncio.wait_for(_hello_from(reader, peer), _HELLO_SECONDS)
            if self._stop_if_upgraded(peer, hello.folder):
                return
            peer.send(0, Hello(wire.VERSION, tld.__version__))
            self._host.on_connection()
            while True:
                request_id, request = await streams.receive(reader, MAX_REQUEST_BYTES)
                if isinstance(request, Ping):
                    peer.send(request_id, Pong())
                    continue
                if self._stop_if_upgraded(peer):
                    return
                if len(requests) >= MAX_OPEN_REQUESTS:
                    raise wire.ProtocolError(f"more than {MAX_OPEN_REQUESTS} open requests")
                task = asyncio.create_task(self._answer(request, Exchange(peer, request_id)))
                requests.add(task)
                task.add_done_callback(requests.discard)
        except wire.ProtocolError as error:
            _log.warning("closed a connection: %s", error)
            peer.send(0, Refusal(Fault.USAGE, str(error)))
        except (EOFError, TimeoutError, asyncio.CancelledError):
            pass
        finally:
            for task in requests:
                task.cancel()
            # Closing would wait for a client that never reads.
            writer.transport.abort()

    def _stop_if_upgraded(self, peer: Peer, clients_folder: str | None = None) -> bool:
        """Returns whether tld was upgraded, and if so stops the daemon and tells the client."""
        if self._upgrades.is_outdated(clients_folder):
            _log.info("tld has been upgraded, so this daemon gives way")
            self._host.stopping.set()
            peer.send(0, Refusal(Fault.OUTDATED, "tld has been upgraded"))
            return True
        return False

    async def _answer(self, request: object, exchange: Exchange) -> None:
        self._open_requests += 1
        try:
            exchange.send(await self._handle(request, exchange))
        except Exception as error:
            cause = as_client_error(error)
            fault = Fault.USAGE if isinstance(cause, UsageError) else Fault.TOOLCHAIN
            exchange.send(Refusal(fault, str(cause)))
        finally:
            self._open_requests -= 1
            self._last_active = time.monotonic()


async def _hello_from(reader: asyncio.StreamReader, peer: Peer) -> Hello:
    """Reads a client's greeting, and raises ProtocolError for another user or version."""
    connection = peer.writer.get_extra_info("socket")
    if wire.peer_of(connection)[1] != os.getuid():
        raise wire.ProtocolError("this daemon belongs to another user")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    _, hello = await streams.receive(reader, _HELLO_BYTES)
    ours = Hello(wire.VERSION, tld.__version__)
    if not isinstance(hello, Hello):
        raise wire.ProtocolError("a connection must open with Hello")
    if hello._replace(folder="") != ours:
        raise wire.ProtocolError(
            f"the daemon is tld {ours.version} with protocol {ours.protocol}, "
            f"the client is tld {hello.version} with protocol {hello.protocol}"
        )
    return hello
