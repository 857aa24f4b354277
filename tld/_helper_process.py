"""Runs a helper process's end of its connection to the daemon, as `_protocol.remote` defines it."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from tld._protocol import streams, wire
from tld._protocol.remote import Abandon, Connect, Failed, Ready

ExplainError = Callable[[Exception], Failed]


class Service(Protocol):
    """Answers the daemon's requests in a helper process."""

    async def answer(self, request: Any) -> object: ...

    def close(self) -> None: ...


def serve(connect: Callable[[str], Service], explain: ExplainError) -> NoReturn:
    """Connects the service, answers requests until the daemon leaves, and exits the process."""
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    with contextlib.suppress(EOFError, ConnectionError):
        first = wire.receive(channel)
        assert isinstance(first, Connect)
        try:
            service = connect(first.url)
        except Exception as error:
            wire.send(channel, explain(error))
        else:
            with contextlib.closing(service):
                wire.send(channel, Ready())
                asyncio.new_event_loop().run_until_complete(_answer_all(channel, service, explain))
    os._exit(0)  # without waiting for threads that a dead server has left hanging


async def _answer_all(channel: socket.socket, service: Service, explain: ExplainError) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=channel)
    tasks: dict[int, asyncio.Task[None]] = {}

    async def answer(request_id: int, request: object) -> None:
        try:
            writer.write(wire.encode_frame(request_id, await service.answer(request)))
        except Exception as error:
            writer.write(wire.encode_frame(request_id, explain(error)))
        finally:
            tasks.pop(request_id, None)

    while True:
        request_id, request = await streams.receive(reader)
        if not isinstance(request, Abandon):
            tasks[request_id] = asyncio.create_task(answer(request_id, request))
        elif task := tasks.pop(request_id, None):
            task.cancel()
