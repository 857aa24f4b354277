"""Keeps an actor on each node that has a toolchain, and sends each job to the least busy."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tld
from tld._errors import ToolchainFault
from tld._protocol import wire
from tld._protocol.jobs import ToolchainInfo
from tld._protocol.remote import Dispatch, JobResult
from tld._ray.actor import NodeWorker, Refused

_ATTEMPTS = 5  # of a job
_STARTS = 3  # of an actor
_REFRESH_SECONDS = 2
_EMPTY_SECONDS = 60  # how long a job waits in a cluster that has no node with a CPU
_REFUSAL_SECONDS = 60  # when every node is refused, how soon they are looked at again

_RemoteWorker = ray.remote(NodeWorker)


@dataclass(eq=False)
class _Node:
    id: str
    name: str
    cores: int
    actor: Any = None  # once it is warm
    busy: int = 0
    refusal: str = ""
    refused_at: float = 0.0
    start: asyncio.Task[None] | None = None


class Pool:
    """Schedules one toolchain's jobs on a cluster's nodes."""

    def __init__(self, toolchain: ToolchainInfo, python: str) -> None:
        self._arguments = (tld.__version__, wire.pack(toolchain), python)
        self._nodes: dict[str, _Node] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._refreshed_at = -float(_REFRESH_SECONDS)

    async def run(self, request: Dispatch) -> JobResult:
        """Runs a job on a node, and again on another if that node is lost."""
        packed, warnings = wire.pack(request), []
        for attempt in range(_ATTEMPTS):
            try:
                node = await self._take_core()
            except ToolchainFault as error:
                return JobResult(fault=str(error), retries=attempt)
            actor = node.actor
            try:
                ran = wire.unpack(await _result_of(actor.run.remote(packed)), JobResult)
            except RayError as error:
                self._drop_actor(node, actor)
                if not _refusal_in(error):
                    warnings.append(f"lost the Ray node {node.name}; its jobs are run again")
                continue
            finally:
                node.busy -= 1
                self._wake(1)
            return ran._replace(
                fault=ran.fault and f"on the Ray node {node.name}: {ran.fault}",
                warnings=warnings + self._refusals(),
                retries=attempt,
                cores=sum(node.cores for node in self._nodes.values() if not node.refusal),
            )
        return JobResult(fault=f"Ray lost a job {_ATTEMPTS} times, last on the node {node.name}")

    async def _take_core(self) -> _Node:
        """Waits for a free core and returns its node.

        Raises ToolchainFault if there will be none.
        """
        deadline = time.monotonic() + _EMPTY_SECONDS
        while True:
            self._refresh_nodes()
            nodes = self._nodes.values()
            if free := [node for node in nodes if node.actor and node.busy < node.cores]:
                node = min(free, key=lambda candidate: candidate.busy / candidate.cores)
                node.busy += 1
                return node
            if not all(node.refusal for node in nodes):
                deadline = time.monotonic() + _EMPTY_SECONDS
            elif nodes:
                raise ToolchainFault("; ".join(["no node can take the jobs", *self._refusals()]))
            elif time.monotonic() > deadline:
                raise ToolchainFault("the Ray cluster has no node with a CPU")
            self._waiters.append(woken := asyncio.get_running_loop().create_future())
            try:
                await asyncio.wait([woken], timeout=_REFRESH_SECONDS)
            finally:
                if not woken.done():
                    self._waiters.remove(woken)

    def _refresh_nodes(self) -> None:
        """Starts an actor on each node that is new, and forgets the nodes that have gone."""
        now = time.monotonic()
        if now - self._refreshed_at < _REFRESH_SECONDS:
            return
        self._refreshed_at = now
        if all(n.refusal and now - n.refused_at > _REFUSAL_SECONDS for n in self._nodes.values()):
            self._nodes.clear()
        known, self._nodes = self._nodes, {}
        for described in ray.nodes():
            if described["Alive"] and (cores := int(described["Resources"].get("CPU", 0))):
                node = known.get(described["NodeID"]) or _Node(
                    described["NodeID"], _name_of(described), cores
                )
                self._nodes[node.id] = node
                node.start = node.start or asyncio.create_task(self._start(node))

    async def _start(self, node: _Node) -> None:
        """Starts and warms up a node's actor, or records why the node is refused."""
        for _ in range(_STARTS):
            # It claims no CPUs: an idle actor would keep them from the cluster's other users.
            actor = _RemoteWorker.options(
                num_cpus=0,
                max_concurrency=node.cores + 1,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
            ).remote(*self._arguments, node.cores)
            try:
                await _result_of(actor.warm_up.remote())
            except RayError as error:
                ray.kill(actor)
                refusal = _refusal_in(error)
                reason = refusal or f"tld does not start there: {_last_line(error)}"
                if refusal:
                    break
                if not any(
                    described["Alive"] and described["NodeID"] == node.id
                    for described in ray.nodes()
                ):
                    return
            else:
                node.actor = actor
                break
        if node.actor is None:
            node.refusal, node.refused_at = reason, time.monotonic()
        self._wake(len(self._waiters))

    def _drop_actor(self, node: _Node, actor: Any) -> None:
        if node.actor is actor:
            # Unless the node has gone too, the next refresh gives it a new actor.
            node.actor = node.start = None
            ray.kill(actor)

    def _refusals(self) -> list[str]:
        return [
            f"the Ray node {node.name} is refused: {node.refusal}"
            for node in self._nodes.values()
            if node.refusal
        ]

    def _wake(self, count: int) -> None:
        for woken in self._waiters[:count]:
            woken.set_result(None)
        del self._waiters[:count]


def _last_line(error: BaseException) -> str:
    """Returns the last line of one of Ray's errors, which hold a whole traceback."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


async def _result_of(reference: Any) -> Any:
    """Waits for a Ray task, and cancels the task if the wait is cancelled."""
    try:
        return await asyncio.shield(asyncio.wrap_future(reference.future()))
    except asyncio.CancelledError:
        ray.cancel(reference)
        raise


def _refusal_in(error: RayError) -> str:
    cause = getattr(error, "cause", None)
    return str(cause) if isinstance(cause, Refused) else ""


def _name_of(node: dict[str, Any]) -> str:
    """Returns a node's name for messages. Ray's own name for an unnamed node is its address."""
    name, address = node["NodeName"], node["NodeManagerAddress"]
    return f"{node['NodeManagerHostname'] if name == address else name} ({address})"
