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
from tld_compiler.user_code.sandbox.observer import Observer, ObserverSettings, SystemCall

_RECEIVE, _SEND, _SET_FLAGS = 0xC050_2100, 0xC018_2101, 0x4008_2104  # ioctls of a listener
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_RESPONSE = struct.Struct("=QqiI")
_CONTINUE = _WAKE_ON_SAME_CORE = 1
_PR_SET_PTRACER = 0x5961_6D61
_MAX_SETTINGS_BYTES = 1 << 16

_libc = ctypes.CDLL(None)


class ObserverForkServer:
    """A small process that forks an observer for each worker that asks."""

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
        """Returns a connection to a new observer. A process can ask only once."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, self._requests:
            socket.send_fds(self._requests, [b"!"], [theirs.fileno()])
        return Observation(ours)


class Observation:
    """A worker's connection to its observer. The observer exits when this closes."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._observer = int(channel.recv(16) or 0)

    def begin(self, settings: ObserverSettings) -> None:
        """Hands this process's system calls to the observer, or raises `OSError`."""
        self._allow_memory_access()
        self._channel.send(wire.pack(settings))
        if self._channel.recv(1) != b"!":
            raise OSError("one process may not read the memory of another")
        listener = seccomp.hand_to_observer()
        socket.send_fds(self._channel, [b"!"], [listener])
        os.close(listener)
        os.register_at_fork(after_in_child=self._allow_memory_access)

    def is_lost(self) -> bool:
        """Returns whether the observer has gone. It sends nothing else once it has begun."""
        readable, _, _ = select.select([self._channel], [], [], 0)
        return bool(readable)

    def _allow_memory_access(self) -> None:
        """Lets the observer read this process's memory, which Yama allows only to ancestors."""
        _libc.prctl(_PR_SET_PTRACER, self._observer, 0, 0, 0)


def _fork_on_request(requests: socket.socket) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := _receive_descriptors(requests):
        if os.fork() == 0:
            try:
                _observe(socket.socket(fileno=descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])
    os._exit(0)


def _observe(channel: socket.socket) -> None:
    """Runs an observer: answers the worker's system calls until the worker has gone."""
    channel.send(b"%d" % os.getpid())
    settings = wire.unpack(channel.recv(_MAX_SETTINGS_BYTES), ObserverSettings)
    observer = Observer(settings)

    os.close(os.open(f"/proc/{settings.pid}/mem", os.O_RDWR))  # fails where that is forbidden
    channel.send(b"!")
    (listener,) = _receive_descriptors(channel)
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
            flags = 0 if error else _CONTINUE
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(cookie, 0, -(error or 0), flags))


def _receive_descriptors(channel: socket.socket) -> list[int]:
    _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    return descriptors
