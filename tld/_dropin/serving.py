"""Serves a program's compiles from the daemon where that is exact, and leaves others to stock."""

import contextlib
import functools
import os
import site
import threading
import time
from typing import Any

import tilelang
import torch

from tld._client import connection, driver
from tld._dropin import kernel_functions, reporting, run_summary, unverified
from tld._errors import CompileError, ToolchainFault, UsageError
from tld._protocol import fingerprints, targets
from tld._protocol.dropin import AskForStock, Declined, Forbidden, KernelFunction, Provide, Provided
from tld._protocol.model import Context, Diagnostic
from tld._protocol.remote import AskParallelism, Parallelism
from tld_compiler.frontends.tilelang.ir import sites, units
from tld_compiler.frontends.tilelang.private import (
    compile_hooks,
    customization,
    jit,
    pipeline,
    stock,
    tuning,
)
from tld_compiler.frontends.tilelang.private.compile_hooks import CompileRequest
from tld_compiler.frontends.tilelang.private.versions import backends

_RETRY_SECONDS = 30  # after a daemon could not be had
# TileLang would build these and fail only at the launch, or would take the program down.
_FINAL_CODES = ("-limit", "crash")
_INSTALLATION = fingerprints.of_path(tilelang.__file__)
_REPLY_TYPES: Any = (Provided, Declined, Forbidden)

# By key. TileLang too keeps them for ever, and a captured graph relies on that.
_kernels: dict[str, Any] = {}
_first_attach = threading.Lock()
_packing = threading.Lock()
_retry_at, _outage_reason = 0.0, ""
_registries = ""  # a digest, where the program may have changed them before `attach`


def attach(late: bool) -> None:
    """Hooks into TileLang, once. `late` means that the program has had time to change TileLang."""
    global _registries
    if not _first_attach.acquire(blocking=False):
        return
    customization.take_baseline(stock.COMPILING_MODULES, exempt=stock.CONSTRUCTOR)
    if late:
        customization.find_earlier_changes()
        _registries = customization.registries_digest()
    sites.record_macro_calls()
    compile_hooks.observe_elaboration(
        kernel_functions.note_jit_call, kernel_functions.note_definition
    )
    jit.observe_creation(kernel_functions.note_jit_created)
    compile_hooks.observe_failures(reporting.locate)
    compile_hooks.route_compiles(_compile)
    tuning.route_sweeps()
    tuning.widen_sweeps(_sweep_width)
    stock.bypass_binary_cache()
    os.register_at_fork(after_in_child=_reset_locks)


def _compile(request: CompileRequest) -> Any:
    """Returns the `JITKernel` for one of the program's compiles."""
    try:
        function = kernel_functions.function_of(request)
        message = _daemon_request(request, function)
    except Exception as error:  # a bad argument, or a TileLang or a torch that tld misreads
        run_summary.note(run_summary.STOCK, f"tld cannot read the request: {error!r}")
        return stock.compile_afresh(request)
    reply = _ask(message)
    if isinstance(reply, Forbidden):
        run_summary.note(run_summary.FAILED)
        raise CompileError(reply.diagnostics)
    if isinstance(reply, Declined):
        return _compile_with_stock(request, reply.reason)
    if reply.library is None:
        return _handle_failure(request, function, reply.diagnostics)
    if problem := driver.why_cannot_run(reply.library.code):
        return _fall_back(request, function, problem)
    kernel = _kernels.get(reply.key)
    if kernel is None:
        try:
            kernel = _kernels[reply.key] = unverified.kernel_from(request, reply)
        except Exception as error:
            return _fall_back(request, function, f"the library cannot be used: {error}")
        reporting.repeat_compiler_warnings(reply.compiler_warnings)
    reporting.warn(reply.diagnostics)
    run_summary.note(run_summary.CACHED if reply.ready else run_summary.BUILT)
    return kernel


def _daemon_request(request: CompileRequest, function: KernelFunction) -> Provide | AskForStock:
    """Returns the request for a library, or for leave to compile with stock, with the reason."""
    context, backend = _context(), backends.resolve(request.options)
    try:
        reason = stock.why_needed(request, backend) or customization.describe() or _why_outdated()
        target = None if reason else units.canonical_target(backend.target)
    except targets.TargetError:
        reason = target = None
    if target is None:
        reason = reason or f"tld does not build for {stock.target_name(backend)}"
        return AskForStock(context, function, reason)
    try:
        with _packing:
            unit, positions = units.unit_of(
                request.func, target, request.out_idx, request.pass_configs, request.flags
            )
    except Exception as error:  # TileLang has its own words for a bad option
        return AskForStock(context, function, str(error))
    if not units.survives_transport(unit, request.func):
        return AskForStock(context, function, "the kernel's TIR does not survive serialization")
    return Provide(context, function, unit, positions, _custom_library_folder(), _registries)


