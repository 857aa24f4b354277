"""Keeps one client's live kernels built, and tells it of each new result."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from tld._daemon.base.background import first_cause
from tld._daemon.delivery import by_address
from tld._daemon.delivery.by_address import Delivery
from tld._daemon.incremental.watched_file import fault_diagnostic
from tld._daemon.incremental.watcher import Watcher
from tld._errors import ToolchainFault, UsageError
from tld._protocol import fingerprints
from tld._protocol.requests import Fetch, Fetched, Follow, Rebuilt

if TYPE_CHECKING:
    from tld._daemon.app import Daemon

_QUIET_SECONDS = 0.01  # one save is several events
_DOUBT_SECONDS = 0.1  # a file that is half written is no broken edit

_log = logging.getLogger(__name__)


@dataclass
class _Followed:
    number: int
    fetch: Fetch
    told: str  # the key, or the revision of the failure, that the client has
    inputs: dict[str, str] = field(default_factory=dict)
    task: asyncio.Task[None] | None = None


class Following:
    def __init__(self, daemon: "Daemon", send: Callable[[Rebuilt], None]) -> None:
        self._daemon = daemon
        self._send = send
        self._followed: dict[int, _Followed] = {}
        self._wake = asyncio.Event()

    def add(self, request: Follow) -> None:
        self.remove(request.number)
        self._followed[request.number] = _Followed(request.number, request.fetch, request.key)
        self._wake.set()

    def remove(self, number: int) -> None:
        if (followed := self._followed.pop(number, None)) and followed.task:
            followed.task.cancel()

    async def run(self) -> NoReturn:
        watcher = Watcher(lambda _: self._wake.set())
        try:
            while True:
                self._wake.clear()
                for each in self._followed.values():
                    if each.task is None or self._daemon.files.changed(each.inputs, {}):
                        self._start(each)
                if not watcher.watch(self._folders()):
                    await self._wake.wait()
                await asyncio.sleep(_QUIET_SECONDS)
        finally:
            watcher.close()
            for number in list(self._followed):
                self.remove(number)

    def _folders(self) -> set[str]:
        """Those of the inputs, or the nearest that exist, as when a checkout replaces a folder."""
        folders = set()
        for path in {path for each in self._followed.values() for path in each.inputs}:
            for folder in {os.path.dirname(path), os.path.dirname(os.path.realpath(path))}:
                while not os.path.isdir(folder) and folder != os.path.dirname(folder):
                    folder = os.path.dirname(folder)
                folders.add(folder)
        return {each for each in folders if not each.startswith(("/dev", "/proc"))}

    def _start(self, followed: _Followed) -> None:
        if followed.task:
            followed.task.cancel()
        own = self._contents(followed.fetch.file)
        # Until the build has said what it read, any change to what the last one read ends it.
        followed.inputs = {path: fingerprints.of_path(path) for path in followed.inputs} | own
        followed.task = asyncio.create_task(self._build(followed, own))

    async def _build(self, followed: _Followed, own: dict[str, str]) -> None:
        delivery = await self._deliver(followed.fetch)
        fetched, inputs = delivery.fetched, delivery.inputs | own
        # A build that failed early has not looked at all that could mend it.
        followed.inputs = inputs if fetched.library else followed.inputs | inputs
        self._wake.set()
        contents = sorted(fingerprints.aspect_of(v, fingerprints.CONTENT) for v in inputs.values())
        revision = fingerprints.key_of(contents)
        if not fetched.library:
            await asyncio.sleep(_DOUBT_SECONDS)
        news = fetched.key if fetched.library else revision
        if news != followed.told:
            followed.told = news
            self._send(Rebuilt(followed.number, fetched, revision))

    async def _deliver(self, fetch: Fetch) -> Delivery:
        try:
            return await by_address.deliver(self._daemon, fetch)
        except Exception as error:
            cause = first_cause(error)
            if not isinstance(cause, UsageError | ToolchainFault):
                _log.error("following %s failed", fetch.file, exc_info=cause)
            return Delivery(Fetched([fault_diagnostic(fetch.file, cause)]))

    def _contents(self, path: str) -> dict[str, str]:
        data = self._daemon.files.read(path, {})
        if data is None:
            return {path: fingerprints.of_path(path)}
        return {path: fingerprints.of_bytes(data)}
