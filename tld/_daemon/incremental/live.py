"""This module keeps one client's live kernels built, and tells it of each new result."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tld._daemon.base.resolver import Resolver
from tld._daemon.base.scope import Client, Requester
from tld._daemon.delivery.by_address import LibrarySources, deliver
from tld._daemon.diagnostics import locate
from tld._daemon.incremental.inputs import InputTracker
from tld._protocol import fingerprints
from tld._protocol.requests import Fetch, Fetched, Follow, Rebuilt
from tld._source.addresses import Place

_FAILURE_DELAY_SECONDS = 0.1  # so that a half-written file is not reported as a broken edit


@dataclass(eq=False)
class _Followed:
    number: int
    fetch: Fetch
    last_sent: str  # the key, or the revision of the failure, that the client has
    task: asyncio.Task[None] | None = None


class LiveKernels:
    """Rebuilds each followed kernel when its inputs change, and sends the result if it is new."""

    def __init__(
        self, resolver: Resolver, libraries: LibrarySources, send: Callable[[Rebuilt], None]
    ) -> None:
        self._resolver = resolver
        self._libraries = libraries
        self._send = send
        self._followed: dict[int, _Followed] = {}
        self._tracker: InputTracker[_Followed] = InputTracker(libraries.files, with_installed=True)

    def add(self, request: Follow) -> None:
        self.remove(request.number)
        self._followed[request.number] = _Followed(request.number, request.fetch, request.key)
        self._start(self._followed[request.number])

    def remove(self, number: int) -> None:
        if (followed := self._followed.pop(number, None)) and followed.task:
            self._tracker.end(followed)
            followed.task.cancel()

    async def run(self) -> NoReturn:
        try:
            while True:
                for followed in (await self._tracker.changes()).outdated:
                    self._start(followed)
        finally:
            self._tracker.close()
            for number in list(self._followed):
                self.remove(number)

    def _start(self, followed: _Followed) -> None:
        if followed.task:
            followed.task.cancel()
        note_inputs = self._tracker.begin(followed)
        requester = Requester(
            followed.fetch.context, client=Client.PROGRAM, note_inputs=note_inputs
        )
        followed.task = asyncio.create_task(self._build(followed, requester))

    async def _build(self, followed: _Followed, requester: Requester) -> None:
        fetch = followed.fetch
        try:
            resolved = await self._resolver.kernel_at(requester, Place(fetch.file, fetch.name))
            fetched = (await deliver(self._libraries, resolved, fetch.specialization)).fetched
        except Exception as error:
            fetched = Fetched([locate.of_fault(fetch.file, error)])
        inputs = self._tracker.inputs_of(followed).values()
        contents = (fingerprints.aspect_of(known, fingerprints.CONTENT) for known in inputs)
        revision = fingerprints.key_of(sorted(filter(None, contents)))
        if not fetched.library:
            await asyncio.sleep(_FAILURE_DELAY_SECONDS)
        state = fetched.key if fetched.library else revision
        if state != followed.last_sent:
            followed.last_sent = state
            self._send(Rebuilt(followed.number, fetched, revision))
