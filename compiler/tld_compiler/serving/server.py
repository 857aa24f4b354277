"""Runs the toolchain server, which imports a compiler once and forks a worker when asked.

The daemon asks by sending a socket, over which it then talks to the worker directly. The server
says only how each worker ended. It stays single-threaded and never runs user code or touches a
GPU, so that every fork starts from the same clean state.
"""

import contextlib
import gc
import os
import selectors
import shutil
import signal
import socket
from typing import NoReturn

from tld._protocol import wire
from tld._protocol.jobs import Exited, Unavailable
from tld_compiler.frontends.interface import ToolchainError
from tld_compiler.serving import paging, worker
from tld_compiler.serving.toolchain import LoadedToolchain
from tld_compiler.user_code.sandbox.guards import Sandbox

# Read by libraries as they load. The first two stop thread pools, the third the CUDA driver.
_FORK_SAFE = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def main(descriptor: str, frontend: str, scratch: str, header_cache: str, store: str) -> NoReturn:
    """Loads the toolchain, and serves the daemon on the socket `descriptor` until it goes."""
    control = socket.socket(fileno=int(descriptor))
    control.set_inheritable(False)
    os.environ.update(_FORK_SAFE)
    os.chdir(scratch)
    gc.disable()
    paging.keep_freed_memory()
    workers: set[int] = set()
    try:
        try:
            toolchain = LoadedToolchain(frontend, scratch, header_cache, store, Sandbox(scratch))
        except (ToolchainError, OSError) as error:
            wire.send(control, Unavailable(str(error)))
        else:
            # A collection in a worker would touch, and so copy, every page of the heap.
            gc.freeze()
            paging.reserve_huge_pages()
            wire.send(control, toolchain.info)
            _fork_on_request(control, toolchain, workers)
    except ConnectionError:
        pass
    for pid in workers:
        _kill_group(pid)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _fork_on_request(control: socket.socket, toolchain: LoadedToolchain, workers: set[int]) -> None:
    """Forks workers until the daemon, or the process that forks observers, has gone."""
    child_ended, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    selector.register(child_ended, selectors.EVENT_READ)
    while True:
        for ready, _ in selector.select():
            if ready.fileobj is child_ended:
                child_ended.recv(4096)
                if toolchain.sandbox.fork_server.pid in _reap(control, workers):
                    return
                continue
            request, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not request:
                return
            server = os.getpid()
            pid = os.fork()
            if pid == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (control, child_ended, wakeup):
                    inherited.close()
                worker.main(socket.socket(fileno=descriptors[0]), toolchain, server)
            os.close(descriptors[0])
            workers.add(pid)


def _reap(control: socket.socket, workers: set[int]) -> list[int]:
    """Reports the workers that have ended, and returns the ids of all children that have.

    A stopped child is killed, so that the daemon runs its job again.
    """
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            pid, status = child
            if os.WIFSTOPPED(status):
                os.kill(pid, signal.SIGKILL)
                continue
            ended.append(pid)
            if pid in workers:
                workers.remove(pid)
                _kill_group(pid)  # compilers that it left running
                wire.send(control, Exited(pid, os.waitstatus_to_exitcode(status)))
    return ended


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
