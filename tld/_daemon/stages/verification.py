"""This module checks each library from cut headers or a fast lowering against stock's.

Such a library carries all that this takes. One that may have been served is also listed in the
store until it is checked, for a later daemon and for the programs that hold it. The work waits for
idle cores, unless somebody needs its result.
"""

import asyncio
import contextlib
import time
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

from tld._daemon.base import notices
from tld._daemon.base.background import Background
from tld._daemon.base.scheduler import Flight, SingleFlight, Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.diagnostics import device_findings
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import ServerSpec
from tld._daemon.stages.collect import results_of
from tld._daemon.stages.lowerings import Lowerings, agree
from tld._errors import ToolchainFault, UsageError
from tld._protocol import fingerprints, jobs
from tld._protocol.jobs import DeviceBinary, Library, Lowered, Unit, Unverified, Verification
from tld._protocol.model import Context
from tld._settings import Settings
from tld._store.rejections import REJECTION, Rejection
from tld._store.store import LIBRARY, UNVERIFIED

_QUIET_SECONDS = 3.0  # so that the pause between two edits does not pass for idleness


class _Listed(NamedTuple):
    """Lists a library as unverified in the store. Only the entry's presence matters."""


class _StockBuild(NamedTuple):
    """Holds what stock makes of a kernel. It is linked only if it differs from the fast build."""

    lowered: Lowered
    binary: DeviceBinary
    linked: jobs.Linked | None = None
    has_other_source: bool = False


class _Unverifiable(ToolchainFault):
    """What the library was built with is gone, so no later attempt can succeed."""


