"""Gives user code the client's environment variables, and notes which of them it reads.

Python's reads are noted by name. Native code gets its `environ` table on pages of their own, which
Linux maps only when they are touched. If the table is mapped afterwards, any variable may have been
read.
"""

import ctypes
import mmap
import os
import posix
import struct
from collections.abc import Iterator, MutableMapping
from typing import Any

from tld_compiler.user_code.sandbox import unobserved

_POINTER = struct.Struct("P")
_IN_MEMORY_OR_SWAP = 0b11 << 62  # in an entry of pagemap

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_size_t
_libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


class Environment(MutableMapping[bytes, bytes]):
    """Takes the place of the dictionary behind `os.environ` and `os.environb`."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.names_read: set[bytes] = set()
        self._was_walked = False
        self._variables = {os.fsencode(k): os.fsencode(v) for k, v in variables.items()}
        self._native = dict(self._variables)
        self._table = 0

    def install(self) -> None:
        """Makes these the variables of this process, for Python and for native code."""
        for holder in (os.environ, os.environb):
            vars(holder)["_data"] = self
        vars(posix)["environ"] = self
        vars(os).update(putenv=self._put, unsetenv=lambda name: self._put(name, None))
        self._lay_out_table()

    def was_read_whole(self) -> bool:
        """Returns whether any variable may have been read.

        Call this before a fork too, since the child starts with the table unmapped again.
        """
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
        """Replaces `putenv`, since the C library's own would touch the table."""
        self.was_read_whole()
        self._native.pop(os.fsencode(name), None)
        if value is not None:
            self._native[os.fsencode(name)] = os.fsencode(value)
        self._lay_out_table()

    def _lay_out_table(self) -> None:
        """Points the C library at a new table. Old ones stay, for `getenv`'s pointers."""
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
            with unobserved.open_to_read("/proc/self/pagemap") as pagemap:
                entry = os.pread(pagemap.fileno(), 8, self._table // mmap.PAGESIZE * 8)
            return bool(struct.unpack("Q", entry)[0] & _IN_MEMORY_OR_SWAP)
        except (OSError, struct.error):
            return True
