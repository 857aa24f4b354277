"""TileLang's own compile: when it is needed, how to keep it fresh, and the object it returns."""

import os
import tempfile
from typing import IO, Any

from tilelang import JITKernel, env
from tilelang.backend.module import create_backend_context
from tilelang.cache.cuda_binary_cache import CUDABinaryCache
from tilelang.contrib import nvcc
from tilelang.engine.param import load_kernel_params
from tilelang.instrumentation import session
from tilelang.jit.abi import prepare_tvm_ffi_callee_allocated_outputs
from tilelang.jit.adapter import CachedTextSource, TVMFFIKernelAdapter

from tld._protocol import targets
from tld._protocol.dropin import Provided
from tld_compiler.tilelang_frontend.private import pipeline
from tld_compiler.tilelang_frontend.private.seams import CompileRequest

# Beside lowering, a patch to these changes what TileLang builds.
COMPILING_MODULES = ("tilelang.contrib.nvcc", "tilelang.contrib.nvrtc", "tilelang.jit.kernel")

_SERVED_BACKENDS = {"cuda": "tvm_ffi", "cpu": "cython"}
_DEBUG_CONFIGS = (
    "tl.ast_print_enable",
    "tl.debug_merge_shared_memory_allocations",
    "tl.enable_dump_ir",
    "tl.enable_reducer_plan_verbose",
    "tl.enable_vectorize_planner_verbose",
    "tl.layout_visualization_enable",
    "tl.pass_profile",
)
_OUTSIDE_THE_KEY = (
    *("NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "CPATH", "CPLUS_INCLUDE_PATH", "CXX", "CC"),
    "TILELANG_ENABLE_DATA_RACE_CHECK",
)

_kept: list[Any] = []  # as TileLang's cache would have, since a captured graph may rely on it


def obstacle(request: CompileRequest) -> str | None:
    """Why only TileLang itself can do this compile, going by its options."""
    backend = request.backend
    name = backend.execution_backend.name
    if backend.module.name not in _SERVED_BACKENDS:
        return f"tld does not build for the {backend.module.name} back end"
    if name != _SERVED_BACKENDS[backend.module.name]:
        return f"the execution backend is {name}"
    if backend.target_host.kind.name != "c":
        return f"the host target is {backend.target_host.kind.name}"
    return _debugging(request)


def target_name(request: CompileRequest) -> str:
    target = request.backend.target
    return str(target.attrs.get("arch", target.kind.name))


def toolchain_variables() -> dict[str, str]:
    """The folders that TileLang would compile with, however it came by them."""
    folders = {
        "TL_TEMPLATE_PATH": nvcc.TILELANG_TEMPLATE_PATH,
        "TL_CUTLASS_PATH": nvcc.CUTLASS_INCLUDE_DIR,
    }
    return {name: str(folder or "") for name, folder in folders.items()}


def cache_can_key(request: CompileRequest) -> bool:
    """Whether TileLang's cache key covers all that goes into this kernel."""
    package = str(env.TILELANG_PACKAGE_PATH)
    return not (
        request.flags
        or pipeline.named(request.pass_configs or {}).get("tl.device_compile_flags")
        or _debugging(request)
        or any(os.environ.get(name) for name in _OUTSIDE_THE_KEY)
        or any(not folder.startswith(package) for folder in toolchain_variables().values())
        or "include" in request.func.script(show_meta=True)
    )


def compile_with_cache(request: CompileRequest) -> Any:
    """Under a key of its own: an entry from a plain run may have had a callback's help."""
    return request.through_cache("tld")


def compile_afresh(request: CompileRequest) -> Any:
    kernel = _new_kernel(request, request.backend, from_database=False)
    if env.is_cache_enabled():
        _kept.append(kernel)
    return kernel


def bypass_binary_cache() -> None:
    """Its key leaves out headers and nvcc's variables."""
    CUDABinaryCache.load = classmethod(lambda *_: None)
    CUDABinaryCache.save = classmethod(lambda *_: None)


def kernel_from(request: CompileRequest, provided: Provided) -> Any:
    """A `JITKernel` like one from TileLang's disk cache, which needs no file to live on."""
    library, backend = provided.library, request.backend
    assert library is not None
    if library.target == targets.CPU:
        backend = create_backend_context(backend.target, backend.target_host, "tvm_ffi")
    kernel = _new_kernel(request, backend, from_database=True)
    func, outputs = prepare_tvm_ffi_callee_allocated_outputs(
        request.func, request.out_idx, supports_callee_allocated_outputs=True
    )
    with _library_file(library.code) as file:
        adapter = _Adapter.from_database(
            params=load_kernel_params(provided.params),
            result_idx=outputs,
            target=backend.target,
            func_or_mod=func,
            host_kernel_source=CachedTextSource(text=provided.host_source),
            device_kernel_source=CachedTextSource(text=library.device_source),
            kernel_lib_path=file.name,
            pass_configs=kernel.pass_configs,
            compile_flags=kernel.compile_flags,
        )
    adapter.code = library.code
    if library.signature.entry != "main":
        adapter.module = adapter.executable
        adapter.executable = adapter.module[library.signature.entry]
    kernel._set_adapter(adapter)
    return kernel


class _Adapter(TVMFFIKernelAdapter):
    code: bytes
    _file: IO[bytes] | None = None

    @property
    def libpath(self) -> str:
        """Written only when asked for, as by `export_library`."""
        if self._file is None or not os.path.exists(self._file.name):
            self._file = _library_file(self.code)
        return self._file.name

    @libpath.setter
    def libpath(self, _: str) -> None:
        pass


def _library_file(code: bytes) -> IO[bytes]:
    file = tempfile.NamedTemporaryFile(prefix="tld-kernel-", suffix=".so")  # noqa: SIM115
    file.write(code)
    file.flush()
    return file


def _new_kernel(request: CompileRequest, backend: Any, from_database: bool) -> Any:
    return JITKernel(
        request.func,
        out_idx=request.out_idx,
        verbose=request.verbose,
        pass_configs=request.pass_configs,
        compile_flags=request.compile_flags,
        backend_context=backend,
        from_database=from_database,
    )


def _debugging(request: CompileRequest) -> str | None:
    configs = pipeline.named(request.pass_configs or {})
    asked = {
        **{f"the pass config {name}": configs.get(name) for name in _DEBUG_CONFIGS},
        "`verbose`": request.verbose or env.get_default_verbose(),
        "TILELANG_PASS_DIFF": env.get_pass_diff_mode(),
        "TL_LOWER_TRACE": env.get_lower_trace_mode(),
        "TILELANG_PASS_PROFILE": env.is_pass_profile_enabled(),
        "TILELANG_JIT_DIAGNOSTICS": env.is_jit_diagnostics_enabled(),
        "TILELANG_CLEANUP_TEMP_FILES": not env.should_cleanup_temp_files(),
        "a pass instrument": session._tool_factories
        or session.current_compile_pass_instrumentation(),
    }
    return next((f"{name} asks for debug output" for name, on in asked.items() if on), None)
