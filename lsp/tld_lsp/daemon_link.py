"""Keeps the language server connected to a daemon, across that daemon's restarts."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from tld._client import connection, watchdog
from tld._errors import ToolchainFault
from tld._protocol import streams, wire
from tld._protocol.editing import Buffer, Edit, Subscribe
from tld._protocol.requests import Done, Fault, Ping, Pong, Refusal

_POLL_SECONDS = 0.5
_MAX_DEATHS = 3  # in a row, without the work getting done

_log = logging.getLogger(__name__)


class DaemonLink:
    """Keeps the daemon's buffers equal to `buffers()`.

    One `Edit` is under way at a time, so keystrokes that come faster than that are merged. A daemon
    is started only when there is work for it: after `tld stop`, that is at the next change.
    """

    def __init__(
        self,
        buffers: Callable[[], dict[str, Buffer]],
        has_work: Callable[[], bool],
        receive: Callable[[object], None],
        on_state: Callable[[], None],
    ) -> None:
        self._buffers = buffers
        self._has_work = has_work
        self._receive = receive
        self._on_state = on_state
        self.connected = False
        self.problem = ""  # why there is no daemon, although one is needed
        self._changed = asyncio.Event()
        self._deaths = 0
        self._was_connected = False

    def touch(self) -> None:
        """Says that the buffers may have changed."""
        self._deaths = 0
        self._changed.set()

    async def run(self) -> None:
        """Connects whenever a daemon is needed or running, until it is cancelled."""
        while True:
            if found := await self._connect():
                self.connected, self._was_connected, self.problem = True, True, ""
                self._on_state()
                await self._exchange(found)
                self.connected = False
                self._deaths += 1
                if self._deaths >= _MAX_DEATHS and self._has_work():
                    self.problem = self.problem or "the daemon keeps dying; see `tld logs`"
                self._on_state()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)

    async def _connect(self) -> connection.Connection | None:
        self._changed.clear()
        try:
            if self._has_work() and self._deaths < _MAX_DEATHS:
                return await asyncio.to_thread(connection.connect)
            if self._was_connected or self.problem:
                return await asyncio.to_thread(connection.connect_if_running)
        except ToolchainFault as error:
            self.problem, self._deaths = str(error), _MAX_DEATHS
            self._on_state()
        return None

    async def _exchange(self, found: connection.Connection) -> None:
        """Sends edits and delivers results until the connection ends."""
        reader, writer = await asyncio.open_unix_connection(sock=found.socket)
        answered = asyncio.Event()
        writer.write(wire.encode_frame(0, Subscribe()))
        sending = asyncio.create_task(self._send_edits(writer, answered))
        heard = asyncio.Event()
        watching = asyncio.create_task(_watch_for_silence(found.pid, writer, heard))
        try:
            while True:
                _, reply = await streams.receive(reader)
                heard.set()
                if isinstance(reply, Refusal) and reply.fault == Fault.OUTDATED:
                    return
                if isinstance(reply, Done):
                    answered.set()
                elif isinstance(reply, Refusal):
                    raise wire.ProtocolError(reply.message)
                elif not isinstance(reply, Pong):
                    self._deliver(reply)
                await asyncio.sleep(0)  # a hover does not wait behind a run of results
        except wire.ProtocolError as error:
            self.problem = f"the daemon and the language server disagree: {error}"
        except EOFError:
            pass
        finally:
            sending.cancel()
            watching.cancel()
            writer.transport.abort()

    def _deliver(self, result: object) -> None:
        try:
            self._receive(result)
        except Exception:
            _log.exception("cannot take in a %s", type(result).__name__)
        if not self._has_work():
            self._deaths = 0

    async def _send_edits(self, writer: asyncio.StreamWriter, answered: asyncio.Event) -> None:
        known: dict[str, Buffer] = {}
        while True:
            self._changed.clear()
            now = self._buffers()
            changed = [buffer for path, buffer in now.items() if known.get(path) != buffer]
            closed, known = sorted(known.keys() - now.keys()), now
            if changed or closed:
                answered.clear()
                writer.write(wire.encode_frame(1, Edit(changed, closed)))
                await answered.wait()
            await self._changed.wait()


async def _watch_for_silence(pid: int, writer: asyncio.StreamWriter, heard: asyncio.Event) -> None:
    """Pings a quiet daemon, and replaces it if it stays silent."""
    silence = watchdog.Silence(pid)
    while not silence.is_too_long:
        await asyncio.sleep(watchdog.TICK_SECONDS)
        if heard.is_set():
            heard.clear()
            silence = watchdog.Silence(pid)
        elif silence.tick():
            writer.write(wire.encode_frame(2, Ping()))
    if pid:
        await asyncio.to_thread(watchdog.kill_unresponsive, pid)
    writer.transport.abort()
