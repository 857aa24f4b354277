"""Loads a kernel's library into this process, with tvm-ffi and no compiler."""

import ctypes
import importlib.util
import itertools
import os
import threading
from typing import Any

from tld._client import driver, ffi
from tld._errors import ToolchainFault
from tld._protocol.jobs import Library

CodeIdentity = tuple[str, bool]

_lock = threading.Lock()
_runtimes: dict[str, ctypes.CDLL] = {}
# A rejected library and the right one have the same key, so the code's identity is added to it.
# Modules are never unloaded, because a captured graph may still use one.
_loaded: dict[tuple[str, CodeIdentity], tuple[Any, Any]] = {}
_load_numbers = itertools.count(1)


def code_identity(library: Library) -> CodeIdentity:
    """Returns what tells a rejected library from the one that has replaced it.

    The digest alone would not, since it covers neither host code nor a kernel for the CPU.
    """
    return library.digest, library.verification == "replaced"


def entry_point(key: str, library: Library, packages: dict[str, str]) -> Any:
    """Returns the function that launches a library's kernel, and loads the library if need be."""
    identity = key, code_identity(library)
    with _lock:
        if identity not in _loaded:
            if problem := driver.why_cannot_run(library.code):
                raise ToolchainFault(f"`{library.signature.name}` cannot run here: {problem}")
            tvm_ffi = ffi.import_tvm_ffi()
            for name in library.signature.runtime:
                _load_runtime(name, packages)
            module = _load_from_memory(tvm_ffi, library.code)
            _loaded[identity] = (module, module[library.signature.entry])
        _, function = _loaded[identity]
        return function


def _load_runtime(name: str, packages: dict[str, str]) -> None:
    """Loads a shared library that kernels need.

    Its symbols stay local, because TileLang's stubs of the CUDA libraries must not answer for other
    code.
    """
    if name in _runtimes:
        return
    package, _, file = name.partition("/")
    try:
        if file == "libtilelang.so" and (z3 := importlib.util.find_spec("z3")) and z3.origin:
            solver = os.path.join(os.path.dirname(z3.origin), "lib", "libz3.so")
            if os.path.exists(solver):
                _runtimes["z3"] = ctypes.CDLL(solver, os.RTLD_LAZY)
        _runtimes[name] = ctypes.CDLL(os.path.join(packages[package], file), os.RTLD_LAZY)
    except OSError as error:
        raise ToolchainFault(f"cannot load the kernel's runtime: {error}") from None


def _load_from_memory(tvm_ffi: Any, code: bytes) -> Any:
    """Loads a library from its bytes, so that nothing that happens to the store can harm it."""
    descriptor = os.memfd_create("tld-kernel")
    with open(descriptor, "wb") as file:
        file.write(code)
        file.flush()
        # The loader knows a library by its path and descriptors are reused, so each load spells
        # the path differently.
        detour = f"{next(_load_numbers):b}".replace("1", "./").replace("0", "/")
        load = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")
        return load(f"/proc/self/fd/{detour}{descriptor}", "so")
