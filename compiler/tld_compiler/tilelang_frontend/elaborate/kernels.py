"""Gets the TIR of a kernel in any of TileLang's styles."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import tvm

from tld._protocol import targets
from tld._protocol.jobs import Elaborated
from tld._protocol.model import Calling
from tld_compiler import binding, policy
from tld_compiler.frontend import BadRequest, Call
from tld_compiler.tilelang_frontend.elaborate import python_checks, stand_ins
from tld_compiler.tilelang_frontend.ir import units
from tld_compiler.tilelang_frontend.lower import lowering
from tld_compiler.tilelang_frontend.private import customization, jit, pipeline, sampling
from tld_compiler.user.inputs import ledger


class FoundKernel(NamedTuple):
    """A prim_func with the options that its own file gives it."""

    func: Any
    arguments: dict[str, Any]
    calling: Calling = Calling(launches=False)
    options: jit.CompileOptions = jit.CompileOptions()


def intercept_compiles() -> None:
    """For the import: a module that runs a kernel at its top level must still load."""
    jit.intercept_compiles(lambda func, options: stand_ins.PretendKernel(func, options.out_idx))
    jit.intercept_lowering(lambda func, options: _note_lowering(), stand_ins.lowered_artifact)
    sampling.sample_instead_of_tuning(_tuning)
    sampling.replace_timer(stand_ins.do_bench)


def _note_lowering() -> None:
    ledger().note_pretence("it lowers a kernel, which tld leaves out of an import")


@contextlib.contextmanager
def _tuning() -> Iterator[None]:
    ledger().note_pretence("it runs the autotuner, whose choice tld makes up")
    yield


def elaborate(call: Call) -> Elaborated:
    return packed(call, find(call))


def find(call: Call) -> FoundKernel:
    def stop(func: Any, options: jit.CompileOptions) -> None:
        raise policy.CompileReached(func, options)

    jit.intercept_compiles(stop)
    jit.intercept_lowering(stop, lambda: None)
    python_checks.start()
    return _find(call)


def packed(call: Call, found: FoundKernel) -> Elaborated:
    own, given = found.options, call.options
    target, own_target = policy.targets_of(call, own.target, units.canonical_target)
    out_idx, pass_configs, flags = jit.with_function_options(
        found.func,
        own.out_idx if given.out_idx is None else given.out_idx,
        pipeline.named(own.pass_configs) | pipeline.named(given.pass_configs),
        [*own.compile_flags, *given.compile_flags],
    )
    unit, sites = units.unit_of(found.func, target, out_idx, pass_configs, flags)
    is_own = customization.describe() or not units.survives_transport(unit, found.func)
    lower_here = partial(lowering.lower_as_customized, unit, found.func) if is_own else None
    return policy.elaborated(unit, found.arguments, lower_here)._replace(
        findings=python_checks.findings(found.func),
        names=python_checks.names(found.func),
        sites=sites,
        calling=found.calling,
        own_target=own_target,
    )


def _find(call: Call) -> FoundKernel:
    if call.args_from != "recorded":  # a program gets what it asks for, and never an untuned guess
        untuned = sampling.first_config(call.kernel, call.args, call.kwargs)
        call = dataclasses.replace(call, kwargs=call.kwargs | untuned)
    kernel = jit.without_autotuner(call.kernel)
    if isinstance(kernel, tvm.tirx.PrimFunc):
        binding.reject_any(call)
        return FoundKernel(kernel, {}, Calling(launches=True))
    if not jit.is_jit(kernel):
        return _from_factory(call, kernel)
    stated_target = units.canonical_target(call.options.target)
    if not stated_target or kernel.target is None:
        return _from_jit(call, kernel)
    found = _from_jit(call, dataclasses.replace(kernel, target=targets.config(stated_target)))
    return found._replace(options=jit.options_of(kernel))


def _from_factory(call: Call, factory: Any) -> FoundKernel:
    """Arguments that the factory does not take are for the jit function that it returns."""
    signature = inspect.signature(factory)
    passed_on = {}
    if jit.defines_jit(factory) and not binding.takes_any_keyword(signature):
        passed_on = {k: v for k, v in call.kwargs.items() if k not in signature.parameters}
    own = {name: value for name, value in call.kwargs.items() if name not in passed_on}
    arguments = binding.bind(dataclasses.replace(call, kwargs=own), signature, set(), False)
    try:
        result = factory(*call.args, **own)
    except policy.CompileReached as compiled:
        result, options = compiled.made, compiled.options
    else:
        options = jit.CompileOptions()
    if jit.is_jit(jit.without_autotuner(result)):
        if call.args_from == "recorded":
            raise BadRequest("bad-argument", f"`{call.name}` returns a jit function, not a kernel")
        inner = _find(dataclasses.replace(call, kernel=result, args=[], kwargs=passed_on))
        return inner._replace(arguments=arguments | inner.arguments)
    binding.reject_unknown(call, [*own])
    if isinstance(result, list | tuple) and result and call.args_from != "recorded":
        result = next((part for part in result if isinstance(part, tvm.tirx.PrimFunc)), result)
    if not isinstance(result, tvm.tirx.PrimFunc):
        returned = f"`{call.name}` returned {type(result).__name__}, not a prim_func"
        raise BadRequest("bad-argument", returned)
    return FoundKernel(result, arguments, options=options)


def _from_jit(call: Call, kernel: Any) -> FoundKernel:
    runtime = jit.runtime_parameters(kernel)
    arguments = binding.bind(call, kernel.signature, set(runtime), extras_allowed=bool(runtime))
    compile_time = {name: value for name, value in arguments.items() if name not in runtime}
    try:
        func = kernel.get_tir(*call.args, **call.kwargs)
    except ValueError as error:
        if str(error).startswith("Cannot find value for constexpr"):
            raise BadRequest("bad-argument", " ".join(str(error).split())) from None
        raise
    if kernel.mode == "lazy":
        return FoundKernel(func, arguments, options=jit.options_of(kernel))
    constants = jit.constants(kernel, call.args, call.kwargs)
    accepted = [*kernel.signature.parameters, *(name for name, _, _ in constants)]
    if not binding.takes_any_keyword(kernel.signature):
        binding.reject_unknown(call, accepted)
    defaults = {name: kernel.signature.parameters[name].default for name in runtime}
    calling = Calling(
        launches=True,
        parameters=list(kernel.signature.parameters),
        runtime=runtime,
        runtime_defaults={
            name: repr(value)
            for name, value in defaults.items()
            if value is not inspect.Parameter.empty
        },
        constants=[dimension for _, dimension, _ in constants],
    )
    compile_time |= {name: value for name, _, value in constants}
    return FoundKernel(func, compile_time, calling, jit.options_of(kernel))
