"""Lets an idle worker take its page faults before its job arrives.

A fresh fork spends 20 to 50 ms on copying the pages that it writes to and on mapping the code that
it runs. They are much the same pages every time: the first job of a kind lists those that it
touched, and later workers touch them while they wait.
"""

import contextlib
import ctypes
import mmap
import os
import re
import select
import socket
from array import array
from collections.abc import Iterator

_POPULATE_READ, _POPULATE_WRITE = 22, 23  # for madvise, since Linux 5.14
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# In the top byte of a pagemap entry: present and ours alone, or present and backed by a file.
_WRITTEN, _MAPPED = re.compile(rb"\x81+"), re.compile(rb"[\xa0\xa1]+")
_RUNS_BETWEEN_LOOKS = 64

_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """The passes free and allocate constantly, and memory that is given back faults again."""
    with contextlib.suppress(AttributeError):  # not glibc
        _libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        _libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)


@contextlib.contextmanager
def remembering(scratch: str, kind: str) -> Iterator[None]:
    """List the pages that a job touches, unless one of its kind already has."""
    # Opened first, since user code gives up the right to.
    try:
        listing = os.open(f"{scratch}/{kind}.pages", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        listing = -1
    yield
    with contextlib.suppress(OSError):
        if not os.fstat(listing).st_size:
            os.write(listing, array("Q", (number for run in _touched() for number in run)))


def touch_until_readable(scratch: str, channel: socket.socket) -> None:
    _libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    job = select.poll()
    job.register(channel, select.POLLIN)
    with contextlib.suppress(OSError, ValueError):  # a list may be half written
        for name in sorted(name for name in os.listdir(scratch) if name.endswith(".pages")):
            with open(f"{scratch}/{name}", "rb") as file:
                numbers = iter(array("Q", file.read()))
            for index, run in enumerate(zip(numbers, numbers, numbers, strict=False)):
                if index % _RUNS_BETWEEN_LOOKS == 0 and job.poll(0):
                    return
                if run[2] in (_POPULATE_READ, _POPULATE_WRITE):  # other advice can discard memory
                    _libc.madvise(*run)


def _touched() -> Iterator[tuple[int, int, int]]:
    """Runs of pages, each as the arguments of madvise."""
    with open("/proc/self/maps") as maps, open("/proc/self/pagemap", "rb", 0) as pagemap:
        for line in maps.readlines():
            span, access = line.split()[:2]
            start, end = (int(address, 16) for address in span.split("-"))
            if access[0] != "r" or access[3] != "p":
                continue
            pages = (end - start) // mmap.PAGESIZE
            states = os.pread(pagemap.fileno(), 8 * pages, 8 * start // mmap.PAGESIZE)[7::8]
            pattern, advice = (
                (_WRITTEN, _POPULATE_WRITE) if access[1] == "w" else (_MAPPED, _POPULATE_READ)
            )
            for run in pattern.finditer(states):
                yield start + run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE, advice
