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
from tld._protocol.model import JIT_ARGUMENT, CallingConvention
from tld_compiler.frontends import policy
from tld_compiler.frontends.interface import BadRequest, Call, NoKernel, ReturnsJit
from tld_compiler.frontends.tilelang.elaborate import (
    factories,
    interfaces,
    python_checks,
    stand_ins,
    wrappers,
)
from tld_compiler.frontends.tilelang.elaborate.factories import FactoryResult
from tld_compiler.frontends.tilelang.ir import units
from tld_compiler.frontends.tilelang.lower import lowering
from tld_compiler.frontends.tilelang.private import customization, jit, pipeline, sampling
from tld_compiler.user_code import binding
from tld_compiler.user_code.reads.input_log import input_log


class FoundKernel(NamedTuple):
    """A prim_func with the options that its own file gives it."""

    func: Any
    arguments: dict[str, Any]
    calling: CallingConvention = CallingConvention(launches=False)
    options: jit.CompileOptions = jit.CompileOptions()


def intercept_compiles() -> None:
    """Gives user code stand-ins for compiles, so that a module that runs a kernel still loads."""
    jit.intercept_compiles(lambda func, options: stand_ins.PretendKernel(func, options.out_idx))
    jit.intercept_lowering(lambda func, options: _note_lowering(), stand_ins.lowered_artifact)
    sampling.sample_instead_of_tuning(_tuning)
    sampling.replace_timer(stand_ins.do_bench)


def _note_lowering() -> None:
    input_log().note_pretence("it lowers a kernel, which tld leaves out of an import")


@contextlib.contextmanager
def _tuning() -> Iterator[None]:
    input_log().note_pretence("it runs the autotuner, whose choice tld makes up")
    yield


def elaborate(call: Call) -> Elaborated:
    return pack(call, find(call))


def find(call: Call) -> FoundKernel:
    """Runs the kernel's Python, and returns its prim_func. Raises what the kernel raises."""
    factories.stop_at_compiles()
    python_checks.start()
    return _find(call)


def pack(call: Call, found: FoundKernel) -> Elaborated:
    """Returns the result for the daemon: the TIR with its merged options, and any findings."""
    own, given = found.options, call.options
    target, own_target = policy.targets_of(call, own.target, units.canonical_target)
    out_idx, pass_configs, flags = jit.with_function_options(
        found.func,
        own.out_idx if given.out_idx is None else given.out_idx,
        pipeline.named(own.pass_configs) | pipeline.named(given.pass_configs),
        [*own.compile_flags, *given.compile_flags],
    )
    unit, sites = units.unit_of(found.func, target, out_idx, pass_configs, flags)
    needs_this_process = customization.describe() or not units.survives_transport(unit, found.func)
    lower_here = (
        partial(lowering.lower_as_customized, unit, found.func) if needs_this_process else None
    )
    interface = ""
    if call.args_from == "rehearsal" and not call.program.may_skip_statements:  # not for an editor
        interface = interfaces.of(found.func, unit.out_idx, unit.script).digest
    return policy.elaborated(unit, found.arguments, lower_here)._replace(
        interface=interface,
        findings=python_checks.findings(found.func),
        names=python_checks.names(found.func),
        sites=sites,
        calling=found.calling,
        own_target=own_target,
    )


def _find(call: Call) -> FoundKernel:
    """Unwraps caches and the autotuner, and then goes on by the kernel's style."""
    call = dataclasses.replace(call, kernel=jit.without_caches(call.kernel))
    if call.args_from != "recorded":  # a real program must never get an untuned configuration
        untuned = sampling.first_config(call.kernel, call.args, call.kwargs)
        call = dataclasses.replace(call, kwargs=call.kwargs | untuned)
    kernel = jit.without_autotuner(call.kernel)
    if jit.is_macro(kernel):
        raise NoKernel
    if isinstance(kernel, tvm.tirx.PrimFunc):
        binding.reject_any(call)
        return FoundKernel(kernel, {}, CallingConvention(launches=True))
    if JIT_ARGUMENT in call.kwargs:
        return _from_named_jit(call)
    if not jit.is_jit(kernel):
        return _from_function(call)
    stated_target = units.canonical_target(call.options.target)
    if not stated_target or kernel.target is None:
        return _from_jit(call, kernel)
    found = _from_jit(call, dataclasses.replace(kernel, target=targets.config(stated_target)))
    return found._replace(options=jit.options_of(kernel))