class Verifier:
    """Confirms, replaces or withdraws unverified libraries."""

    def __init__(
        self,
        cache: Cache,
        executor: Executor,
        lowerings: Lowerings,
        background: Background,
        counters: Counter[str],
    ) -> None:
        self._cache = cache
        self._executor = executor
        self._lowerings = lowerings
        self._background = background
        self._counters = counters
        self._flights = SingleFlight()
        self._team_verifications = Background(background)
        self._waiting: dict[str, Scope | None] = {}  # None for what an earlier daemon left
        self._idle_tasks: set[asyncio.Task[None]] = set()
        self._started = time.monotonic()

    def describe(
        self, toolchain: Toolchain, job: jobs.Compile, unit: Unit, lowered: Lowered, device_key: str
    ) -> Unverified:
        """Returns what the library that `job` has built is to carry until it is verified."""
        spec = toolchain.spec
        return Unverified(
            job=job._replace(host_object=None),
            lowered=lowered._replace(
                script="", host_source="", embedding=None, compiler_warnings=[]
            ),
            device_key=device_key,
            device_identity=toolchain.info.device_identity,
            frontend=spec.frontend,
            python=spec.python,
            environ=dict(spec.environ),
            store=self._cache.store.root,
            unit=unit if lowered.is_unverified else None,
            compiler_identity=toolchain.info.compiler_identity,
        )

    def rejection_of(self, key: str) -> Rejection | None:
        """Returns the notice that a library was replaced or withdrawn, if it was."""
        return self._cache.get(REJECTION, key, Rejection)

    def schedule(self, scope: Scope, key: str) -> None:
        """Lists a library as unverified, and has it verified later.

        An editor's libraries are skipped. They are not served, and come here again once they are.
        """
        if scope.in_editor:
            return
        if self._cache.get(UNVERIFIED, key, _Listed) is None:
            self._cache.put(UNVERIFIED, key, _Listed())
        if self._cache.shares(scope):
            self._team_verifications.start(self._verify_by_key(scope, key, Urgency.BACKGROUND))
        else:
            self._wait_for_idleness(key, scope)

    def resume(self) -> None:
        """Schedules the verifications that earlier daemons left undone."""
        for key in self._cache.store.keys(UNVERIFIED):
            self._wait_for_idleness(key, None)

    async def catch_up(self) -> None:
        """Waits for the verification of the libraries that are to go to the team's cache."""
        await self._team_verifications.catch_up()

    async def verify_stored(self, scope: Scope, keys: list[str] | None) -> dict[str, str]:
        """Verifies these libraries or all that are listed, and returns the faults by key."""
        keys = self._cache.store.keys(UNVERIFIED) if keys is None else keys
        faults = await asyncio.gather(
            *(self._verify_by_key(scope, key, Urgency.CLIENT) for key in keys)
        )
        return {key: fault for key, fault in zip(keys, faults, strict=True) if fault}

    async def verify(
        self, scope: Scope, key: str, library: Library, urgency: Urgency
    ) -> Library | None:
        """Returns the right library, or None if the whole compiler rejects the kernel.

        Raises ToolchainFault if there is no result, and the library then stays unverified.
        """
        return await self._flights.join(
            key, urgency, lambda flight: self._verify(scope, key, library, flight)
        )

    def close(self) -> None:
        for task in self._idle_tasks:
            task.cancel()

    def _wait_for_idleness(self, key: str, scope: Scope | None) -> None:
        self._waiting[key] = scope
        if len(self._idle_tasks) < self._executor.slots.size:
            self._idle_tasks.add(task := asyncio.create_task(self._when_idle()))
            task.add_done_callback(self._idle_tasks.discard)

    async def _when_idle(self) -> None:
        while self._waiting:
            quiet_for = time.monotonic() - max(self._started, self._executor.slots.last_busy)
            if quiet_for < _QUIET_SECONDS:
                await asyncio.sleep(_QUIET_SECONDS - quiet_for)
            else:
                key, scope = self._waiting.popitem()  # the newest is the likeliest to be in use
                await self._verify_by_key(scope, key, Urgency.IDLE)

    async def _verify_by_key(self, scope: Scope | None, key: str, urgency: Urgency) -> str:
        """Verifies a stored library, and returns what went wrong if another attempt may succeed."""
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
                stock = await self._stock_build(scope, right.unverified, flight)
            except _Unverifiable:
                self._cache.remove(UNVERIFIED, key)
                raise
            right = self._apply_result(scope, key, right, stock)
        self._cache.remove(UNVERIFIED, key)  # last, since this is what tells programs
        return right

    async def _stock_build(
        self, scope: Scope, unverified: Unverified, flight: Flight[Any]
    ) -> _StockBuild:
        """Redoes as stock would the steps that took a short cut, side by side."""
        toolchain, fast = await self._toolchain(scope, unverified), unverified.job
        assert fast.binary is not None
        lowering = None
        if unverified.unit:
            lowering = asyncio.create_task(
                self._lowerings.verified(scope, toolchain, unverified.unit, flight.ticket.urgency)
            )
            flight.ticket.on_urgency_raised = partial(
                self._lowerings.raise_urgency, toolchain, unverified.unit
            )
        try:
            stock = _StockBuild(unverified.lowered, fast.binary)
            if unverified.is_cut:
                results = await self._run(scope, toolchain, jobs.Verify(fast), flight)
                stock = _StockBuild(stock.lowered, results[DeviceBinary], results.get(jobs.Linked))
            lowered = await lowering if lowering else None
        finally:
            if lowering and not lowering.cancel():
                lowering.exception()  # it is of no interest if the compile has failed too
        if lowered and not _is_built_from(unverified, lowered):
            stock = await self._compile_anew(scope, toolchain, fast.device, lowered, flight)
        for path, fingerprint in fast.device.system_headers.items():
            if not fingerprints.holds(path, fingerprint):
                raise _Unverifiable(f"{path} has changed since it was built")
        return stock

    async def _compile_anew(
        self,
        scope: Scope,
        toolchain: Toolchain,
        earlier: jobs.DeviceInput,
        lowered: Lowered,
        flight: Flight[Any],
    ) -> _StockBuild:
        """Compiles stock's lowering, which differs from the one in the library."""
        if lowered.signature is None:
            message = jobs.CompilerMessage("error", lowered.findings[0].message, 0)
            return _StockBuild(lowered, DeviceBinary("stock", messages=[message]), None, True)
        device = earlier._replace(source=lowered.device_source, may_cut=False)
        job = jobs.Compile(device, lowered.host_source, lowered.embedding)
        results = await self._run(scope, toolchain, job, flight)
        return _StockBuild(lowered, results[DeviceBinary], results.get(jobs.Linked), True)

    async def _run(
        self, scope: Scope, toolchain: Toolchain, job: object, flight: Flight[Any]
    ) -> dict[type, Any]:
        """Runs a job, and returns its results by their types."""
        results = await results_of(
            self._executor, scope, toolchain, job, flight.ticket, "verifying"
        )
        return {type(result): result for result in results}

    async def _toolchain(self, scope: Scope, unverified: Unverified) -> Toolchain:
        """Returns the toolchain that built a library, or the client's if that is identical."""
        spec = ServerSpec(unverified.frontend, unverified.python, tuple(unverified.environ.items()))
        try:
            toolchain = await self._executor.toolchain_of(spec)
        except (ToolchainFault, UsageError):
            try:
                toolchain = await self._executor.toolchain(scope, unverified.frontend)
            except UsageError as error:
                raise _Unverifiable(str(error)) from None
        info = toolchain.info
        has_other_compiler = (
            unverified.unit and info.compiler_identity != unverified.compiler_identity
        )
        if has_other_compiler or info.device_identity != unverified.device_identity:
            raise _Unverifiable("tld or the toolchain has changed since it was built")
        return toolchain

    def _apply_result(
        self, scope: Scope, key: str, library: Library, stock: _StockBuild
    ) -> Library | None:
        """Confirms, replaces or withdraws a stored library, according to stock's build."""
        unverified, binary = library.unverified, stock.binary
        assert unverified is not None
        self._counters["verifications"] += 1
        if not binary.code and binary.messages:
            what = f"is withdrawn, for {binary.compiler} rejects it: {binary.messages[0].message}"
            self._reject(key, f"{_name(library)} {what}", is_withdrawn=True)
            self._cache.remove("device", unverified.device_key)
            self._cache.remove(LIBRARY, key)
            return None
        if stock.linked:
            reference = "stock's lowering" if stock.has_other_source else f"whole {binary.compiler}"
            what = f"is replaced, for {reference} gives other code"
            self._reject(key, f"{_name(library)} {what}", is_withdrawn=False)
            library = library_of(stock.lowered, binary, stock.linked.code, library.target)
        verification: Verification = "replaced" if stock.linked else "same"
        library = library._replace(verification=verification, unverified=None)
        if unverified.is_cut and not stock.has_other_source:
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
    """Returns a library of this linked code, without the state of its verification."""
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


def _is_built_from(unverified: Unverified, lowered: Lowered) -> bool:
    return agree(unverified.lowered._replace(host_source=unverified.job.host_source), lowered)


def _name(library: Library) -> str:
    return f"the fast build of `{library.signature.name}` for {library.target}"
