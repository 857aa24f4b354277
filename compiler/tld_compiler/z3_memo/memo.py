"""Builds the stand-in in a server, and switches it on in the workers that lower."""

import contextlib
import ctypes
import mmap
import os
import platform
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tld._protocol.jobs import Log
from tld_compiler.frontend import Send
from tld_compiler.native import elf
from tld_compiler.z3_memo.api import FUNCTIONS, TESTED_Z3

_SOURCE = Path(__file__).with_name("stand_in.cc")
_TREE_BYTES = 64 << 20
_TREE_HEADER = struct.Struct("=QQ")  # the bytes used; whether Z3 has contradicted an answer


class Memo:
    """It builds while the server warms up. Then, after `load`, `problem` says why it is off."""

    def __init__(self, caller: str, cxx: list[str], scratch: str) -> None:
        """`caller` is the loaded library that calls Z3, if it is of a tested release."""
        self._path = f"{scratch}/z3-stand-in.so"
        self._tree = mmap.mmap(-1, _TREE_BYTES)
        self.problem = self._examine(caller) if cxx else "it needs a C++ compiler"
        if not self.problem:
            flags = ["-std=c++17", "-O1", "-fPIC", "-shared", "-o", self._path]
            self._compiler = subprocess.Popen([*cxx, *flags, str(_SOURCE), "-lstdc++"])

    def load(self) -> None:
        if self.problem:
            return
        self._compiler.wait()
        try:
            self._stand_in = ctypes.CDLL(self._path)
        except OSError as error:
            self.problem = f"its library was not built, or does not load: {error}"
            return
        self._stand_in.switch_on.restype = ctypes.c_bool
        for number, (name, result, arguments) in enumerate(FUNCTIONS):
            kinds = ctypes.c_char(result.encode()), arguments.encode()
            slot = ctypes.c_void_p(self._slots.get(name))
            self._stand_in.describe(number, *kinds, self._caller[name], slot)

    def make_room(self) -> None:
        """In the server: once the tree is full, later workers get an empty one."""
        used, is_contradicted = _TREE_HEADER.unpack_from(self._tree)
        if used >= _TREE_BYTES and not is_contradicted:
            self._tree = mmap.mmap(-1, _TREE_BYTES)

    def put_out_of_reach(self) -> None:
        """In a worker that is to run user code."""
        self._tree.close()

    @contextlib.contextmanager
    def answering(self, send: Send) -> Iterator[None]:
        """Around a worker's lowering. The stand-in stays until the worker ends."""
        _, is_contradicted = _TREE_HEADER.unpack_from(self._tree)
        if is_contradicted:
            send(Log("Z3's answers are no longer remembered, since one did not repeat"))
        tree = ctypes.byref(ctypes.c_char.from_buffer(self._tree)), ctypes.c_size_t(_TREE_BYTES)
        is_on = not self.problem and not is_contradicted and self._stand_in.switch_on(*tree)
        yield
        if is_on and (contexts := self._stand_in.count_contexts(False)):
            spared = contexts - self._stand_in.count_contexts(True)
            send(Log(f"Z3's answers were remembered for {spared} of {contexts} contexts"))

    def _examine(self, caller: str) -> str:
        """Finds the slots through which it calls Z3. It must have no other way there."""
        if not caller:
            return "it is not made for this build of the compiler"
        if platform.machine() != "x86_64":
            return f"it has not been tested on {platform.machine()}"
        called, otherwise = (_z3_references(caller, table) for table in (".rela.plt", ".rela.dyn"))
        if not called:
            return "this compiler loads no Z3"
        if unknown := (called.keys() - {each.name for each in FUNCTIONS}) | otherwise.keys():
            return f"it cannot stand in for {min(unknown)}"
        self._caller = ctypes.CDLL(caller, os.RTLD_NOLOAD)
        base = ctypes.c_size_t.from_address(self._caller._handle).value  # a link_map's `l_addr`
        self._slots = {name: base + offset for name, offset in called.items()}
        version = _z3_version(self._caller)
        return "" if version == TESTED_Z3 else f"it has not been tested with Z3 {version}"


def _z3_references(path: str, table: str) -> dict[str, int]:
    return {name: offset for name, offset in elf.references(path, table) if name.startswith("Z3_")}


def _z3_version(library: ctypes.CDLL) -> str:
    numbers = [ctypes.c_uint() for _ in range(4)]
    library.Z3_get_version(*map(ctypes.byref, numbers))
    return ".".join(str(number.value) for number in numbers[:3])
