"""This module runs the stages after lowering: the device and host compiles, and the link.

Each is keyed by its own inputs alone, so a stage whose output did not change stops the rebuild.
"""

import contextlib
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from tld import _device_compiler
from tld._daemon.base import notices
from tld._daemon.base.files import Files
from tld._daemon.base.scheduler import Flight, SingleFlight, Ticket
from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.diagnostics import crashes, device_findings
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied
from tld._daemon.stages import header_list, users_code
from tld._daemon.stages.collect import results_of
from tld._daemon.stages.lowerings import Lowerings, NotBuilt, lower_key
from tld._daemon.stages.verification import Verifier, library_of
from tld._errors import ToolchainFault
from tld._protocol import fingerprints, jobs
from tld._protocol.jobs import DeviceBinary, HostObject, Library, Lowered, Unit
from tld._protocol.model import Finding
from tld._store.store import LIBRARY

_ATTEMPTS = 3


class HeadersChanged(ToolchainFault):
    """The compiler may have read other headers than the key says, so its result is not kept."""

    def __init__(self) -> None:
        super().__init__("the kernel's headers keep changing, or the preprocessor rejects them")


class LinkResult(NamedTuple):
    """Holds a library with its findings, and the plan that it was finally built by."""

    plan: "Plan"
    library: Library | None  # None if the kernel is at fault
    findings: list[Finding]
    was_ready: bool


@dataclass(frozen=True)
class Plan:
    """Holds the inputs and the keys of the stages after lowering."""

    key: str
    lower_key: str
    device_key: str
    host_key: str
    device: jobs.DeviceInput
    includes: header_list.Includes


def _may_be_unverified(scope: Scope, own_code: str, includes: header_list.Includes) -> bool:
    """Tells whether the client may get a library from cut headers before it is verified.

    A check always may. A program may if all of the code is generated, and a file never may.
    """
    if scope.purpose == "check" or scope.in_editor:
        return True
    has_users_c = own_code or includes.headers or includes.system_headers or includes.change_macros
    return scope.purpose == "run" and not has_users_c


