"""This module answers `tld status`, `tld doctor` and `tld stop`."""

import os
import time

import tld
from tld._daemon.app import Daemon
from tld._daemon.base import gpu
from tld._daemon.base.scope import Requester
from tld._daemon.handlers.routes import handles
from tld._daemon.incremental import workspaces
from tld._daemon.rpc.peer import Exchange
from tld._errors import ToolchainFault
from tld._protocol import targets
from tld._protocol.jobs import CompilerMessage, DeviceBinary
from tld._protocol.requests import CheckToolchain, Done, GetStatus, Status, Stop, ToolchainReport
from tld._store import rejections

_REJECTIONS_SHOWN = 8


@handles(GetStatus)
async def status(daemon: Daemon, request: GetStatus, exchange: Exchange) -> Status:
    if request.wait:
        await daemon.workspaces.catch_up()
        await daemon.background.finish()
    served, running = daemon.workspaces.served, daemon.executor.started()
    rejected = rejections.latest(daemon.cache.store, _REJECTIONS_SHOWN)
    return Status(
        pid=os.getpid(),
        version=tld.__version__,
        uptime=time.monotonic() - daemon.started,
        counters=dict(daemon.counters),
        paths=[":".join(filter(None, place)) for place in served],
        jobs_running=daemon.executor.running,
        jobs_queued=daemon.executor.queued,
        toolchains=[
            f"{toolchain.frontend} {toolchain.version}"
            for toolchain in running
            if toolchain.version
        ],
        served=workspaces.combined(list(served.values())),
        fallbacks=dict(daemon.fallbacks),
        failures=[*(one.message for one in rejected), *daemon.background.failures],
    )


@handles(CheckToolchain)
async def check_toolchain(
    daemon: Daemon, request: CheckToolchain, exchange: Exchange
) -> ToolchainReport:
    scope = daemon.scopes.at(request.context.cwd, Requester(request.context))
    target = await scope.default_target()
    toolchain = await daemon.executor.toolchain(scope, request.frontend)
    guards = await daemon.executor.guards(toolchain)
    device = await gpu.local_device(request.context)
    gpu_target = targets.DEFAULT if target == targets.CPU else target
    try:
        trial = await daemon.compilation.try_device_compiler(scope, toolchain, gpu_target)
    except ToolchainFault as fault:
        trial = DeviceBinary("", messages=[CompilerMessage("error", str(fault), 0)])
    return ToolchainReport(
        python=toolchain.spec.python,
        toolchain=toolchain.info._replace(file_fingerprints={}, guards=guards),
        target=target,
        gpu=device.name if device else None,
        device_compiler=scope.settings.device_compiler,
        trial=trial,
        z3_memo=scope.settings.z3_memo,
    )


@handles(Stop)
async def stop(daemon: Daemon, request: Stop, exchange: Exchange) -> Done:
    daemon.stopping.set()
    return Done()
