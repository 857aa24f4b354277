"""Starts an observer for each worker, and passes the worker's system calls to it.

Observers come from a fork server, which the toolchain server starts before it imports a compiler. A
fork of the toolchain server itself would take ten times as long.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import socket
import struct
from typing import NoReturn

from tld._protocol import wire
from tld_compiler.serving import process
from tld_compiler.user_code.sandbox import seccomp
from tld_compiler.user_code.sandbox.observer import Brief, Observer, SystemCall

_RECEIVE, _SEND, _SET_FLAGS = 0xC050_2100, 0xC018_2101, 0x4008_2104  # ioctls of a listener
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_RESPONSE = struct.Struct("=QqiI")
_CONTINUE = _WAKE_ON_SAME_CORE = 1
_PR_SET_PTRACER = 0x5961_6D61
_BRIEF_BYTES = 1 << 16

_libc = ctypes.CDLL(None)


class ObserverForkServer:
    def __init__(self) -> None:
        self._requests, theirs = socket.socketpair()
        server = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            process.die_with(server)
            os.closerange(3, theirs.fileno())
            _fork_on_request(theirs)
        theirs.close()

    def observer(self) -> "Observation":
        """For a worker, which gets one and no more."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, self._requests:
            socket.send_fds(self._requests, [b"!"], [theirs.fileno()])
        return Observation(ours)


class Observation:
    """A worker's end of its connection to its observer, which leaves when that closes."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._observer = int(channel.recv(16) or 0)

    def begin(self, brief: Brief) -> None:
        """Raises OSError, and has then changed nothing."""
        self._show_memory()
        self._channel.send(wire.pack(brief))
        if self._channel.recv(1) != b"!":
            raise OSError("one process may not read the memory of another")
        listener = seccomp.hand_to_observer()
        socket.send_fds(self._channel, [b"!"], [listener])
        os.close(listener)
        os.register_at_fork(after_in_child=self._show_memory)

    def is_lost(self) -> bool:
        return bool(select.select([self._channel], [], [], 0)[0])

    def _show_memory(self) -> None:
        """Yama, as on Ubuntu, lets only ancestors read it otherwise."""
        _libc.prctl(_PR_SET_PTRACER, self._observer, 0, 0, 0)


def _fork_on_request(requests: socket.socket) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            try:
                _observe(socket.socket(fileno=descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])
    os._exit(0)


def _observe(channel: socket.socket) -> None:
    channel.send(b"%d" % os.getpid())
    brief = wire.unpack(channel.recv(_BRIEF_BYTES), Brief)
    observer = Observer(brief)

    os.close(os.open(f"/proc/{brief.pid}/mem", os.O_RDWR))
    channel.send(b"!")
    (listener,) = socket.recv_fds(channel, 1, 1)[1]
    with contextlib.suppress(OSError):  # before Linux 6.6
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_SAME_CORE)
    waiting = select.poll()
    for descriptor in (listener, channel.fileno()):
        waiting.register(descriptor, select.POLLIN)
    while waiting.poll() == [(listener, select.POLLIN)]:
        with contextlib.suppress(FileNotFoundError):  # the caller was killed or interrupted
            notification = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
            cookie, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
            error = observer.answer(SystemCall(pid, number, tuple(arguments)))
            response = (0, -error, 0) if error else (0, 0, _CONTINUE)
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(cookie, *response))
