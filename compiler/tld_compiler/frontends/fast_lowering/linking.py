"""Points the calls that a loaded library makes by name at other functions."""

import ctypes
import mmap
import os
from collections import defaultdict

from tld_compiler.native import elf

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


class LoadedLibrary:
    """Finds the slots in which the loader put the addresses that a library calls."""

    def __init__(self, path: str, prefixes: tuple[str, ...]) -> None:
        """Reads the slots of the symbols that start with one of `prefixes`."""
        self.functions = ctypes.CDLL(path, os.RTLD_NOLOAD)
        base = ctypes.c_size_t.from_address(self.functions._handle).value  # a link_map's `l_addr`
        self.slots: defaultdict[str, list[int]] = defaultdict(list)
        for table in (".rela.plt", ".rela.dyn"):
            for name, offset in elf.references(path, table, prefixes):
                self.slots[name].append(base + offset)

    def make_writable(self) -> None:
        """Makes all slots writable, so that no redirection can fail halfway. Raises OSError."""
        for slots in self.slots.values():
            for slot in slots:
                page = slot - slot % mmap.PAGESIZE
                if _libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def redirect(self, name: str, address: int) -> None:
        for slot in self.slots[name]:
            ctypes.c_size_t.from_address(slot).value = address
