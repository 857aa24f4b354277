"""Wraps a library of tld's in a `JITKernel`, which needs no file to stay on disk."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from tilelang import JITKernel
from tilelang.engine.param import CompiledArtifact
from tilelang.jit.adapter import CachedTextSource, TVMFFIKernelAdapter

from tld._protocol.dropin import Provided
from tld_compiler.frontends.tilelang.private import pipeline, stock
from tld_compiler.frontends.tilelang.private.compile_hooks import CompileRequest
from tld_compiler.frontends.tilelang.private.versions import backends

_MODULES = ("host_mod", "device_mod", "rt_mod")


def kernel_from(request: CompileRequest, provided: Provided) -> Any:
    """Returns the `JITKernel` for a library. Raises if it would differ from TileLang's own."""
    library, backend = provided.library, backends.resolve(request.options)
    assert library is not None
    if backend.name == "cpu":
        given = {"target": backend.target, "execution_backend": "tvm_ffi"}
        backend = backends.resolve(given | {"target_host": backend.host})
    kernel = _empty_kernel(request, backend)
    func, outputs, _ = backends.with_outputs(request.func, request.out_idx, backend)
    with _library_file(library.code) as file:
        adapter = _Adapter.from_database(
            params=pipeline.parameters(func),
            result_idx=outputs,
            target=backend.target,
            func_or_mod=func,
            host_kernel_source=CachedTextSource(text=provided.host_source),
            device_kernel_source=CachedTextSource(text=library.device_source),
            kernel_lib_path=file.name,
            pass_configs=kernel.pass_configs,
            compile_flags=kernel.compile_flags,
        )
    adapter.code = lambda: library.code
    if library.signature.entry != "main":
        adapter.module = adapter.executable
        adapter.executable = adapter.module[library.signature.entry]
    from_stock = functools.cache(lambda: stock.compile_afresh(request))
    if backend.name == "cpu":
        adapter.func = _with_cythons_options(adapter.func, from_stock)
    backends.set_adapter(kernel, adapter)
    kernel.artifact = _Artifact(adapter.params, library.device_source, backend, from_stock)
    kernel.export_library = functools.partial(_export, adapter)
    return kernel


def redirect(kernel: Any, launch: Callable[..., Any], code: Callable[[], bytes]) -> None:
    """Sends a kernel's launches to `launch`, and has `code` give the library for any file."""
    kernel.adapter.func = kernel.torch_function = launch
    kernel.adapter.code = code


def after_first_launch(kernel: Any, observe: Callable[[tuple[Any, ...]], None]) -> None:
    """Calls `observe` with the inputs of a kernel's first launch, and costs later ones nothing."""
    launch = kernel.torch_function

    def launch_first(*args: Any, **kwargs: Any) -> Any:
        is_first = kernel.torch_function is launch_first  # a program may have kept this function
        if is_first:
            kernel.adapter.func = kernel.torch_function = launch
        result = launch(*args, **kwargs)
        if is_first:
            observe(args)
        return result

    kernel.adapter.func = kernel.torch_function = launch_first


def take_library(kernel: Any, other: Any) -> None:
    """Gives a kernel the loaded library of another build of itself.

    Its own stays loaded, since launches of it may still be under way.
    """
    adapter = kernel.adapter
    adapter.replaced = adapter.executable, getattr(adapter, "module", None)
    adapter.executable = other.adapter.executable
    adapter.module = getattr(other.adapter, "module", None)


def _empty_kernel(request: CompileRequest, backend: backends.Backend) -> Any:
    """Makes a kernel with no library, through the constructor, which vLLM and others wrap."""
    options = request.options | backend.options
    kernel = JITKernel(request.func, out_idx=request.out_idx, from_database=True, **options)
    made = request._replace(options=vars(kernel))
    if not (
        kernel.prim_func is request.func
        and str(kernel.target) == str(backend.target)
        and made.flags == request.flags
        and made.pass_configs == pipeline.normalize_quietly(request.pass_configs)
    ):
        raise RuntimeError("a patch to JITKernel changes what it compiles")
    return kernel


class _Adapter(TVMFFIKernelAdapter):
    """Writes its library to a file only when the path is asked for."""

    code: Callable[[], bytes]
    _file: IO[bytes] | None = None

    @property
    def libpath(self) -> str:
        if self._file is None or not os.path.exists(self._file.name):
            self._file = _library_file(self.code())
        return self._file.name

    @libpath.setter
    def libpath(self, _: str) -> None:
        pass


class _Artifact(CompiledArtifact):
    """Has TileLang compile the kernel if one of its modules is asked for."""

    def __init__(
        self, params: Any, source: str, backend: backends.Backend, from_stock: Callable[[], Any]
    ) -> None:
        self.params, self.kernel_source = params, source
        self.target, self.target_host = backend.target, backend.host
        self._from_stock = from_stock

    def __getattribute__(self, name: str) -> Any:
        if name in _MODULES and name not in vars(self):
            return getattr(self._from_stock().artifact, name)
        return super().__getattribute__(name)


def _with_cythons_options(launch: Any, from_stock: Callable[[], Any]) -> Any:
    """Wraps a launch so that it takes the keywords of TileLang's Cython back end."""

    def call(*inputs: Any, stream: int = -1, skip_tensor_validation: bool = False) -> Any:
        try:
            return launch(*inputs)
        except Exception:
            if not skip_tensor_validation:
                raise
        # tld's library always validates, and does so before it runs anything.
        return from_stock()(*inputs, stream=stream, skip_tensor_validation=True)

    return call


def _export(adapter: _Adapter, kernel_file: str) -> None:
    code, path = adapter.code(), Path(kernel_file)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # it may be loaded
    path.write_bytes(code)


def _library_file(code: bytes) -> IO[bytes]:
    file = tempfile.NamedTemporaryFile(prefix="tld-kernel-", suffix=".so")  # noqa: SIM115
    file.write(code)
    file.flush()
    return file
