"""Resolves a compile's target and back end, and runs the steps of lowering that depend on them.

From 0.1.14 on, TileLang resolves these into one context. Before, it passes the targets around.
"""

import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any, NamedTuple

import tvm
from tilelang import env

from tld_compiler.frontends.tilelang.private.versions import directives

# By name, because the attribute `tilelang.engine.lower` is a function.
_engine: Any = importlib.import_module("tilelang.engine.lower")
_HAS_CONTEXTS = importlib.util.find_spec("tilelang.backend.module") is not None


class Backend(NamedTuple):
    """Describes a compile's back end, the same way in every version."""

    name: str  # cuda, cpu, and others that tld leaves alone
    execution: str
    target: Any
    host: Any
    options: dict[str, Any]  # that give a `JITKernel` this back end

    @property
    def context(self) -> Any:
        return self.options["backend_context"]


def resolve(given: Mapping[str, Any]) -> Backend:
    """Returns the back end for the arguments of `KernelCache.cached`."""
    target = given.get("target") or env.get_default_target()
    host = given.get("target_host")
    execution = given.get("execution_backend") or env.get_default_execution_backend()
    if _HAS_CONTEXTS:
        from tilelang.backend.module import create_backend_context

        found = given.get("backend_context") or create_backend_context(target, host, execution)
        names = found.module.name, found.execution_backend.name
        return Backend(*names, found.target, found.target_host, {"backend_context": found})
    from tilelang.backend.execution_backend import resolve_execution_backend

    target = _engine.determine_target(target, return_object=True)
    execution = resolve_execution_backend(execution, target)
    name = "cpu" if target.kind.name == "c" else str(target.kind.name)
    options = {"target": target, "target_host": host, "execution_backend": execution}
    host = tvm.target.Target(_engine.canon_target_host(target, host))
    return Backend(name, execution, target, host, options)


def with_outputs(func: Any, out_idx: Any, backend: Backend) -> tuple[Any, Any, bool]:
    """Returns the function to lower, its outputs, and whether its library will allocate them."""
    if not _HAS_CONTEXTS:
        return func, out_idx, False
    from tilelang.jit.abi import prepare_tvm_ffi_callee_allocated_outputs as prepare

    if hasattr(backend.context.execution_backend, "supports_callee_allocated_outputs"):
        func, out_idx = prepare(func, out_idx, supports_callee_allocated_outputs=True)
        return func, out_idx, True
    func, out_idx = prepare(func, out_idx)
    return func, out_idx, backend.name == "cuda"


def split(func: Any, backend: Backend) -> tuple[Any, Any]:
    """Runs the passes, and returns the host's module and the device's."""
    where = [backend.context] if _HAS_CONTEXTS else [backend.target, backend.host]
    host_ir, device_ir, *_ = _engine.lower_to_host_device_ir(func, *where)
    return host_ir, device_ir


def device_code(device_ir: Any, backend: Backend, with_directives: bool) -> tuple[Any, str]:
    """Generates the device's code, and returns its module and its source."""
    is_compiled = backend.name != "cpu"
    if _HAS_CONTEXTS:
        generate = _engine.device_codegen if is_compiled else _engine.device_codegen_without_compile
        module = generate(device_ir, backend.context)
        return module, module.inspect_source()
    target = tvm.target.Target(backend.target, backend.host)
    prepared = _engine._prepare_device_codegen_mod(device_ir)
    generator = _engine.resolve_device_codegen(target)
    module = generator.lower(prepared, target, compile_device=is_compiled)
    if not with_directives:
        return module, module.inspect_source()
    return module, directives.added_to(
        module.inspect_source(),
        prepared,
        lambda marked: generator.lower(marked, target, compile_device=False).inspect_source(),
    )


def host_code(host_ir: Any, backend: Backend) -> Any:
    """Generates the host's code, and returns its module."""
    if _HAS_CONTEXTS:
        return _engine.host_codegen(host_ir, backend.context)
    target = tvm.target.Target(backend.target, backend.host)
    return _engine.host_codegen(host_ir, backend.host, target)


def set_adapter(kernel: Any, adapter: Any) -> None:
    """Gives a `JITKernel` the adapter that launches its library."""
    if hasattr(kernel, "_set_adapter"):
        kernel._set_adapter(adapter)
    else:
        kernel.adapter, kernel.torch_function = adapter, adapter.func
