"""Runs jobs on a Ray node, with the daemon's own executor and a warm toolchain server."""

import os
import sys
from collections import Counter
from dataclasses import replace

import tld
from tld import _home
from tld._daemon.base.background import Background
from tld._daemon.base.scheduler import Ticket, Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.caching.cache import Cache
from tld._daemon.execution.executor import Executor, Toolchain
from tld._daemon.execution.toolchain_server import JobDied
from tld._daemon.execution.toolchains import Toolchains
from tld._errors import ToolchainFault
from tld._protocol import wire
from tld._protocol.jobs import ToolchainInfo
from tld._protocol.model import Context
from tld._protocol.remote import Dispatch, JobResult, WorkerDeath
from tld._settings import Settings
from tld._store.store import Store

_IDENTITY_NAMES = {
    "compiler_identity": "compiler",
    "device_identity": "device compiler",
    "host_identity": "host toolchain (C++ compiler, C library, architecture, tvm-ffi)",
}


class Refused(Exception):
    """Says that this node's toolchain cannot give the results that the keys promise."""


class NodeWorker:
    """Runs jobs as a Ray actor. It exchanges packed records, which any version of tld can read."""

    def __init__(self, version: str, wanted: bytes, python: str, cores: int) -> None:
        self._version = version
        self._wanted = wire.unpack(wanted, ToolchainInfo)
        python = python if os.path.isfile(python) else sys.executable
        self._scope = Scope(
            Context(python, "/", dict(os.environ)), settings=Settings("/", jobs=cores)
        )
        folder = f"{_home.current().cache}/ray"
        cache = Cache(Store(folder), Background(), Counter())
        self._toolchains = Toolchains(cache, f"{folder}/scratch")
        self._executor = Executor(self._toolchains)

    async def warm_up(self) -> None:
        """Starts the toolchain server. Raises Refused if it differs from the driver's."""
        if self._version != tld.__version__:
            raise Refused(f"it has tld {tld.__version__}, not {self._version}")
        try:
            toolchain = await self._toolchain()
            await self._toolchains.current_server(toolchain.spec, toolchain.info)
        except ToolchainFault as error:
            raise Refused(str(error)) from None

    async def run(self, packed: bytes) -> bytes:
        """Runs a packed `Dispatch` to its `JobResult`.

        Raises Refused if the toolchain has changed.
        """
        request = wire.unpack(packed, Dispatch)
        _, job = wire.decode_frame(request.job[wire.HEADER_BYTES :])
        assignment = request.assignment
        settings = replace(
            self._scope.settings, timeout=assignment.timeout, z3_memo=assignment.z3_memo
        )
        toolchain, frames = await self._toolchain(), []
        try:
            await self._executor.run(
                replace(self._scope, settings=settings),
                toolchain,
                job,
                Ticket(Urgency.BACKGROUND),
                lambda result: frames.append(wire.encode_frame(0, result)),
            )
        except JobDied as death:
            return wire.pack(
                JobResult(frames, WorkerDeath(death.status, death.stack, death.output))
            )
        except ToolchainFault as error:
            return wire.pack(JobResult(frames, fault=str(error)))
        return wire.pack(JobResult(frames))

    async def _toolchain(self) -> Toolchain:
        try:
            toolchain = await self._executor.toolchain(self._scope, self._wanted.frontend)
        except ToolchainFault as error:
            raise Refused(str(error)) from None
        if reason := difference(toolchain.info, self._wanted):
            raise Refused(reason)
        return toolchain


def difference(found: ToolchainInfo, wanted: ToolchainInfo) -> str:
    """Says how a node's toolchain differs from the wanted one. Returns "" if the keys agree."""
    parts = [
        part
        for name, part in _IDENTITY_NAMES.items()
        if getattr(found, name) != getattr(wanted, name)
    ]
    if not parts:
        return ""
    theirs, ours = _versions(found), _versions(wanted)
    tools = [
        f"its {name} is {theirs.get(name, 'missing')}, not {ours.get(name, 'missing')}"
        for name in ours | theirs
        if theirs.get(name) != ours.get(name)
    ]
    return "; ".join(tools) or f"it has another build of the {' and the '.join(parts)}"


def _versions(info: ToolchainInfo) -> dict[str, str]:
    return {
        name: text.partition(" at /")[0]
        for name, text in info.tools.items()
        if name not in ("torch", "numpy")  # these take part in elaboration only
    }
