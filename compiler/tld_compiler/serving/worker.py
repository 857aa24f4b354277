"""Runs one job in a fork of the toolchain server, and exits."""

import contextlib
import os
import socket
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from tld._protocol import jobs, rehearsal, wire
from tld._protocol.benching import Disassemble
from tld._protocol.dry_runs import DryRun
from tld_compiler.frontends.interface import Send, ToolchainError
from tld_compiler.native import build, device, includes
from tld_compiler.native.disassembly import disassemble
from tld_compiler.serving import paging, process
from tld_compiler.serving.toolchain import LoadedToolchain
from tld_compiler.user_code import elaboration

with contextlib.suppress(ImportError):  # an interpreter that lacks NumPy has no compiler either
    from tld_compiler.checking.dry_run import runner

_HANDLERS: dict[type, Callable[[Any, LoadedToolchain, Send], None]] = {
    jobs.Elaborate: elaboration.run,
    rehearsal.Rehearse: elaboration.rehearse,
    jobs.Lower: lambda job, toolchain, send: toolchain.frontend.lower(job.unit, send),
    jobs.TryLowering: lambda job, toolchain, send: send(toolchain.frontend.try_lowering(job.unit)),
    jobs.LocateCrash: lambda job, toolchain, send: send(toolchain.frontend.autopsy(*job)),
    jobs.Trace: lambda job, toolchain, send: toolchain.frontend.trace(job.unit, send),
    DryRun: lambda job, toolchain, send: runner.run(job, send),
    jobs.Compile: lambda job, toolchain, send: build.link_library(job, toolchain.native, send),
    jobs.ListHeaders: lambda job, toolchain, send: includes.list_headers(
        job, toolchain.native, send
    ),
    jobs.CompileDevice: lambda job, toolchain, send: build.compile_alone(
        job, toolchain.native, send
    ),
    Disassemble: lambda job, toolchain, send: disassemble(job, toolchain.native, send),
    jobs.Verify: lambda job, toolchain, send: build.verify(job, toolchain.native, send),
}
_NICEST = 19
_RUN_USER_CODE = (jobs.Elaborate.__name__, rehearsal.Rehearse.__name__)


def main(channel: socket.socket, toolchain: LoadedToolchain, server: int) -> NoReturn:
    """Prepares for a kind of job, waits for the job, and runs it."""
    # Always `os._exit`: exit handlers belong to the server.
    try:
        channel.set_inheritable(False)
        process.isolate(toolchain.scratch, server)
        expected = wire.receive(channel)
        assert isinstance(expected, jobs.Prepare)
        if expected.kind in _RUN_USER_CODE:
            toolchain.sandbox.prepare()
        wire.send(channel, jobs.Started(os.getpid()))
        paging.touch_until_readable(toolchain.scratch, expected.kind, channel)
        while isinstance(message := wire.receive(channel), jobs.ExpectCompile):
            device.anticipate(message.earlier, toolchain.native)
        assignment = message
        assert isinstance(assignment, jobs.Assignment)
        if assignment.is_idle:
            os.nice(_NICEST)
        process.limit(assignment.timeout, assignment.memory_bytes)
        _run(
            wire.receive(channel), assignment, toolchain, lambda result: wire.send(channel, result)
        )
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _run(job: object, assignment: jobs.Assignment, toolchain: LoadedToolchain, send: Send) -> None:
    """Runs a job, and ends its results with `Finished` or `Unavailable`."""
    handle = partial(_HANDLERS[type(job)], job, toolchain)
    try:
        with paging.remembering(toolchain.scratch, type(job).__name__):
            if assignment.z3_memo and isinstance(job, jobs.Lower | jobs.TryLowering):
                toolchain.fast_lowering.run(handle, send)
            else:
                handle(send)
    except ToolchainError as error:
        send(jobs.Unavailable(str(error)))
    except Exception as error:
        send(jobs.Log(traceback.format_exc()))
        send(jobs.Unavailable(f"a worker failed with {error!r}; `tld logs` has the details"))
    else:
        send(jobs.Finished())
