"""Runs TileLang's own compile where that is needed, and keeps its caches from being stale."""

import os
from typing import Any

from tilelang import JITKernel, env
from tilelang.cache.cuda_binary_cache import CUDABinaryCache
from tilelang.contrib import nvcc

from tld._device_compiler import FLAG_VARIABLES, SEARCH_VARIABLES
from tld_compiler.frontends.tilelang.private import pipeline
from tld_compiler.frontends.tilelang.private.compile_hooks import CompileRequest
from tld_compiler.frontends.tilelang.private.versions import optional
from tld_compiler.frontends.tilelang.private.versions.backends import Backend

# Beside lowering, a patch to these changes what TileLang builds.
COMPILING_MODULES = ("tilelang.contrib.nvcc", "tilelang.contrib.nvrtc", "tilelang.jit.kernel")
# A served kernel is made by calling this, so a wrapper around it takes effect.
CONSTRUCTOR = "tilelang.jit.kernel.JITKernel.__init__"

_SERVED_BACKENDS = {"cuda": "tvm_ffi", "cpu": "cython"}
_DEBUG_CONFIGS = (
    "cuda.kernels_output_dir",
    "tl.ast_print_enable",
    "tl.debug_merge_shared_memory_allocations",
    "tl.enable_dump_ir",
    "tl.enable_reducer_plan_verbose",
    "tl.enable_vectorize_planner_verbose",
    "tl.layout_visualization_enable",
    "tl.pass_profile",
)
_OUTSIDE_THE_KEY = (
    *FLAG_VARIABLES,
    *SEARCH_VARIABLES,
    *("CXX", "CC", "TILELANG_ENABLE_DATA_RACE_CHECK"),
)

_kept: list[Any] = []  # as TileLang's cache would have, since a captured graph may rely on it


def why_needed(request: CompileRequest, backend: Backend) -> str | None:
    """Says why a compile's options are such that only TileLang can do it, or returns None."""
    if backend.name not in _SERVED_BACKENDS:
        return f"tld does not build for the {backend.name} back end"
    if backend.execution != _SERVED_BACKENDS[backend.name]:
        return f"the execution backend is {backend.execution}"
    if backend.host.kind.name != "c":
        return f"the host target is {backend.host.kind.name}"
    return _debugging(request)


def target_name(backend: Backend) -> str:
    """Returns a back end's architecture or kind, for a message."""
    return str(backend.target.attrs.get("arch", backend.target.kind.name))


def toolchain_variables() -> dict[str, str]:
    """Returns the folders that TileLang would compile with, as environment variables."""
    folders = {
        "TL_TEMPLATE_PATH": nvcc.TILELANG_TEMPLATE_PATH,
        "TL_CUTLASS_PATH": nvcc.CUTLASS_INCLUDE_DIR,
    }
    return {name: str(folder or "") for name, folder in folders.items()}


def cache_can_key(request: CompileRequest) -> bool:
    """Says whether TileLang's cache key covers all that goes into this kernel."""
    package = str(env.TILELANG_PACKAGE_PATH)
    return not (
        request.flags
        or pipeline.named(request.pass_configs).get("tl.device_compile_flags")
        or _debugging(request)
        or any(os.environ.get(name) for name in _OUTSIDE_THE_KEY)
        or any(not folder.startswith(package) for folder in toolchain_variables().values())
        or "include" in request.func.script(show_meta=True)
    )


def compile_with_cache(request: CompileRequest) -> Any:
    """Compiles through TileLang's cache.

    The key is one of tld's own, because a callback may have changed an entry from a plain run.
    """
    return request.through_cache("tld")


def compile_afresh(request: CompileRequest) -> Any:
    """Compiles with TileLang, without its cache."""
    kernel = JITKernel(request.func, out_idx=request.out_idx, **request.options)
    if env.is_cache_enabled():
        _kept.append(kernel)
    return kernel


def bypass_binary_cache() -> None:
    """Turns off TileLang's cubin cache, whose key leaves out headers and nvcc's variables."""
    CUDABinaryCache.load = classmethod(lambda *_: None)
    CUDABinaryCache.save = classmethod(lambda *_: None)


def _debugging(request: CompileRequest) -> str | None:
    """Says which option asks for TileLang's debug output, or returns None."""
    configs = pipeline.named(request.pass_configs)
    asked = {
        **{f"the pass config {name}": configs.get(name) for name in _DEBUG_CONFIGS},
        "`verbose`": request.options.get("verbose") or env.get_default_verbose(),
        "TILELANG_CLEANUP_TEMP_FILES": not env.should_cleanup_temp_files(),
    }
    asking = next((name for name, is_on in asked.items() if is_on), optional.debug_request())
    return asking and f"{asking} asks for debug output"
