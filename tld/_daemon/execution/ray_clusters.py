"""This module sends jobs to Ray clusters, through a driver in a helper process (`tld._ray`)."""

import asyncio
from collections import Counter

from tld import _device_compiler, _start_variables
from tld._daemon.base import notices
from tld._daemon.base.child_process import Helper, HelperFailed, HelperLost
from tld._daemon.base.scheduler import Slots, Ticket, Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.execution.toolchain_server import Deliver, JobDied, ServerSpec
from tld._errors import ToolchainFault
from tld._protocol import jobs, wire
from tld._protocol.remote import Dispatch, JobResult

_START_SECONDS = 180
_FIRST_SLOTS = 64  # until the driver has said how many cores there are


class Cluster:
    """Runs jobs on one Ray cluster, through a driver process of its own."""

    def __init__(self, address: str, environ: dict[str, str], counters: Counter[str]) -> None:
        self.slots = Slots(_FIRST_SLOTS)
        self._helper = Helper("tld._ray", address, environ, _START_SECONDS)
        self._counters = counters
        counters.update(ray_jobs=0, ray_retries=0)

    async def run(
        self,
        python: str,
        info: jobs.ToolchainInfo,
        job: object,
        assignment: jobs.Assignment,
        ticket: Ticket,
        deliver: Deliver,
    ) -> None:
        """Runs a job as `Executor.run` does. The caller releases the ticket."""
        # Jobs wait here and not in the driver, so that the urgent ones still go first.
        await self.slots.acquire(ticket)
        request = Dispatch(_identity_only(info), python, assignment, wire.encode_frame(0, job))
        ran = await self._dispatch(request)
        self.slots.size = max(1, ran.cores + ran.cores // 4 + 1)
        self._counters["ray_jobs"] += not ran.fault
        self._counters["ray_retries"] += ran.retries
        for frame in ran.results:
            deliver(wire.decode_frame(frame[wire.HEADER_BYTES :])[1])
        if ran.fault:
            raise ToolchainFault(ran.fault)
        for warning in ran.warnings:
            notices.warn(warning)
        if ran.death:
            raise JobDied(**ran.death._asdict())

    async def close(self) -> None:
        await self._helper.close()

    async def _dispatch(self, request: Dispatch) -> JobResult:
        try:
            try:
                return await self._helper.ask(request, JobResult)
            except HelperLost:  # the driver goes with the node that it is attached to
                self._counters["ray_retries"] += 1
                return await self._helper.ask(request, JobResult)
        except HelperFailed as error:
            raise ToolchainFault(f"cannot use Ray: {error}") from None


class Clusters:
    """Keeps a `Cluster` for each Ray address and toolchain environment in use."""

    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._clusters: dict[object, Cluster] = {}

    @property
    def slots(self) -> list[Slots]:
        return [cluster.slots for cluster in self._clusters.values()]

    def cluster_for(self, scope: Scope, spec: ServerSpec, job: object) -> Cluster | None:
        """Returns the cluster that is to run a job, or None if the job is to run here."""
        kind, _, address = scope.settings.executor.partition("://")
        in_editor = scope.in_editor or scope.urgency == Urgency.EDIT
        if kind != "ray" or in_editor or not _can_run_remotely(job):
            return None
        if _start_variables.of_compiler(dict(spec.environ)):  # a node would not have them set
            return None
        environ = scope.context.environ
        # A Ray that the driver starts takes its toolchain from the driver's environment.
        own = frozenset(variable for variable in environ.items() if variable[0].startswith("RAY_"))
        key = (address, own, spec.environ)
        if key not in self._clusters:
            self._clusters[key] = Cluster(
                address, environ | dict(_toolchain_variables(spec)), self._counters
            )
        return self._clusters[key]

    async def close(self) -> None:
        await asyncio.gather(*(cluster.close() for cluster in self._clusters.values()))


def _identity_only(info: jobs.ToolchainInfo) -> jobs.ToolchainInfo:
    """Keeps only what a node compares with its own toolchain, and nothing of the client's paths."""
    return jobs.ToolchainInfo(
        frontend=info.frontend,
        version=info.version,
        python_identity="",
        compiler_identity=info.compiler_identity,
        device_identity=info.device_identity,
        host_identity=info.host_identity,
        file_fingerprints={},
        search_path=[],
        include_dirs=[],
        packages={},
        tools=info.tools,
        problems={},
    )


def _toolchain_variables(spec: ServerSpec) -> list[tuple[str, str]]:
    """Returns the spec's variables, in which relative paths have been resolved, without PATH."""
    return [(name, value) for name, value in spec.environ if name != "PATH"]


def _can_run_remotely(job: object) -> bool:
    """Tells whether a job carries all its inputs, and means the same on another machine."""
    if isinstance(job, jobs.Compile):
        reads_here = job.device.cwd or job.device.system_headers
        return not reads_here and not _device_compiler.means_this_machine(job.device.flags)
    return isinstance(job, jobs.Lower | jobs.LocateCrash)
