"""Provides a blocking connection to the daemon, and starts the daemon if it is not running."""

import itertools
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

import tld
from tld import _home
from tld._client import watchdog
from tld._errors import ToolchainFault, UsageError
from tld._protocol import wire
from tld._protocol.model import Context
from tld._protocol.requests import Fault, Hello, Ping, Pong, Refusal

_ATTEMPTS = 5
_START_SECONDS = 60

Reply = TypeVar("Reply")


class Disconnected(ToolchainFault):
    """Says that the connection was lost, so the request may be sent again over a new one."""


class Connection:
    """Sends requests to a daemon and receives replies, and notices if the daemon stops."""

    def __init__(self, sock: socket.socket, pid: int = 0, may_kill: bool = True) -> None:
        """Greets the daemon, whose process is `pid` if that is known.

        With `may_kill`, a daemon that stays silent is killed, so that another can start.
        """
        self.socket = sock
        self.pid = pid
        self._may_kill = may_kill
        self._ids = itertools.count(1)
        self._sending = threading.Lock()
        self._greet()

    def send(self, request: object) -> int:
        """Sends a request, and returns its id."""
        with self._sending:
            request_id = next(self._ids)
            unsent = memoryview(wire.encode_frame(request_id, request))
            while unsent:
                sent = self._transfer(self.socket.send, unsent, socket.MSG_NOSIGNAL, ping=False)
                unsent = unsent[sent:]
        return request_id

    def receive(self, request_id: int | None = None) -> object:
        """Returns the next reply to a request, or with None to any. Raises if that is a refusal."""
        try:
            while True:
                length = wire.body_length(self._read(wire.HEADER_BYTES))
                answered, reply = wire.decode_frame(self._read(length))
                # An id of 0 is for the connection as a whole.
                if not isinstance(reply, Pong) and (
                    request_id is None or answered in (0, request_id)
                ):
                    break
        except wire.ProtocolError as error:
            self.close()
            raise Disconnected(f"lost the daemon: {error}") from None
        except BaseException:
            self.close()  # Ctrl-C may have come in the middle of a frame
            raise
        if not isinstance(reply, Refusal):
            return reply
        if reply.fault == Fault.OUTDATED:
            self.close()
            raise Disconnected(reply.message)
        raise (UsageError if reply.fault == Fault.USAGE else ToolchainFault)(reply.message)

    def ask(
        self,
        request: object,
        expected: type[Reply],
        on_other: Callable[[object], None] | None = None,
    ) -> Reply:
        """Sends a request, and returns its first reply of the expected type.

        `on_other` gets the replies that come before that one.
        """
        request_id = self.send(request)
        while not isinstance(reply := self.receive(request_id), expected):
            if on_other:
                on_other(reply)
        return reply

    def close(self) -> None:
        self.socket.close()

    def _greet(self) -> None:
        self.socket.settimeout(watchdog.TICK_SECONDS)
        folder = os.path.dirname(os.path.abspath(tld.__file__))
        try:
            self.ask(Hello(wire.VERSION, tld.__version__, folder), Hello)
        except UsageError as error:
            raise ToolchainFault(f"the daemon refused the connection: {error}") from None

    def _read(self, count: int) -> bytes:
        chunks = []
        while count:
            if not (chunk := self._transfer(self.socket.recv, count, 0, ping=True)):
                raise Disconnected("lost the daemon: the connection closed")
            chunks.append(chunk)
            count -= len(chunk)
        return b"".join(chunks)

    def _transfer(self, transfer: Callable[..., Reply], *arguments: object, ping: bool) -> Reply:
        """Calls the socket's `send` or `recv`, and waits for as long as the daemon seems alive."""
        silence = watchdog.Silence(self.pid)
        while not silence.is_too_long:
            try:
                return transfer(*arguments)
            except TimeoutError:
                if silence.tick() and ping:
                    self.send(Ping())
            except OSError as error:
                self.close()
                raise Disconnected(f"lost the daemon: {error}") from None
        self.close()
        if not (self._may_kill and self.pid):
            raise watchdog.Unresponsive(self.pid)
        watchdog.kill_unresponsive(self.pid)
        raise Disconnected("the daemon did not answer")