def _why_outdated() -> str | None:
    if fingerprints.of_path(tilelang.__file__) != _INSTALLATION:
        return "TileLang has been reinstalled since the program started"
    return None


@functools.cache
def _custom_library_folder() -> str:
    """Returns the folder of TileLang's libraries if a toolchain server would not find it there."""
    if os.path.dirname(os.path.dirname(tilelang.__file__)) in site.getsitepackages():
        return ""
    return os.path.dirname(pipeline.native_libraries()["libtilelang.so"])


def _context() -> Context:
    context = connection.current_context()
    # Asking would start CUDA, which a program that means to fork may not want yet.
    if torch.cuda.is_initialized():
        context = driver.with_gpus(context)
    return context._replace(environ=context.environ | stock.toolchain_variables())


def _ask(message: Provide | AskForStock) -> Provided | Declined | Forbidden:
    """Asks the daemon. After a failure to reach one, declines for a while without trying."""
    global _retry_at, _outage_reason
    reply: Provided | Declined | Forbidden
    if time.monotonic() < _retry_at:
        return Declined(_outage_reason)
    try:
        reply = connection.ask(message, _REPLY_TYPES, reporting.print_notice)
    except UsageError as error:
        reply = Declined(str(error))
    except (ToolchainFault, OSError) as error:
        reply = _ask_privately(message, str(error))
        if isinstance(reply, Declined):
            _retry_at, _outage_reason = time.monotonic() + _RETRY_SECONDS, reply.reason
    return reply


def _sweep_width() -> int:
    """Returns how many compiles the daemon can run at once, or 0 if it cannot be asked."""
    try:
        return connection.ask(AskParallelism(connection.current_context()), Parallelism).compiles
    except (ToolchainFault, UsageError, OSError):
        return 0


def _ask_privately(message: Provide | AskForStock, reason: str) -> Provided | Declined | Forbidden:
    """Asks a private daemon, which serves only if `no-compile` forbids TileLang to compile."""
    reply: Provided | Declined | Forbidden = Declined(reason)
    with (
        contextlib.suppress(ToolchainFault, UsageError, OSError),
        contextlib.closing(connection.connect_privately()) as daemon,
    ):
        reply = daemon.ask(AskForStock(message.context, message.function, reason), _REPLY_TYPES)
        if isinstance(reply, Forbidden):
            reply = daemon.ask(message, _REPLY_TYPES)
    return reply


def _handle_failure(
    request: CompileRequest, function: KernelFunction, diagnostics: list[Diagnostic]
) -> Any:
    """Lets TileLang try a kernel that tld failed on, so a program catches the usual exception."""
    errors = [diagnostic for diagnostic in diagnostics if diagnostic.severity == "error"]
    if any(error.code.endswith(_FINAL_CODES) for error in errors):
        run_summary.note(run_summary.FAILED)
        raise reporting.attach(RuntimeError(errors[0].message), diagnostics)
    if any(error.code == "timeout" for error in errors):
        reporting.warn(errors)  # now, since TileLang may never return
    try:
        kernel = stock.compile_afresh(request)
    except Exception as error:
        run_summary.note(run_summary.FAILED)
        reporting.attach(error, diagnostics)
        raise
    reporting.warn(diagnostics)
    reason = f"tld reports {errors[0].code} for a kernel that TileLang builds"
    _ask(AskForStock(_context(), function, reason))
    run_summary.note(run_summary.STOCK, reason)
    return kernel


def _fall_back(request: CompileRequest, function: KernelFunction, reason: str) -> Any:
    """Tells the daemon why its library cannot be used, and compiles with stock if allowed."""
    reply = _ask(AskForStock(_context(), function, reason))
    if isinstance(reply, Forbidden):
        raise CompileError(reply.diagnostics)
    return _compile_with_stock(request, reason)


def _compile_with_stock(request: CompileRequest, reason: str) -> Any:
    run_summary.note(run_summary.STOCK, reason)
    if customization.describe() or not stock.cache_can_key(request):
        return stock.compile_afresh(request)
    return stock.compile_with_cache(request)


def _reset_locks() -> None:
    global _packing
    _packing = threading.Lock()
