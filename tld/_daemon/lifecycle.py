"""This module starts and stops a daemon, with its lock, socket, log and scratch folder."""

import asyncio
import contextlib
import logging
import logging.handlers
import os
import resource
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator

from filelock import FileLock, Timeout

import tld
from tld import _home
from tld._daemon.app import Daemon, MakeExecutor
from tld._daemon.execution.executor import Executor
from tld._daemon.handlers import routes, watch
from tld._daemon.rpc.server import Server
from tld._daemon.scratch import scratch_folder
from tld._errors import ToolchainFault
from tld._protocol.requests import Serve

IDLE_SECONDS = 30 * 60
_LOG_BYTES = 2 << 20

_log = logging.getLogger(__name__)


def serve_all(
    ready: int | None = None, first: Serve | None = None, make_executor: MakeExecutor = Executor
) -> None:
    """Runs the home's shared daemon, and closes the descriptor `ready` once it listens.

    Without `ready`, the daemon stays attached to the terminal and logs to stderr as well.
    """
    home = _home.current()
    home.create()
    try:
        # A daemon that is stopping holds the lock a little longer than the socket.
        lock = FileLock(f"{home.socket}.lock").acquire(timeout=15)
    except Timeout:
        raise ToolchainFault(f"another daemon holds {home.socket}.lock") from None
    with lock, _listening(home.socket) as listener:
        _start_log(home, attached=ready is None)

        async def serve(daemon: Daemon, server: Server) -> None:
            daemon.verifier.resume()
            if first:
                await watch.serve(daemon, first, None)
            idle = float(os.environ.get("TLD_IDLE_SECONDS") or IDLE_SECONDS)
            await server.listen(listener, home.socket, idle)

        if ready is not None:
            _detach_stderr()
            os.close(ready)
        _run(home, serve, make_executor)


def serve_one(descriptor: int) -> None:
    """Runs a private daemon for the one connection on this descriptor."""
    home = _home.current()
    _start_log(home, attached=False)
    _run(home, lambda _, server: server.serve_socket(socket.socket(fileno=descriptor)), Executor)


def _run(
    home: _home.Home,
    serve: Callable[[Daemon, Server], Awaitable[None]],
    make_executor: MakeExecutor,
) -> None:
    async def main(scratch: str) -> None:
        daemon = Daemon(home, scratch, make_executor)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, daemon.stopping.set)
        _log.info("tld %s started, process %d", tld.__version__, os.getpid())
        try:
            await serve(daemon, Server(daemon, routes.answering(daemon)))
        finally:
            await daemon.close()
            _log.info("stopped")

    os.chdir("/")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    with scratch_folder(home) as scratch:
        asyncio.run(main(scratch))


@contextlib.contextmanager
def _listening(path: str) -> Iterator[socket.socket]:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)  # its daemon is dead, or the lock would be taken
    with socket.socket(socket.AF_UNIX) as listener:
        with _home.socket_address(path) as address:
            listener.bind(address)
        os.chmod(path, 0o600)
        listener.listen(1024)
        yield listener


def _start_log(home: _home.Home, attached: bool) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()] if attached else []
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(home.log), mode=0o700, exist_ok=True)
        handlers.append(
            logging.handlers.RotatingFileHandler(
                home.log, maxBytes=_LOG_BYTES, backupCount=1, errors="backslashreplace"
            )
        )
    logging.raiseExceptions = False  # a full disk must not fail a build
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", handlers=handlers or [logging.NullHandler()]
    )
    logging.getLogger("tld").setLevel(logging.INFO)
    sys.excepthook = lambda *error: _log.critical("the daemon failed", exc_info=error)


def _detach_stderr() -> None:
    """Cuts stderr off from the client that started the daemon, which read it for early errors."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    os.close(null)
