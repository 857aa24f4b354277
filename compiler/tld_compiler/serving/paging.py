"""Lets an idle worker take its page faults before its job arrives.

A fresh fork spends 20 to 50 ms on copying the pages that it writes to and on mapping the code that
it runs. They are much the same pages every time: the largest job of a kind lists those that it
touched, and later workers touch them while they wait.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import re
import resource
import select
import socket
import sys
from array import array
from collections.abc import Iterator

_POPULATE_READ, _POPULATE_WRITE = 22, 23  # for madvise, since Linux 5.14
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX = 65536
# In the top byte of a pagemap entry: present and ours alone, or present and backed by a file.
_WRITTEN, _MAPPED = re.compile(rb"\x81+"), re.compile(rb"[\xa0\xa1]+")
_RUNS_BETWEEN_LOOKS = 64
_GROWTH = 1.25
_ROOM_BYTES = 128 << 20

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
_libc.malloc.restype = ctypes.c_size_t
_libc.free.argtypes = (ctypes.c_size_t,)
_room = 0  # where the huge pages start. They are too quick to be worth touching early.


def keep_freed_memory() -> None:
    """The passes free and allocate constantly, and memory that is given back faults again."""
    with contextlib.suppress(AttributeError):  # not glibc
        _libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        _libc.mallopt(_M_MMAP_THRESHOLD, 16 << 20)


def reserve_huge_pages() -> None:
    """Leave untouched room at the heap's end, where a worker's fault gets 2 MiB and not 4 KiB."""
    global _room
    with contextlib.suppress(AttributeError):  # not glibc
        _libc.malloc_trim(0)
        _libc.mallopt(_M_MMAP_MAX, 0)
        block = _libc.malloc(_ROOM_BYTES)
        _libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        _room = block - block % mmap.PAGESIZE
        _libc.madvise(_room, _ROOM_BYTES, mmap.MADV_HUGEPAGE)
        _libc.free(block)


@contextlib.contextmanager
def remembering(scratch: str, kind: str) -> Iterator[None]:
    """List the pages that a job touches, if they are clearly more than those of the last list."""
    # Opened first, since user code gives up the right to.
    try:
        listing = os.open(f"{scratch}/{kind}.pages", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:
        listing = -1
    yield
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with contextlib.suppress(OSError):
        if faults > _GROWTH * int.from_bytes(os.pread(listing, 8, 0), sys.byteorder):
            runs = [(faults, 0, 0), *_touched()]
            os.ftruncate(listing, os.pwrite(listing, array("Q", itertools.chain(*runs)), 0))


def touch_until_readable(scratch: str, kind: str, channel: socket.socket) -> None:
    job = select.poll()
    job.register(channel, select.POLLIN)
    with contextlib.suppress(OSError, ValueError):  # the list may be absent or half written
        with open(f"{scratch}/{kind}.pages", "rb") as file:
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
            if access[0] != "r" or access[3] != "p" or start == _room:
                continue
            pages = (end - start) // mmap.PAGESIZE
            states = os.pread(pagemap.fileno(), 8 * pages, 8 * start // mmap.PAGESIZE)[7::8]
            pattern, advice = (
                (_WRITTEN, _POPULATE_WRITE) if access[1] == "w" else (_MAPPED, _POPULATE_READ)
            )
            for run in pattern.finditer(states):
                yield start + run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE, advice
