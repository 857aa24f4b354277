"""This module runs tld's code in a client's interpreter, which has its own grammar and packages."""

import asyncio
import json
import os
import socket
from typing import TypeVar

import msgpack

from tld import _revision
from tld._daemon.base.scope import Scope
from tld._errors import ToolchainFault
from tld._protocol import streams, wire

Reply = TypeVar("Reply")


def command(python: str, module: str, *arguments: str) -> list[str]:
    """Returns a command that calls a module's `main`, whether or not the interpreter has tld."""
    compiler = _revision.compiler_folder()
    folders = {
        "msgpack": os.path.dirname(msgpack.__file__),
        "tld": _revision.PACKAGE_FOLDER,
        "tld_compiler": compiler,
    }
    return [python, "-P", f"{compiler}/boot.py", json.dumps(folders), module, *arguments]


async def ask(python: str, scope: Scope, question: object, expected: type[Reply]) -> Reply:
    """Puts a query from `tld._source.interpreter_queries` to a new process of that interpreter."""
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    process = None
    try:
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *command(python, "tld._source.interpreter_queries", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.DEVNULL,
                env=scope.context.environ,
                cwd=scope.context.cwd if os.path.isdir(scope.context.cwd) else "/",
                pass_fds=[theirs.fileno()],
            )
        writer.write(wire.encode_frame(0, question))
        _, reply = await asyncio.wait_for(streams.receive(reader), scope.settings.stall_seconds)
        await process.wait()
    except (OSError, EOFError, TimeoutError) as error:
        why = getattr(error, "strerror", None) or "it gives no answer; tld needs Python 3.11"
        raise ToolchainFault(f"cannot run {python}: {why}") from None
    finally:
        writer.transport.abort()
        if process and process.returncode is None:
            process.kill()
    assert isinstance(reply, expected)
    return reply
