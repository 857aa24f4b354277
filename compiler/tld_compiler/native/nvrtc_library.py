"""NVRTC through ctypes, with precompiled headers.

Most of a compile goes on the template headers at the top of the source. They are precompiled once
for each set of includes and options. Such a header holds addresses, so it is good only among forks
of the server that reserved the heap for it, and lives in that server's scratch folder.
"""

import contextlib
import ctypes
import fcntl
import glob
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from tld._protocol import fingerprints
from tld_compiler.frontend import ToolchainError
from tld_compiler.native.messages import SOURCE_NAME

_FIRST_WITH_PCH = (12, 8)
_HEAP_BYTES = 768 << 20  # address space only; the largest headers seen need 270 MB
_HEADERS_KEPT = 8


class NvrtcOutput(NamedTuple):
    code: bytes
    log: str


class Nvrtc:
    def __init__(self, path: str, scratch: str) -> None:
        try:
            # NVRTC asks for its builtins by bare name, which finds them only if already loaded.
            for builtins in glob.glob(
                f"{glob.escape(os.path.dirname(path))}/libnvrtc-builtins.so*"
            ):
                ctypes.CDLL(builtins)
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise ToolchainError(f"NVRTC does not load: {error}") from None
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version = (major.value, minor.value)
        if self.version < _FIRST_WITH_PCH:
            raise ToolchainError(
                f"NVRTC {major.value}.{minor.value} at {path} has no precompiled headers; "
                "they came with 12.8"
            )
        # Its own cache starts the CUDA driver, which does not survive a fork.
        self._always = ["--no-cache"] if self.version >= (12, 9) else []
        self._folder = os.path.join(scratch, "pch")
        os.makedirs(self._folder, exist_ok=True)
        self.build = self._reserve_heap()

    def compile(
        self, head: str, body: str, options: list[str], output: str, log: Callable[[str], None]
    ) -> NvrtcOutput:
        """Compile `head + body` to `CUBIN` or `PTX`. Only the toolchain's headers go in `head`."""
        stem = os.path.join(self._folder, fingerprints.key_of(head, options)[:24])
        # The declaration ends the precompiled part before any header of the user's.
        source = f'#include "{stem}.h"\nstatic_assert(true, "");\n{body}'
        os.makedirs(self._folder, exist_ok=True)
        with open(f"{stem}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.path.exists(f"{stem}.pch"):
                return self._compile_and_precompile(stem, head, source, options, output)
            os.utime(f"{stem}.lock")
        result = self._run(source, [*options, f"--use-pch={stem}.pch"], output)
        if result.code and "using precompiled header" not in result.log:
            log("the fast path was slow: NVRTC ignored its precompiled header, which is made anew")
            _remove(f"{stem}.pch")
        return result

    def _compile_and_precompile(
        self, stem: str, head: str, source: str, options: list[str], output: str
    ) -> NvrtcOutput:
        with open(f"{stem}.h", "w") as file:
            file.write(head)
        unfinished = os.path.abspath("unfinished.pch")
        result = self._run(source, [*options, f"--create-pch={unfinished}"], output)
        with contextlib.suppress(OSError):
            os.rename(unfinished, f"{stem}.pch")
            stems = [path[:-4] for path in glob.glob(f"{glob.escape(self._folder)}/*.pch")]
            stems.sort(key=lambda kept: os.path.getmtime(f"{kept}.lock"), reverse=True)
            for unused in stems[_HEADERS_KEPT:]:
                _remove(f"{unused}.pch")
        return result

    def _reserve_heap(self) -> str:
        """Fix the heap's address for every fork, and learn the exact version on the way."""
        self._library.nvrtcSetPCHHeapSize(ctypes.c_size_t(_HEAP_BYTES))
        header, precompiled = f"{self._folder}/first.h", f"{self._folder}/first.tmp"
        with open(header, "w") as file:
            file.write("struct Empty {};\n")
        source = f'#include "{header}"\nextern "C" __global__ void first() {{}}\n'
        options = ["--gpu-architecture=sm_80", f"--create-pch={precompiled}"]
        result = self._run(source, options, "PTX")
        _remove(precompiled)
        build = re.search(rb"\bV(\d+\.\d+\.\d+)", result.code)
        if build is None:
            raise ToolchainError(f"NVRTC cannot compile an empty kernel: {result.log.strip()}")
        return build[1].decode()

    def _run(self, source: str, options: list[str], output: str) -> NvrtcOutput:
        library, program = self._library, ctypes.c_void_p()
        library.nvrtcCreateProgram(
            ctypes.byref(program), os.fsencode(source), SOURCE_NAME.encode(), 0, None, None
        )
        encoded = [os.fsencode(option) for option in [*options, *self._always]]
        status = library.nvrtcCompileProgram(
            program, len(encoded), (ctypes.c_char_p * len(encoded))(*encoded)
        )
        log = self._get(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        code = self._get(program, output) if status == 0 else b""
        library.nvrtcDestroyProgram(ctypes.byref(program))
        return NvrtcOutput(code, log)

    def _get(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(self._library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(self._library, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
