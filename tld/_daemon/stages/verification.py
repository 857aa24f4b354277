"""Checks each library that was built on cut headers against the whole compiler.

What is still to be checked is in the store, so that a later daemon can do it. The work waits for
idle cores, unless the library is to leave this machine.
"""

import asyncio
import contextlib
import time
from collections import Counter
from typing import Any, NamedTuple

from tld._daemon.base import notices
from tld._daemon.base.background import Background
from tld._daemon.base.scheduler import Flight, Flights, Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.diagnostics import device_findings
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied, ServerSpec
from tld._errors import ToolchainFault
from tld._protocol import jobs
from tld._protocol.jobs import DeviceBinary, Library
from tld._store.store import LIBRARY, UNVERIFIED

_QUIET_SECONDS = 3.0  # so that the pause between two edits does not pass for idleness


class Unverified(NamedTuple):
    job: jobs.Compile
    device_key: str
    device_identity: str
    frontend: str
    python: str
    environ: dict[str, str]


class Verifier:
    def __init__(
        self, cache: Cache, executor: Executor, background: Background, counters: Counter[str]
    ) -> None:
        self._cache = cache
        self._executor = executor
        self._background = background
        self._counters = counters
        self._flights = Flights()
        self._for_the_team = Background(background)
        self._waiting: dict[str, Scope] = {}
        self._idlers: set[asyncio.Task[None]] = set()

    def note(self, key: str, toolchain: Toolchain, job: jobs.Compile, device_key: str) -> None:
        spec, identity = toolchain.spec, toolchain.info.device_identity
        entry = Unverified(
            job, device_key, identity, spec.frontend, spec.python, dict(spec.environ)
        )
        self._cache.put(UNVERIFIED, key, entry)

    def can_verify(self, key: str) -> bool:
        return self._cache.get(UNVERIFIED, key, Unverified) is not None

    def schedule(self, scope: Scope, key: str) -> None:
        """An editor's libraries are not served, and come here again once their text is saved."""
        if self._cache.shares(scope):
            self._for_the_team.start(self.verify(scope, key, Urgency.BACKGROUND))
        elif not scope.in_editor:
            self._waiting[key] = scope
            if len(self._idlers) < self._executor.slots.size:
                self._idlers.add(idler := asyncio.create_task(self._when_idle()))
                idler.add_done_callback(self._idlers.discard)

    async def catch_up(self) -> None:
        """Wait for those that the team's cache is to get."""
        await self._for_the_team.catch_up()

    async def verify_stored(self, scope: Scope, keys: list[str] | None) -> None:
        if keys is None:
            keys = [entry.key for entry in self._cache.store.entries() if entry.kind == UNVERIFIED]
        await asyncio.gather(*(self.verify(scope, key, Urgency.CLIENT) for key in keys))

    async def verify(self, scope: Scope, key: str, urgency: Urgency) -> None:
        """A library that cannot be verified now stays as it is."""
        with contextlib.suppress(ToolchainFault, JobDied):
            await self._flights.join(key, urgency, lambda flight: self._verify(scope, key, flight))

    def close(self) -> None:
        for idler in self._idlers:
            idler.cancel()

    async def _when_idle(self) -> None:
        while self._waiting:
            quiet_for = time.monotonic() - self._executor.slots.last_busy
            if quiet_for < _QUIET_SECONDS:
                await asyncio.sleep(_QUIET_SECONDS - quiet_for)
            else:
                key, scope = self._waiting.popitem()  # the newest is the likeliest to be in use
                await self.verify(scope, key, Urgency.IDLE)

    async def _verify(self, scope: Scope, key: str, flight: Flight[None]) -> None:
        entry = self._cache.get(UNVERIFIED, key, Unverified)
        library = self._cache.get(LIBRARY, key, Library)
        if entry and library and library.verification == "pending":
            spec = ServerSpec(entry.frontend, entry.python, tuple(entry.environ.items()))
            toolchain = await self._executor.toolchain_of(spec)
            if toolchain.info.device_identity != entry.device_identity:
                return
            results: list[Any] = []
            job = jobs.Verify(entry.job)
            await self._executor.run(scope, toolchain, job, flight.ticket, results.append)
            self._conclude(scope, key, entry, library, {type(one): one for one in results})
        self._cache.remove(UNVERIFIED, key)

    def _conclude(
        self, scope: Scope, key: str, entry: Unverified, library: Library, results: dict[type, Any]
    ) -> None:
        binary: DeviceBinary = results[DeviceBinary]
        self._counters["verifications"] += 1
        if not binary.code:
            self._cache.remove("device", entry.device_key)
            self._cache.remove(LIBRARY, key)
            self._report(library, f"is withdrawn, for {binary.compiler} rejects it")
            return
        self._cache.put("device", entry.device_key, binary)
        library = library._replace(verification="same")
        if linked := results.get(jobs.Linked):
            library = library._replace(
                code=linked.code,
                compiler=binary.compiler,
                launches=device_findings.with_usage(library.launches, binary),
                verification="replaced",
            )
            self._report(library, f"is replaced, for whole {binary.compiler} gives other code")
        self._cache.publish(scope, LIBRARY, key, library)

    def _report(self, library: Library, what: str) -> None:
        message = (
            f"the fast build of `{library.signature.name}` for {library.target} {what}; "
            "restart the programs that have loaded it"
        )
        notices.warn(message)
        self._background.failures.append(message)
