"""This module runs helper processes, which start on demand and leave when they are idle.

The clients of other systems, such as Ray and S3, live in helpers. So the daemon stays small and
never unpickles, each set of credentials gets its own environment, and a client that hangs can be
killed.
"""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
from collections.abc import Mapping
from typing import TypeVar

from tld._protocol import streams, wire
from tld._protocol.remote import Abandon, Connect, Failed

_IDLE_SECONDS = 600
_LEAVE_SECONDS = 8

Reply = TypeVar("Reply")


class HelperFailed(Exception):
    """The helper could not start, or could not do what was asked."""


class HelperLost(HelperFailed):
    """The helper ended before it had answered, so the request may succeed in a new one."""


class Helper:
    """Sends requests to a helper process, and starts a new process whenever the last has ended."""

    def __init__(
        self, module: str, url: str, environ: Mapping[str, str], start_seconds: float
    ) -> None:
        """Takes the module to run, the URL that it connects to, and the client's environment."""
        # The helper runs the daemon's own code, so it must find modules as the daemon does.
        self._environ = {
            name: value
            for name, value in environ.items()
            if not name.startswith(("PYTHON", "TLD_REMOTE_"))
        } | {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
        self._module = module
        self._url = url
        self._start_seconds = start_seconds
        self._ids = itertools.count(1)
        self._current: _Process | None = None
        self._supervisors: set[asyncio.Task[None]] = set()

    async def ask(
        self, request: object, expected: type[Reply], seconds: float | None = None
    ) -> Reply:
        """Sends a request and returns the reply.

        Raises HelperFailed, or TimeoutError after `seconds`, which do not include the helper's
        start.
        """
        if self._current is None or self._current.ended:
            self._current = _Process(self._module, self._url, self._environ, self._start_seconds)
            self._supervisors.add(self._current.supervisor)
            self._current.supervisor.add_done_callback(self._supervisors.discard)
        reply = await self._current.ask(next(self._ids), request, seconds)
        if isinstance(reply, Failed):
            raise HelperFailed(reply.message)
        assert isinstance(reply, expected)
        return reply

    def dismiss(self) -> None:
        """Ends the process. The next request starts another."""
        if self._current:
            self._current.end()

    async def close(self) -> None:
        self.dismiss()
        if self._supervisors:
            await asyncio.wait(self._supervisors)


class _Process:
    """Controls one run of a helper, and matches its replies to the requests."""

    def __init__(
        self, module: str, url: str, environ: dict[str, str], start_seconds: float
    ) -> None:
        self.ended = False
        self._failure: HelperFailed = HelperLost("its helper process has ended")
        self._start_ended = asyncio.Event()  # set once the process has started, or has failed to
        self._writer: asyncio.StreamWriter | None = None
        self._waiting: dict[int, asyncio.Future[object]] = {}
        self._idle: asyncio.TimerHandle | None = None
        self.supervisor = asyncio.create_task(self._supervise(module, url, environ, start_seconds))

    async def ask(self, request_id: int, request: object, seconds: float | None) -> object:
        loop = asyncio.get_running_loop()
        reply = self._waiting[request_id] = loop.create_future()
        try:
            await self._start_ended.wait()
            self._send(request_id, request)
            if not self.ended:
                await asyncio.wait([reply], timeout=seconds)
            if reply.done() and not reply.cancelled():
                return reply.result()
            raise type(self._failure)(*self._failure.args) if self.ended else TimeoutError
        finally:
            del self._waiting[request_id]
            if not reply.done() and self._start_ended.is_set():
                self._send(request_id, Abandon())
            if self._idle:
                self._idle.cancel()
            self._idle = loop.call_later(_IDLE_SECONDS, self._end_if_idle)

    def end(self) -> None:
        self.ended = True
        self._start_ended.set()
        for reply in self._waiting.values():
            reply.cancel()
        if self._writer:
            self._writer.transport.abort()

    def _end_if_idle(self) -> None:
        if not self._waiting:
            self.end()

    def _send(self, request_id: int, record: object) -> None:
        if self._writer and not self.ended:
            self._writer.write(wire.encode_frame(request_id, record))

    async def _supervise(
        self, module: str, url: str, environ: dict[str, str], start_seconds: float
    ) -> None:
        process = None
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                reader, self._writer = await asyncio.open_unix_connection(sock=ours)
                # Its output goes nowhere: other people's libraries may print credentials.
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", module, str(theirs.fileno())),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.DEVNULL,
                    stderr=asyncio.subprocess.DEVNULL,
                    env=environ,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            if self.ended:
                return
            self._send(0, Connect(url))
            _, first = await asyncio.wait_for(streams.receive(reader), start_seconds)
            if isinstance(first, Failed):
                self._failure = HelperFailed(first.message)
                return
            self._start_ended.set()
            while not self.ended:
                request_id, record = await streams.receive(reader)
                if (reply := self._waiting.get(request_id)) and not reply.done():
                    reply.set_result(record)
        except TimeoutError:
            self._failure = HelperFailed(f"no connection in {start_seconds:g} s")
        except OSError as error:
            self._failure = HelperFailed(f"cannot start a helper process: {error.strerror}")
        except (EOFError, wire.ProtocolError):
            pass
        finally:
            self.end()
            if process:
                await _wait_or_kill(process)


async def _wait_or_kill(process: asyncio.subprocess.Process) -> None:
    try:
        await asyncio.wait_for(process.wait(), _LEAVE_SECONDS)
    except TimeoutError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
