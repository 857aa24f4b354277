"""A blocking connection to the daemon, which is started if it is not there."""

import contextlib
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

import tld
from tld import _home
from tld._errors import ToolchainFault, UsageError
from tld._protocol import wire
from tld._protocol.model import Context
from tld._protocol.requests import Hello, Refusal

_ATTEMPTS = 5
_START_SECONDS = 60

Reply = TypeVar("Reply")


class Disconnected(ToolchainFault):
    pass


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.settimeout(_START_SECONDS)
        try:
            self.ask(Hello(wire.VERSION, tld.__version__), Hello)
        except UsageError as error:
            raise ToolchainFault(f"the daemon refused the connection: {error}") from None
        sock.settimeout(None)

    def send(self, request: object) -> None:
        try:
            wire.send(self.socket, request)
        except OSError as error:
            self.close()
            raise Disconnected(f"lost the daemon: {error}") from None

    def receive(self) -> object:
        try:
            reply = wire.receive(self.socket)
        except (EOFError, OSError, wire.ProtocolError) as error:
            self.close()
            raise Disconnected(f"lost the daemon: {error}") from None
        except BaseException:
            self.close()  # after Ctrl-C, the reply would answer the next request
            raise
        if isinstance(reply, Refusal):
            raise (UsageError if reply.fault == "usage" else ToolchainFault)(reply.message)
        return reply

    def ask(
        self,
        request: object,
        expected: type[Reply],
        on_other: Callable[[object], None] | None = None,
    ) -> Reply:
        """`on_other` gets the replies that come before the expected one."""
        self.send(request)
        while not isinstance(reply := self.receive(), expected):
            if on_other:
                on_other(reply)
        return reply

    def close(self) -> None:
        self.socket.close()


def connect_if_running() -> Connection | None:
    sock = socket.socket(socket.AF_UNIX)
    try:
        with _home.socket_address(_home.current().socket) as address:
            sock.connect(address)
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.getuid():
            raise ToolchainFault("the daemon's socket belongs to another user; set TLD_HOME")
        return Connection(sock)
    except (OSError, Disconnected):
        sock.close()
        return None


def connect() -> Connection:
    """Of several clients that find no daemon, one starts it while the others wait."""
    if connection := connect_if_running():
        return connection
    from filelock import FileLock

    home = _home.current()
    home.create()
    said = ""
    try:
        with FileLock(f"{home.socket}.start", timeout=_START_SECONDS):
            for _ in range(_ATTEMPTS):
                if connection := connect_if_running():
                    return connection
                if said:
                    break
                said = _start_shared()
    except OSError as error:
        said = str(error)
    raise ToolchainFault(f"the daemon does not start: {said or 'see `tld logs`'}")


def connect_privately() -> Connection:
    """A daemon for this connection alone. It uses the same store, and needs no socket file."""
    import subprocess

    ours, theirs = socket.socketpair()
    with theirs:
        _spawn("private", theirs.fileno(), subprocess.DEVNULL)
    return Connection(ours)


class _PerThread(threading.local):
    connection: Connection | None = None
    owner: tuple[int, str | None] | None = None


_shared = _PerThread()


def ask(
    request: object,
    expected: type[Reply],
    on_other: Callable[[object], None] | None = None,
    private_fallback: bool = False,
) -> Reply:
    """Ask over this thread's connection, and again over a new one if the daemon dies meanwhile."""
    owner = (os.getpid(), os.environ.get("TLD_HOME"))
    for attempt in range(1, _ATTEMPTS + 1):
        connection, _shared.connection = _shared.connection, None
        try:
            if connection is None or _shared.owner != owner:
                connection = _reconnect(private_fallback, last=attempt == _ATTEMPTS)
            _shared.connection, _shared.owner = connection, owner
            return connection.ask(request, expected, on_other)
        except Disconnected:
            _shared.connection = None
    raise ToolchainFault("the daemon keeps dying; see `tld logs`")


def current_context() -> Context:
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        cwd = "/"
    # Importing tilelang adds its own TVM to the path, which would hide apache-tvm from a worker.
    search_path = [
        os.path.normpath(os.path.join(cwd, each))
        for each in map(str, sys.path)
        if not each.endswith(("/tilelang/lib", "/3rdparty/tvm/python"))
    ]
    return Context(sys.executable, cwd, dict(os.environ), search_path)


def _reconnect(private_fallback: bool, last: bool) -> Connection:
    if not private_fallback:
        return connect()
    if not last:
        with contextlib.suppress(ToolchainFault):
            return connect()
    return connect_privately()


def _start_shared() -> str:
    """Returns once the daemon listens or has failed, with its last words if it has."""
    from_daemon, to_us = os.pipe()
    with open(from_daemon, errors="replace") as pipe:
        try:
            _spawn("shared", to_us, to_us)
        finally:
            os.close(to_us)
        return pipe.read().strip().rpartition("\n")[2].rpartition("ToolchainFault: ")[2]


def _spawn(mode: str, descriptor: int, stderr: int) -> None:
    import subprocess

    environ = dict(os.environ)
    if environ.get("TLD_HOME"):
        environ["TLD_HOME"] = _home.current().cache
    if paths := environ.get("PYTHONPATH"):
        environ["PYTHONPATH"] = ":".join(map(os.path.abspath, paths.split(":")))
    subprocess.run(
        [sys.executable, "-P", "-m", "tld._daemon", mode, str(descriptor)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        env=environ,
        pass_fds=[descriptor],
        start_new_session=True,
        check=False,
    )