def connect_if_running(may_kill: bool = True) -> Connection | None:
    """Returns a connection to the running daemon, or None if there is none.

    Raises `watchdog.Unresponsive` for a daemon that stays silent and is not killed.
    """
    sock = socket.socket(socket.AF_UNIX)
    try:
        with _home.socket_address(_home.current().socket) as address:
            sock.connect(address)
        pid, user = wire.peer_of(sock)
        if user != os.getuid():
            raise ToolchainFault("the daemon's socket belongs to another user; set TLD_HOME")
        return Connection(sock, pid, may_kill)
    except (OSError, Disconnected):
        sock.close()
        return None


def connect() -> Connection:
    """Connects to the shared daemon. If none runs, one client starts it while the others wait."""
    if connection := connect_if_running():
        return connection
    from filelock import FileLock

    home = _home.current()
    home.create()
    failure = ""
    try:
        with FileLock(f"{home.socket}.start", timeout=_START_SECONDS):
            for _ in range(_ATTEMPTS):
                if connection := connect_if_running():
                    return connection
                if failure:
                    break
                failure = _start_shared()
    except OSError as error:
        failure = str(error)
    raise ToolchainFault(f"the daemon does not start: {failure or 'see `tld logs`'}")


def connect_privately() -> Connection:
    """Starts a daemon for one connection. It uses the same store, and needs no socket file."""
    import subprocess

    ours, theirs = socket.socketpair()
    with theirs:
        _spawn("private", theirs.fileno(), subprocess.DEVNULL)
    return Connection(ours)


def connect_shared_or_private() -> Connection:
    """Connects to the shared daemon, or to a private one if the shared one cannot start."""
    try:
        return connect()
    except ToolchainFault:
        return connect_privately()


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
    """Asks over this thread's connection, and again over a new one if the daemon dies meanwhile."""
    owner = (os.getpid(), os.environ.get("TLD_HOME"))
    for attempt in range(1, _ATTEMPTS + 1):
        connection, _shared.connection = _shared.connection, None
        try:
            if connection is None or _shared.owner != owner:
                if not private_fallback:
                    connection = connect()
                elif attempt < _ATTEMPTS:
                    connection = connect_shared_or_private()
                else:
                    connection = connect_privately()
            _shared.connection, _shared.owner = connection, owner
            return connection.ask(request, expected, on_other)
        except Disconnected:
            _shared.connection = None
    raise ToolchainFault("the daemon keeps dying; see `tld logs`")


def current_context() -> Context:
    """Returns this process's interpreter, folder, environment and module path, for a request."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        cwd = "/"
    # Importing tilelang adds its own TVM to the path, which would hide apache-tvm from a worker.
    search_path = [
        os.path.normpath(os.path.join(cwd, entry))
        for entry in map(str, sys.path)
        if not entry.endswith(("/tilelang/lib", "/3rdparty/tvm/python"))
    ]
    return Context(
        sys.executable,
        cwd,
        dict(os.environ),
        search_path,
        cores=sorted(os.sched_getaffinity(0)),
        optimize=sys.flags.optimize,
    )


def _start_shared() -> str:
    """Starts the shared daemon and waits until it listens. Returns its error if it fails."""
    from_daemon, to_us = os.pipe()
    with open(from_daemon, errors="replace") as pipe:
        try:
            _spawn("shared", to_us, to_us)
        finally:
            os.close(to_us)
        last_line = pipe.read().strip().split("\n")[-1]
        return last_line.split("ToolchainFault: ")[-1]


def _spawn(mode: str, descriptor: int, stderr: int) -> None:
    import subprocess

    environ = dict(os.environ)
    if environ.get("TLD_HOME"):
        environ["TLD_HOME"] = _home.current().cache
    if paths := environ.get("PYTHONPATH"):
        environ["PYTHONPATH"] = ":".join(map(os.path.abspath, paths.split(":")))
    subprocess.run(
        [sys.executable, "-X", "utf8", "-P", "-m", "tld._daemon", mode, str(descriptor)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        env=environ,
        pass_fds=[descriptor],
        start_new_session=True,
        check=False,
    )