class Compilation:
    """Turns lowered kernels into libraries, and compiles only what the cache lacks."""

    def __init__(
        self,
        files: Files,
        cache: Cache,
        executor: Executor,
        lowerings: Lowerings,
        verifier: Verifier,
        counters: Counter[str],
    ) -> None:
        self._files = files
        self._cache = cache
        self._executor = executor
        self.lowerings = lowerings
        self._verifier = verifier
        self._counters = counters
        self._flights = SingleFlight()
        self._headers = header_list.HeaderLists(files, cache, executor)

    async def plan(self, scope: Scope, toolchain: Toolchain, unit: Unit, lowered: Lowered) -> Plan:
        """Lists a kernel's headers, and works out the inputs and keys of its compile."""
        info = toolchain.info
        source = "" if lowered.precompiled else lowered.device_source
        own = await users_code.find(unit, lowered)
        includes = await self._headers.of(
            scope, toolchain, source, unit.target, unit.device_flags, own
        )
        scope.note_inputs(includes.inputs)
        compiler = unit.device_compiler or scope.settings.device_compiler
        lowering = lower_key(toolchain, unit)
        device = fingerprints.key_of(
            info.device_identity,
            source,
            unit.target,
            includes.portable,
            includes.is_complete,
            compiler,
        )
        host = fingerprints.key_of(
            info.host_identity, lowered.host_source, lowered.embedding is None
        )
        cwd = scope.context.cwd if includes.in_place or not includes.is_complete else ""
        return Plan(
            key=fingerprints.key_of(lowering, device, host),
            lower_key=lowering,
            device_key=device,
            host_key=host,
            device=jobs.DeviceInput(
                source=source,
                target=unit.target,
                flags=includes.flags,
                headers=includes.headers,
                compiler=compiler,
                cwd=cwd,
                may_cut=_may_be_unverified(scope, own, includes),
                system_headers=includes.system_headers,
            ),
            includes=includes,
        )

    async def link(
        self, scope: Scope, toolchain: Toolchain, unit: Unit, lowered: Lowered, plan: Plan
    ) -> LinkResult:
        """Returns a plan's library, and plans again if a header changes during the compile."""
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(HeadersChanged):
                return await self._link(scope, toolchain, unit, lowered, plan)
            plan = await self.plan(scope, toolchain, unit, lowered)
        raise HeadersChanged

    async def _link(
        self, scope: Scope, toolchain: Toolchain, unit: Unit, lowered: Lowered, plan: Plan
    ) -> LinkResult:
        """Finds or compiles a library, and has it verified first if this client needs that."""

        def must_wait_for(library: Library) -> bool:
            if library.unverified is None:
                return False
            return scope.purpose == "file" or (
                library.unverified.is_cut and not plan.device.may_cut
            )

        def is_quicker_to_compile(library: Library) -> bool:
            """Tells whether a whole compile will do, where verifying would also lower again."""
            has_both = bool(library.unverified and library.unverified.unit)
            return has_both and must_wait_for(library) and scope.purpose != "file"

        async def work(flight: Flight[Any]) -> tuple[Library | None, list[Finding]]:
            stored = self._cache.get(LIBRARY, plan.key, Library)
            if stored and not is_quicker_to_compile(stored):
                return stored, stored.findings
            try:
                return await self._compile(scope, toolchain, unit, lowered, plan, flight.ticket)
            except JobDied as death:
                doing = "compiling the device code"
                return None, [crashes.finding_for(death, doing, scope, toolchain)]

        library = await self._cache.find(scope, LIBRARY, plan.key, Library)
        ready = library is not None and not must_wait_for(library)
        if not (ready or scope.may_compile):
            raise NotBuilt
        if library is None:
            library, findings = await self._flights.join(plan.key, scope.urgency, work)
        while library and must_wait_for(library):
            if not is_quicker_to_compile(library):
                library = await self._verifier.verify(scope, plan.key, library, scope.urgency)
            if library is None or is_quicker_to_compile(library):  # a compile places the errors
                library, findings = await self._flights.join(plan.key, scope.urgency, work)
        if library:
            findings = library.findings
        if library and library.unverified:
            self._verifier.schedule(scope, plan.key)
        paths = list(map(os.path.realpath, plan.includes.headers))
        return LinkResult(plan, library, device_findings.in_headers(findings, paths), ready)

    async def try_device_compiler(
        self, scope: Scope, toolchain: Toolchain, target: str
    ) -> DeviceBinary:
        """Compiles an empty kernel, with the flags that the client's environment adds."""
        source = 'extern "C" __global__ void empty() {}\n'
        includes = await self._headers.of(scope, toolchain, source, target, [])
        cwd = scope.context.cwd if includes.in_place else ""
        compiler = scope.settings.device_compiler
        device = jobs.DeviceInput(source, target, includes.flags, includes.headers, compiler, cwd)
        results = await self.collect(scope, toolchain, jobs.CompileDevice(device))
        binary: DeviceBinary = results[-1]
        return binary._replace(code=binary.code[:1])  # enough to show that there is code

    async def collect(self, scope: Scope, toolchain: Toolchain, job: object) -> list[Any]:
        """Runs a job whose results are not stored, and returns them."""
        ticket = Ticket(scope.urgency)
        return await results_of(
            self._executor, scope, toolchain, job, ticket, "compiling", may_be_partial=True
        )

    async def _compile(
        self,
        scope: Scope,
        toolchain: Toolchain,
        unit: Unit,
        lowered: Lowered,
        plan: Plan,
        ticket: Ticket,
    ) -> tuple[Library | None, list[Finding]]:
        """Runs the job that compiles and links, and stores each of its results."""
        device = plan.device
        if self._verifier.rejection_of(plan.key):
            device = device._replace(may_cut=False)
        binary = self._cache.get("device", plan.device_key, DeviceBinary)
        if binary and binary.cut and not device.may_cut:
            binary = None
        if not device.source:
            binary = DeviceBinary("none")
        code = b""

        def headers_match_key() -> bool:
            read_in_place = plan.includes.inputs if device.cwd else device.system_headers
            return plan.includes.is_complete and not self._files.changed(read_in_place, {})

        def receive(result: object) -> None:
            nonlocal binary, code
            if isinstance(result, DeviceBinary):
                binary = result
                self._counters["device_compiles"] += 1
                # A failure may be fixed by a system header, which no key covers.
                if result.code and headers_match_key():
                    self._cache.put("device", plan.device_key, result)
            elif isinstance(result, HostObject):
                self._cache.put("host", plan.host_key, result)
            elif isinstance(result, jobs.Linked):
                code = result.code

        def job() -> jobs.Compile:
            """Makes the job, with any host object that another job has compiled by now."""
            host = self._cache.get("host", plan.host_key, HostObject)
            return jobs.Compile(device, lowered.host_source, lowered.embedding, binary, host)

        await self._executor.run(scope, toolchain, job(), ticket, receive, after_waiting=job)
        assert binary is not None
        if binary.notice:
            notices.warn(binary.notice)
        library = library_of(lowered, binary, code, device.target)
        if not code:
            return None, library.findings
        if not headers_match_key():
            raise HeadersChanged
        if binary.cut or lowered.is_unverified:
            unverified = self._verifier.describe(toolchain, job(), unit, lowered, plan.device_key)
            library = library._replace(verification="pending", unverified=unverified)
        elif binary.compiler == _device_compiler.CUT:
            library = library._replace(verification="same")
        self._cache.publish(scope, LIBRARY, plan.key, library)
        return library, library.findings
