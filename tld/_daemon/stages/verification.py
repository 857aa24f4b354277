"""Checks each library that was built on cut headers against the whole compiler.

Such a library carries all that this takes. One that may have been served is also listed in the
store until it is checked, for a later daemon and for the programs that hold it. The work waits for
idle cores, unless somebody needs its result.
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
from tld._daemon.diagnostics import crashes, device_findings
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied, ServerSpec
from tld._errors import ToolchainFault, UsageError
from tld._protocol import fingerprints, jobs
from tld._protocol.jobs import DeviceBinary, Library, Lowered, Unverified
from tld._protocol.model import Context
from tld._settings import Settings
from tld._store.rejections import REJECTION, Rejection
from tld._store.store import LIBRARY, UNVERIFIED

_QUIET_SECONDS = 3.0  # so that the pause between two edits does not pass for idleness


class _Listed(NamedTuple):
    """The entry that lists a library as unverified. Only its presence matters."""


class _Unverifiable(ToolchainFault):
    """What the library was built with is gone, so no later attempt can succeed."""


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
        self._waiting: dict[str, Scope | None] = {}  # None for what an earlier daemon left
        self._idlers: set[asyncio.Task[None]] = set()
        self._started = time.monotonic()

    def describe(
        self, toolchain: Toolchain, job: jobs.Compile, lowered: Lowered, device_key: str
    ) -> Unverified:
        """Return what the library that `job` has built is to carry until it is verified."""
        spec = toolchain.spec
        return Unverified(
            job=job._replace(host_object=None),
            lowered=lowered._replace(script="", host_source="", embedding=None, said=[]),
            device_key=device_key,
            device_identity=toolchain.info.device_identity,
            frontend=spec.frontend,
            python=spec.python,
            environ=dict(spec.environ),
            store=self._cache.store.root,
        )

    def rejection_of(self, key: str) -> Rejection | None:
        return self._cache.get(REJECTION, key, Rejection)

    def schedule(self, scope: Scope, key: str) -> None:
        """An editor's libraries are not served, and come here again once their text is saved."""
        if scope.in_editor:
            return
        if self._cache.get(UNVERIFIED, key, _Listed) is None:
            self._cache.put(UNVERIFIED, key, _Listed())
        if self._cache.shares(scope):
            self._for_the_team.start(self._try(scope, key, Urgency.BACKGROUND))
        else:
            self._wait_for_idleness(key, scope)

    def resume(self) -> None:
        """Schedule the verifications that earlier daemons left undone."""
        for key in self._cache.store.keys(UNVERIFIED):
            self._wait_for_idleness(key, None)

    async def catch_up(self) -> None:
        """Wait for those that the team's cache is to get."""
        await self._for_the_team.catch_up()

    async def verify_stored(self, scope: Scope, keys: list[str] | None) -> dict[str, str]:
        """Verify these or all that are listed, and return by key why any attempt failed."""
        keys = self._cache.store.keys(UNVERIFIED) if keys is None else keys
        faults = await asyncio.gather(*(self._try(scope, key, Urgency.CLIENT) for key in keys))
        return {key: fault for key, fault in zip(keys, faults, strict=True) if fault}

    async def verify(
        self, scope: Scope, key: str, library: Library, urgency: Urgency
    ) -> Library | None:
        """Return the right library, or None if the whole compiler rejects the kernel.

        Raises ToolchainFault if there is no result, and the library then stays unverified.
        """
        return await self._flights.join(
            key, urgency, lambda flight: self._verify(scope, key, library, flight)
        )

    def close(self) -> None:
        for idler in self._idlers:
            idler.cancel()

    def _wait_for_idleness(self, key: str, scope: Scope | None) -> None:
        self._waiting[key] = scope
        if len(self._idlers) < self._executor.slots.size:
            self._idlers.add(idler := asyncio.create_task(self._when_idle()))
            idler.add_done_callback(self._idlers.discard)

    async def _when_idle(self) -> None:
        while self._waiting:
            quiet_for = time.monotonic() - max(self._started, self._executor.slots.last_busy)
            if quiet_for < _QUIET_SECONDS:
                await asyncio.sleep(_QUIET_SECONDS - quiet_for)
            else:
                key, scope = self._waiting.popitem()  # the newest is the likeliest to be in use
                await self._try(scope, key, Urgency.IDLE)

    async def _try(self, scope: Scope | None, key: str, urgency: Urgency) -> str:
        """Verify a stored library, and return what went wrong if another attempt may succeed."""
        library = self._cache.get(LIBRARY, key, Library)
        if library is None or library.unverified is None:
            self._cache.remove(UNVERIFIED, key)
            return ""
        context = Context(library.unverified.python, "/", library.unverified.environ)
        try:
            with contextlib.suppress(_Unverifiable):
                await self.verify(
                    scope or Scope(context, settings=Settings("/")), key, library, urgency
                )
        except ToolchainFault as fault:
            self._background.failures.append(f"{_name(library)} is not yet verified: {fault}")
            return str(fault)
        return ""

    async def _verify(
        self, scope: Scope, key: str, library: Library, flight: Flight[Library | None]
    ) -> Library | None:
        stored, rejection = self._cache.get(LIBRARY, key, Library), self.rejection_of(key)
        right: Library | None = stored or library
        if stored is None and rejection and rejection.is_withdrawn:
            right = None
        if right and right.unverified:
            try:
                results = await self._run(scope, right.unverified, flight)
            except _Unverifiable:
                self._cache.remove(UNVERIFIED, key)
                raise
            right = self._conclude(scope, key, right, results)
        self._cache.remove(UNVERIFIED, key)  # last, since this is what tells programs
        return right

    async def _run(
        self, scope: Scope, unverified: Unverified, flight: Flight[Any]
    ) -> dict[type, Any]:
        """Run the whole compiler, and return its results by their types."""
        toolchain = await self._toolchain(scope, unverified)
        job = jobs.Verify(unverified.job, is_urgent=flight.ticket.urgency != Urgency.IDLE)
        results: list[Any] = []
        try:
            await self._executor.run(scope, toolchain, job, flight.ticket, results.append)
        except JobDied as death:
            finding = crashes.finding_for(death, "verifying", scope, toolchain)
            raise ToolchainFault(finding.message) from None
        for path, fingerprint in unverified.job.device.system_headers.items():
            if not fingerprints.holds(path, fingerprint):
                raise _Unverifiable(f"{path} has changed since it was built")
        return {type(result): result for result in results}

    async def _toolchain(self, scope: Scope, unverified: Unverified) -> Toolchain:
        """Find the toolchain that built a library. Its interpreter may be gone, but not a twin."""
        spec = ServerSpec(unverified.frontend, unverified.python, tuple(unverified.environ.items()))
        try:
            toolchain = await self._executor.toolchain_of(spec)
        except (ToolchainFault, UsageError):
            try:
                toolchain = await self._executor.toolchain(scope, unverified.frontend)
            except UsageError as error:
                raise _Unverifiable(str(error)) from None
        if toolchain.info.device_identity != unverified.device_identity:
            raise _Unverifiable("tld or the toolchain has changed since it was built")
        return toolchain

    def _conclude(
        self, scope: Scope, key: str, library: Library, results: dict[type, Any]
    ) -> Library | None:
        binary: DeviceBinary = results[DeviceBinary]
        unverified = library.unverified
        assert unverified is not None
        self._counters["verifications"] += 1
        if not binary.code:
            what = f"is withdrawn, for {binary.compiler} rejects it: {binary.messages[0].message}"
            self._reject(key, f"{_name(library)} {what}", is_withdrawn=True)
            self._cache.remove("device", unverified.device_key)
            self._cache.remove(LIBRARY, key)
            return None
        if linked := results.get(jobs.Linked):
            what = f"is replaced, for whole {binary.compiler} gives other code"
            self._reject(key, f"{_name(library)} {what}", is_withdrawn=False)
            library = library_of(unverified.lowered, binary, linked.code, library.target)
        library = library._replace(verification="replaced" if linked else "same", unverified=None)
        self._cache.put("device", unverified.device_key, binary)
        if self._cache.shares(scope):
            self._cache.publish(scope, LIBRARY, key, library)
        else:
            self._cache.put(LIBRARY, key, library)
        return library

    def _reject(self, key: str, message: str, is_withdrawn: bool) -> None:
        notices.warn(message)
        self._cache.put(REJECTION, key, Rejection(message, time.time(), is_withdrawn))


def library_of(lowered: Lowered, binary: DeviceBinary, code: bytes, target: str) -> Library:
    """Give linked code its manifest, all but the state of its verification."""
    assert lowered.signature is not None
    launches = device_findings.with_usage(lowered.launches, binary)
    return Library(
        code=code,
        signature=lowered.signature,
        target=target,
        device_source=lowered.device_source,
        compiler=binary.compiler,
        launches=launches,
        findings=device_findings.findings(lowered, binary, launches),
        digest=binary.digest,
    )


def _name(library: Library) -> str:
    return f"the fast build of `{library.signature.name}` for {library.target}"