def _from_named_jit(call: Call) -> FoundKernel:
    """Elaborates the jit function that the call names, and bypasses any wrapper around it.

    The arguments were seen at that jit function, so no wrapper may change them again.
    """
    kwargs = dict(call.kwargs)
    name = kwargs.pop(JIT_ARGUMENT)
    call, function = dataclasses.replace(call, kwargs=kwargs), wrappers.defined(call)
    if function and name == function.__name__ and not wrappers.defines(function, name):
        # A lazy wrapper may have to import TileLang first. The options come with the call.
        with contextlib.suppress(Exception, policy.CompileReached):
            wrappers.call_through(call, function)
        found = _find(dataclasses.replace(call, kernel=jit.plain_jit(function)))
    else:
        intercept_compiles()  # the factory may use its other kernels
        factory = call.kernel if inspect.ismethod(call.kernel) else function or call.kernel
        found = _from_factory(dataclasses.replace(call, kernel=factory), name)
    return found._replace(arguments=found.arguments | {JIT_ARGUMENT: name})


def _from_function(call: Call) -> FoundKernel:
    """Elaborates a factory, an eager kernel's body, or a library's wrapper around either."""
    function = wrappers.defined(call)
    if function is None or not wrappers.is_jitted_elsewhere(call.kernel, function):
        return _from_factory(call)
    if function is call.kernel:
        return _find(dataclasses.replace(call, kernel=wrappers.jit_of(function)))
    outcome = wrappers.call_through(call, function)
    if outcome.reached is None:
        return _from_result(call, outcome.result, {}, {})
    if call.args_from == "recorded" and not outcome.is_transparent:
        does_more = "does more than call its jit function, so only `tld run` can serve it"
        raise BadRequest("bad-argument", f"the wrapper of `{call.name}` {does_more}")
    return _find(outcome.reached)


def _from_factory(call: Call, jit_name: str = "") -> FoundKernel:
    """Calls a factory. Arguments that it does not take go to a jit function that it defines."""
    signature = inspect.signature(call.kernel)
    passed_on = {}
    is_from_program = call.args_from == "recorded"
    passes_on = jit_name or (
        wrappers.may_define_jit(wrappers.defined(call)) and not is_from_program
    )
    if passes_on and not binding.takes_any_keyword(signature):
        passed_on = {k: v for k, v in call.kwargs.items() if k not in signature.parameters}
    own = {name: value for name, value in call.kwargs.items() if name not in passed_on}
    arguments = binding.bind(dataclasses.replace(call, kwargs=own), signature, set(), False)
    made: list[Any] = []
    jit.observe_creation(made.append)
    # The compiles of a factory whose jit function is named are pretence already.
    result = FactoryResult(call.kernel(*call.args, **own)) if jit_name else factories.run(call, own)
    by_name = {jit.function_of(kernel).__name__: kernel for kernel in made}
    if jit_name:
        if jit_name not in by_name:
            raise BadRequest("bad-argument", f"`{call.name}` defines no jit function `{jit_name}`")
        factories.stop_at_compiles()
        inner = _find(
            dataclasses.replace(call, kernel=by_name[jit_name], args=[], kwargs=passed_on)
        )
        return inner._replace(arguments=arguments | inner.arguments)
    if by_name and not is_from_program and not factories.holds_kernel(result.value):
        # The factory returns a function that calls its jit functions, so the first stands for it.
        result = FactoryResult(next(iter(by_name.values())))
    return _from_result(call, result, arguments, passed_on)


def _from_result(
    call: Call,
    made: FactoryResult,
    arguments: dict[str, Any],
    passed_on: dict[str, Any],
) -> FoundKernel:
    """Returns the kernel in a factory's result. A jit function there is called with `passed_on`."""
    result = made.value
    if isinstance(result, list | tuple) and call.args_from != "recorded":
        result = next(filter(factories.holds_kernel, result), result)
    if jit.is_jit(kernel := jit.without_autotuner(result)):
        if call.args_from == "recorded":
            names = list(kernel.signature.parameters)
            raise ReturnsJit(
                CallingConvention(False, names, returns_jit=jit.function_of(kernel).__name__)
            )
        inner = _find(dataclasses.replace(call, kernel=result, args=[], kwargs=passed_on))
        return inner._replace(arguments=arguments | inner.arguments)
    binding.reject_unknown(call, [name for name in call.kwargs if name not in passed_on])
    if not isinstance(result, tvm.tirx.PrimFunc):
        returned = f"`{call.name}` returned {type(result).__name__}, not a prim_func"
        raise BadRequest("bad-argument", returned)
    calling = CallingConvention(launches=False, does_more=made.does_more)
    return FoundKernel(result, arguments or call.kwargs, calling, made.options)


def _from_jit(call: Call, kernel: Any) -> FoundKernel:
    """Elaborates a jit function, and for an eager one works out how a launch calls it."""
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
    calling = CallingConvention(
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
