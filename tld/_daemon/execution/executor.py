"""The executor runs each job: it waits for a slot, finds a server, and retries after a kill.

With the `executor` setting, the jobs that read no local files go to a Ray cluster instead.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from tld._daemon.base import machine
from tld._daemon.base.background import first_cause
from tld._daemon.base.scheduler import Slots, Ticket, Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.execution.job_watch import JobWatch
from tld._daemon.execution.ray_clusters import Clusters
from tld._daemon.execution.toolchain_server import Deliver, JobDied, ServerLost, ServerSpec
from tld._daemon.execution.toolchains import ToolchainChanged, Toolchains, spec_for
from tld._errors import ToolchainFault
from tld._protocol.dry_runs import DryRun
from tld._protocol.jobs import (
    Assignment,
    Compile,
    DeviceInput,
    Elaborate,
    Guards,
    Lower,
    ToolchainInfo,
    TryLowering,
)

_ATTEMPTS = 5
_LEAST_FREE_BYTES = 16 << 20

_log = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Toolchain:
    """A toolchain is how to start a compiler's server, with what that server reported of itself."""

    spec: ServerSpec
    info: ToolchainInfo


class Executor:
    """Runs jobs for all of the daemon's stages. Tests replace it with a scripted one."""

    def __init__(self, toolchains: Toolchains, counters: Counter[str] | None = None) -> None:
        self._toolchains = toolchains
        self._clusters = Clusters(Counter() if counters is None else counters)
        self._memory_limit = machine.job_memory_limit()
        self._default_slots = machine.job_slots()
        self.slots = Slots(self._default_slots)

    @property
    def running(self) -> int:
        return sum(len(slots.running) for slots in (self.slots, *self._clusters.slots))

    @property
    def queued(self) -> int:
        return sum(slots.queued for slots in (self.slots, *self._clusters.slots))

    async def toolchain(self, scope: Scope, frontend: str) -> Toolchain:
        """Returns the toolchain that the client means for a frontend.

        Only a started server can say which environment variables its compiler reads. If the client
        sets one of those, the look-up is repeated with that variable in the server's environment.
        """
        spec, environ = spec_for(scope, frontend), scope.context.environ
        while True:
            toolchain = await self.toolchain_of(spec)
            spec = self._toolchains.with_import_variables(spec, environ)
            if spec == toolchain.spec:
                return toolchain

    async def toolchain_of(self, spec: ServerSpec) -> Toolchain:
        """Returns the toolchain for a spec, and starts its server only if no stored info holds."""
        with self._reporting_full_disk():
            return Toolchain(spec, await self._toolchains.info(spec))

    async def with_toolchain(
        self, scope: Scope, frontend: str, work: Callable[[Toolchain], Awaitable[Result]]
    ) -> Result:
        """Runs `work` with the client's toolchain, and again if that is upgraded meanwhile."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return await work(await self.toolchain(scope, frontend))
            except Exception as error:
                if not isinstance(first_cause(error), ToolchainChanged):
                    raise
        return await work(await self.toolchain(scope, frontend))

    async def guards(self, toolchain: Toolchain) -> Guards:
        """Returns the means of confinement that the machine allows the running server.

        They are no part of a toolchain's identity, so `toolchain.info.guards` may be out of date.
        """
        return (await asyncio.shield(self._toolchains.server(toolchain.spec).ready)).guards

    def started(self) -> list[ToolchainInfo]:
        """Returns the info of each server that is ready for jobs."""
        return self._toolchains.running()

    def invalidate_toolchains(self) -> None:
        """Makes the next request check each toolchain's files again."""
        self._toolchains.invalidate()

    def warm(self, scope: Scope, frontend: str) -> None:
        """Starts the toolchain's server now, so that the next edit does not wait for it."""
        spec, environ = spec_for(scope, frontend), scope.context.environ
        self._toolchains.server(self._toolchains.with_import_variables(spec, environ))

    def anticipate(self, scope: Scope, toolchain: Toolchain, earlier: DeviceInput) -> None:
        """Lets a worker start on the headers of the `earlier` compile, if a core is free."""
        has_core = self.slots.size > 1 and len(self.slots.running) < self.slots.size
        is_local = not self._clusters.cluster_for(scope, toolchain.spec, Compile(earlier, "", None))
        if has_core and is_local:
            self._toolchains.server(toolchain.spec).anticipate(earlier)

    async def run(
        self,
        scope: Scope,
        toolchain: Toolchain,
        job: object,
        ticket: Ticket,
        deliver: Deliver,
        after_waiting: Callable[[], object] | None = None,
    ) -> None:
        """Runs one job, and passes each of its results to `deliver`.

        Raises JobDied or ToolchainFault. After a retry, `deliver` gets every result again. If
        given, `after_waiting` is called once the job has a slot, and returns the job to run in its
        place, which can include what earlier jobs have made meanwhile.
        """
        settings = scope.settings
        self.slots.size = settings.jobs or self._default_slots
        assignment = Assignment(settings.cpu_seconds, self._memory_limit, settings.z3_memo)

        def note_step(step: str, seconds: float) -> None:
            if doing := _describe(job):
                scope.note_job(", ".join(filter(None, [doing, step, f"{seconds:.0f} s"])))

        try:
            if cluster := self._clusters.cluster_for(scope, toolchain.spec, job):
                python, info = toolchain.spec.python, toolchain.info
                return await cluster.run(python, info, job, assignment, ticket, deliver)
            await self.slots.acquire(ticket)
            if after_waiting:
                job = after_waiting()
            assignment = assignment._replace(is_idle=ticket.urgency == Urgency.IDLE)
            watch = JobWatch(settings, note_step)
            with self._reporting_full_disk():
                await self._run_here(toolchain, job, assignment, deliver, watch)
        finally:
            ticket.release()

    async def _run_here(
        self,
        toolchain: Toolchain,
        job: object,
        assignment: Assignment,
        deliver: Deliver,
        watch: JobWatch,
    ) -> None:
        """Runs a job on this machine, and retries if the server or the worker is killed."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                server = await self._toolchains.current_server(toolchain.spec, toolchain.info)
                return await server.run(job, assignment, deliver, watch)
            except ServerLost:
                continue
            except JobDied as death:
                is_fast = assignment.z3_memo and isinstance(job, Lower | TryLowering)
                if attempt == _ATTEMPTS or death.is_timeout:
                    raise
                if death.status == -signal.SIGKILL:
                    continue
                if not is_fast:
                    raise
                _log.info("lowering again with plain Z3. %s", death.output.strip()[-200:])
                assignment = assignment._replace(z3_memo=False)
        raise ToolchainFault(f"the {toolchain.spec.frontend} server keeps dying; see `tld logs`")

    @contextlib.contextmanager
    def _reporting_full_disk(self) -> Iterator[None]:
        """Reports a failure as a full disk if the disk is full, since processes rarely say so."""
        try:
            yield
        except (ToolchainFault, JobDied, OSError):
            folder = self._toolchains.scratch
            if os.path.isdir(folder) and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
                raise ToolchainFault(
                    f"the disk that holds {folder} is full; make room, as with `tld cache prune`, "
                    "or set TLD_HOME to another"
                ) from None
            raise

    async def close(self) -> None:
        await self._toolchains.close()
        await self._clusters.close()


def _describe(job: object) -> str:
    """Returns a progress message for a job, or "" if the job's caller reports its progress."""
    match job:
        case Elaborate():
            return f"elaborating {os.path.basename(job.program.file)}"
        case Lower():
            return f"lowering {job.unit.name}"
        case Compile():
            return f"compiling for {job.device.target}"
        case DryRun():
            return "dry-running"
    return ""
