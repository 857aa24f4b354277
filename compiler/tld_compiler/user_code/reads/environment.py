"""The client's environment variables, and which of them user code reads.

Python's reads are noted by name. Native code gets a table on a page of its own, which is not mapped
until it is touched: if it is mapped afterwards, any variable may have been read.
"""

import ctypes
import mmap
import os
import posix
import struct
from collections.abc import Iterator, MutableMapping
from typing import Any

from tld_compiler.user_code.sandbox.seccomp import OWN_CALL

_POINTER = struct.Struct("P")
_IN_MEMORY_OR_SWAP = 0b11 << 62  # in an entry of pagemap

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_size_t
_libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_open = os.open


class Environment(MutableMapping[bytes, bytes]):
    """Takes the place of the dictionary behind `os.environ` and `os.environb`."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.names_read: set[bytes] = set()
        self._was_walked = False
        self._variables = {os.fsencode(k): os.fsencode(v) for k, v in variables.items()}
        self._native = dict(self._variables)
        self._table = 0

    def install(self) -> None:
        for holder in (os.environ, os.environb):
            vars(holder)["_data"] = self
        vars(posix)["environ"] = self
        vars(os).update(putenv=self._put, unsetenv=lambda name: self._put(name, None))
        self._lay_out_table()

    def was_read_whole(self) -> bool:
        """Ask before a fork, which starts with the table unmapped again."""
        self._was_walked = self._was_walked or self._is_table_mapped()
        return self._was_walked

    def copy(self) -> dict[bytes, bytes]:
        return dict(self)

    def __getitem__(self, name: bytes) -> bytes:
        self.names_read.add(name)
        return self._variables[name]

    def __setitem__(self, name: bytes, value: bytes) -> None:
        self._variables[name] = value

    def __delitem__(self, name: bytes) -> None:
        self.names_read.add(name)
        del self._variables[name]

    def __iter__(self) -> Iterator[bytes]:
        self._was_walked = True
        return iter(self._variables)

    def __len__(self) -> int:
        self._was_walked = True
        return len(self._variables)

    def _put(self, name: Any, value: Any) -> None:
        """The C library's own `setenv` would touch the table."""
        self.was_read_whole()
        self._native.pop(os.fsencode(name), None)
        if value is not None:
            self._native[os.fsencode(name)] = os.fsencode(value)
        self._lay_out_table()

    def _lay_out_table(self) -> None:
        """An earlier table stays where it is, since `getenv` has handed out pointers into it."""
        entries = [b"%s=%s\0" % pair for pair in self._native.items()]
        pointers_size = _POINTER.size * (len(entries) + 1)
        size = pointers_size + sum(map(len, entries))
        file = os.memfd_create("environ")
        os.ftruncate(file, size)
        table = _libc.mmap(0, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file, 0)
        pointers, address = [], table + pointers_size
        for entry in entries:
            pointers.append(_POINTER.pack(address))
            address += len(entry)
        os.write(file, b"".join([*pointers, _POINTER.pack(0), *entries]))
        os.close(file)
        self._table = ctypes.c_size_t.in_dll(_libc, "environ").value = table

    def _is_table_mapped(self) -> bool:
        try:
            with open(
                _open("/proc/self/pagemap", os.O_RDONLY, dir_fd=OWN_CALL), "rb", 0
            ) as pagemap:
                entry = os.pread(pagemap.fileno(), 8, self._table // mmap.PAGESIZE * 8)
            return bool(struct.unpack("Q", entry)[0] & _IN_MEMORY_OR_SWAP)
        except (OSError, struct.error):
            return True
