"""Runs jobs: waits for a slot, finds a server, and tries again if either is killed from outside.

With the `executor` setting, the jobs that carry all they need go to a Ray cluster instead.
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
    spec: ServerSpec
    info: ToolchainInfo


class Executor:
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
        """Only a first start shows which of the client's variables a server needs."""
        spec, environ = spec_for(scope, frontend), scope.context.environ
        while True:
            toolchain = await self.toolchain_of(spec)
            spec = self._toolchains.with_import_variables(spec, environ)
            if spec == toolchain.spec:
                return toolchain

    async def toolchain_of(self, spec: ServerSpec) -> Toolchain:
        with self._blaming_full_disk():
            return Toolchain(spec, await self._toolchains.info(spec))

    async def with_toolchain(
        self, scope: Scope, frontend: str, work: Callable[[Toolchain], Awaitable[Result]]
    ) -> Result:
        """Do `work`, and do it again if the toolchain is upgraded under it."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return await work(await self.toolchain(scope, frontend))
            except Exception as error:
                if not isinstance(first_cause(error), ToolchainChanged):
                    raise
        return await work(await self.toolchain(scope, frontend))

    async def guards(self, toolchain: Toolchain) -> Guards:
        """What the machine allows is no part of an identity, so a stored answer may be old."""
        return (await asyncio.shield(self._toolchains.server(toolchain.spec).ready)).guards

    def started(self) -> list[ToolchainInfo]:
        return self._toolchains.running()

    def doubt_toolchains(self) -> None:
        self._toolchains.doubt()

    def warm(self, scope: Scope, frontend: str) -> None:
        """Start the server now, for an edit that is to come."""
        spec, environ = spec_for(scope, frontend), scope.context.environ
        self._toolchains.server(self._toolchains.with_import_variables(spec, environ))

    def anticipate(self, scope: Scope, toolchain: Toolchain, earlier: DeviceInput) -> None:
        """Prepare for a compile like this one, if a core is free beside the lowering."""
        has_core = self.slots.size > 1 and len(self.slots.running) < self.slots.size
        is_local = not self._clusters.meant_for(scope, toolchain.spec, Compile(earlier, "", None))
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
        """Raises JobDied or ToolchainFault. After a retry, `deliver` gets every result again.

        `after_waiting` gives the job anew, with whatever the jobs before it have made meanwhile.
        """
        settings = scope.settings
        self.slots.size = settings.jobs or self._default_slots
        assignment = Assignment(settings.cpu_seconds, self._memory_limit, settings.z3_memo)

        def note_step(step: str, seconds: float) -> None:
            if doing := _description(job):
                scope.note_job(", ".join(filter(None, [doing, step, f"{seconds:.0f} s"])))

        try:
            if cluster := self._clusters.meant_for(scope, toolchain.spec, job):
                python, info = toolchain.spec.python, toolchain.info
                return await cluster.run(python, info, job, assignment, ticket, deliver)
            await self.slots.acquire(ticket)
            if after_waiting:
                job = after_waiting()
            assignment = assignment._replace(is_idle=ticket.urgency == Urgency.IDLE)
            watch = JobWatch(settings, note_step)
            with self._blaming_full_disk():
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
    def _blaming_full_disk(self) -> Iterator[None]:
        """With no room for scratch files, processes fail in ways that do not say so."""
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


def _description(job: object) -> str:
    """Says what a job does, for whoever waits long for it. Other jobs describe themselves."""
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
