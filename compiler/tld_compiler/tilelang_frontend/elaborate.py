"""Gets the TIR of a kernel in any of TileLang's styles."""

import contextlib
import dataclasses
import difflib
import inspect
from typing import Any, NamedTuple

import tvm

from tld._protocol import fingerprints, targets, values
from tld._protocol.jobs import Elaborated
from tld._protocol.model import Calling
from tld_compiler.frontend import BadRequest, Call
from tld_compiler.tilelang_frontend import lowering, observing, units
from tld_compiler.tilelang_frontend.private import customization, jit, pipeline


class _Found(NamedTuple):
    """A prim_func with the options that its own file gives it."""

    func: Any
    arguments: dict[str, Any]
    calling: Calling
    options: jit.CompileOptions


class _Compiled(BaseException):
    """Stops a function that goes on to compile the kernel that it has built."""

    def __init__(self, func: Any, options: jit.CompileOptions) -> None:
        self.func, self.options = func, options


def intercept_compiles() -> None:
    def stop(func: Any, options: jit.CompileOptions) -> None:
        raise _Compiled(func, options)

    jit.intercept_compiles(stop)


def elaborate(call: Call) -> Elaborated:
    stated = units.canonical_target(call.options.target)
    observing.start()
    found = _find(call, stated)
    own, given = found.options, call.options
    target = stated or units.canonical_target(own.target) or call.program.default_target
    out_idx, pass_configs, flags = jit.with_function_options(
        found.func,
        own.out_idx if given.out_idx is None else given.out_idx,
        pipeline.named(own.pass_configs) | pipeline.named(given.pass_configs),
        [*own.compile_flags, *given.compile_flags],
    )
    unit, sites = units.unit_of(found.func, target, out_idx, pass_configs, flags)
    lowered = None
    if customization.describe() or not units.survives_transport(unit, found.func):
        # Only this process can lower it, and anything that the file ran may have had a say.
        lowered = lowering.lower_as_customized(unit, found.func)
        made = [lowered.device_source, lowered.host_source, lowered.embedding, lowered.findings]
        unit = unit._replace(digest=fingerprints.key_of(unit.digest, made))
    return Elaborated(
        args={name: _shown(value) for name, value in found.arguments.items()},
        canonical=_canonical(found.arguments),
        findings=observing.findings(found.func),
        names=observing.names(found.func),
        unit=unit,
        sites=sites,
        calling=found.calling,
        lowered=lowered,
    )


def _find(call: Call, stated_target: str | None) -> _Found:
    kernel = jit.without_autotuner(call.kernel)
    if isinstance(kernel, tvm.tirx.PrimFunc):
        if call.args or call.kwargs:
            raise BadRequest(
                "bad-argument", f"`{call.name}` is a prim_func, and takes no arguments"
            )
        return _Found(kernel, {}, Calling(launches=True), jit.CompileOptions())
    if jit.is_jit(kernel):
        if stated_target and kernel.target is not None:
            kernel = dataclasses.replace(kernel, target=targets.config(stated_target))
        return _from_jit(call, kernel)
    arguments = _bind(call, inspect.signature(kernel), set(), extras_allowed=False)
    options = jit.CompileOptions()
    try:
        func = kernel(*call.args, **call.kwargs)
    except _Compiled as compiled:
        func, options = compiled.func, compiled.options
    if not isinstance(func, tvm.tirx.PrimFunc):
        raise TypeError(f"`{call.name}` returned {type(func).__name__}, not a prim_func")
    return _Found(func, arguments, Calling(launches=False), options)


def _from_jit(call: Call, kernel: Any) -> _Found:
    runtime = jit.runtime_parameters(kernel)
    arguments = _bind(call, kernel.signature, set(runtime), extras_allowed=bool(runtime))
    compile_time = {name: value for name, value in arguments.items() if name not in runtime}
    try:
        func = kernel.get_tir(*call.args, **call.kwargs)
    except ValueError as error:
        if str(error).startswith("Cannot find value for constexpr"):
            raise BadRequest("bad-argument", " ".join(str(error).split())) from None
        raise
    if kernel.mode == "lazy":
        return _Found(func, arguments, Calling(launches=False), jit.options_of(kernel))
    constants = jit.constants(kernel, call.args, call.kwargs)
    accepted = [*kernel.signature.parameters, *(name for name, _, _ in constants)]
    if not _takes_any_keyword(kernel.signature):
        _reject_unknown(call, accepted)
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
    return _Found(func, compile_time, calling, jit.options_of(kernel))


def _bind(
    call: Call, signature: inspect.Signature, optional: set[str], extras_allowed: bool
) -> dict[str, Any]:
    """Each argument by name, defaults included. An eager kernel also takes its `T.const` names."""
    parameters = signature.parameters
    extras = {name: value for name, value in call.kwargs.items() if name not in parameters}
    if not extras_allowed and not _takes_any_keyword(signature):
        _reject_unknown(call, list(parameters))
    try:
        known = {name: value for name, value in call.kwargs.items() if name not in extras}
        bound = signature.bind_partial(*call.args, **known)
    except TypeError as error:
        raise BadRequest("bad-argument", f"`{call.name}`: {error}") from None
    bound.apply_defaults()
    if missing := [name for name in parameters if name not in bound.arguments.keys() | optional]:
        raise BadRequest("bad-argument", f"`{call.name}` needs a value for {', '.join(missing)}")
    return {
        name: value
        for name, value in bound.arguments.items()
        if parameters[name].kind is not inspect.Parameter.VAR_KEYWORD
    } | extras


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())


def _reject_unknown(call: Call, accepted: list[str]) -> None:
    for name in call.kwargs:
        if name not in accepted:
            nearest = difflib.get_close_matches(name, accepted, n=1)
            hint = (
                f"did you mean `{nearest[0]}`?"
                if nearest
                else f"it takes {', '.join(accepted) or 'none'}"
            )
            raise BadRequest("bad-argument", f"`{call.name}` has no argument `{name}`; {hint}")


def _shown(value: Any) -> str:
    """A repr, except where that would be an address or the word `buffer`."""
    if hasattr(value, "shape") or callable(value):
        with contextlib.suppress(values.Undescribable):
            if not isinstance(value, str):
                return values.describe(value)
    return repr(value)


def _canonical(arguments: dict[str, Any]) -> dict[str, str] | None:
    try:
        return {name: values.describe(value) for name, value in arguments.items()}
    except values.Undescribable:
        return None
