"""Compiles this package's C++ into one library, which the store keeps for later servers."""

import contextlib
import ctypes
import platform
import subprocess
from pathlib import Path

from tld._protocol import fingerprints
from tld._protocol.jobs import HostObject
from tld._store import entries
from tld._store.store import Store

_FOLDER = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-shared", "-fno-semantic-interposition")
_KIND = "host"


class LibraryBuild:
    """Takes the library from the store, or compiles it in the background until `load` is called."""

    def __init__(self, cxx: list[str], cxx_version: str, scratch: str, store: Store) -> None:
        sources, headers = sorted(_FOLDER.glob("*.cc")), sorted(_FOLDER.glob("*.h"))
        texts = [path.read_bytes() for path in (*sources, *headers)]
        self.key = fingerprints.key_of(
            texts, _FLAGS, cxx_version, platform.machine(), platform.libc_ver()
        )
        self._path = Path(scratch, "fast-lowering.so")
        self._store = store
        self._compiler = None
        try:
            stored = entries.decode(_KIND, self.key, store.read(_KIND, self.key) or b"", HostObject)
        except entries.Damaged:
            command = [*cxx, *_FLAGS, "-o", str(self._path), *map(str, sources), "-lstdc++", "-lm"]
            self._compiler = subprocess.Popen(command)
        else:
            self._path.write_bytes(stored.code)
            store.touch(_KIND, self.key)

    def load(self) -> ctypes.CDLL:
        """Waits for the compiler, loads the library and stores it. Raises OSError."""
        if self._compiler and self._compiler.wait():
            raise OSError("the C++ compiler has failed")
        library = ctypes.CDLL(str(self._path))
        if self._compiler:
            entry = entries.encode(_KIND, self.key, HostObject(self._path.read_bytes()))
            with contextlib.suppress(OSError):  # the store may be read-only
                self._store.write(_KIND, self.key, entry)
        return library
