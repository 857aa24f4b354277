"""Accepts connections, and runs each request as a task of its own."""

import asyncio
import contextlib
import logging
import os
import socket
import time

import tld
from tld._daemon.app import Daemon
from tld._daemon.base.background import first_cause
from tld._daemon.handlers import routes
from tld._daemon.rpc.peer import Exchange, Peer
from tld._daemon.rpc.succession import Succession
from tld._errors import ToolchainFault, UsageError
from tld._protocol import fingerprints, streams, wire
from tld._protocol.requests import Fault, Hello, Ping, Pong, Refusal

MAX_REQUEST_BYTES = 64 << 20
MAX_OPEN_REQUESTS = 256  # on one connection
_SEND_BUFFER_BYTES = 1 << 20  # so that a library goes out in one write
_HELLO_BYTES = 8192
_HELLO_SECONDS = 30

_log = logging.getLogger(__name__)


class Server:
    def __init__(self, daemon: Daemon) -> None:
        routes.load()
        self.daemon = daemon
        self._succession = Succession()
        self._open_requests = 0
        self._last_active = time.monotonic()

    async def listen(self, listener: socket.socket, path: str, idle_seconds: float) -> None:
        """Returns when told to stop, when idle, or when the socket's file is no longer ours."""
        inode = os.stat(path).st_ino

        def is_ours() -> bool:
            return fingerprints.of_path(path).startswith(f"{fingerprints.STAT}{inode}:")

        server = await asyncio.start_unix_server(self._serve, sock=listener, backlog=1024)
        while is_ours() and not self._is_idle(idle_seconds):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.daemon.stopping.wait(), min(idle_seconds / 4, 30))
                break
        if is_ours():
            os.unlink(path)
        server.close()

    async def serve_socket(self, connection: socket.socket) -> None:
        await self._serve(*await asyncio.open_unix_connection(sock=connection))

    def _is_idle(self, seconds: float) -> bool:
        if self._open_requests or self.daemon.keeps_running:
            self._last_active = time.monotonic()
        return time.monotonic() - self._last_active > seconds

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = Peer(writer)
        requests: set[asyncio.Task[None]] = set()
        try:
            hello = await asyncio.wait_for(_hello_from(reader, peer), _HELLO_SECONDS)
            if self._gives_way(peer, hello.folder):
                return
            peer.send(0, Hello(wire.VERSION, tld.__version__))
            self.daemon.toolchains.doubt()
            while True:
                request_id, request = await streams.receive(reader, MAX_REQUEST_BYTES)
                if isinstance(request, Ping):
                    peer.send(request_id, Pong())
                    continue
                if self._gives_way(peer):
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
            for callback in peer.on_close:
                callback()
            # Closing would wait for a client that never reads.
            writer.transport.abort()

    def _gives_way(self, peer: Peer, clients_folder: str | None = None) -> bool:
        if self._succession.is_due(clients_folder):
            _log.info("tld has been upgraded, so this daemon gives way")
            self.daemon.stopping.set()
            peer.send(0, Refusal(Fault.OUTDATED, "tld has been upgraded"))
            return True
        return False

    async def _answer(self, request: object, exchange: Exchange) -> None:
        self._open_requests += 1
        try:
            exchange.send(await routes.handler_for(request)(self.daemon, request, exchange))
        except Exception as error:
            exchange.send(_refusal(error))
        finally:
            self._open_requests -= 1
            self._last_active = time.monotonic()


async def _hello_from(reader: asyncio.StreamReader, peer: Peer) -> Hello:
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


def _refusal(error: BaseException) -> Refusal:
    error = first_cause(error)
    if isinstance(error, UsageError):
        return Refusal(Fault.USAGE, str(error))
    if isinstance(error, ToolchainFault):
        return Refusal(Fault.TOOLCHAIN, str(error))
    _log.error("a request failed", exc_info=error)
    return Refusal(Fault.TOOLCHAIN, f"the daemon failed with {error!r}; `tld logs` has the details")
