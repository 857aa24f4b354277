"""Gets the TIR of a prim_func, a module's function or a factory, and packs it into a `Unit`."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from tld._protocol import fingerprints, targets
from tld._protocol.jobs import Elaborated, Unit
from tld._protocol.model import CallingConvention
from tld_compiler.frontends import build_options, policy, tir_identity
from tld_compiler.frontends.interface import BadRequest, Call
from tld_compiler.frontends.tvm import lowering, nodes, serialization, sites
from tld_compiler.frontends.tvm.codegen import cuda_flags
from tld_compiler.user_code import binding
from tld_compiler.user_code.reads.input_log import input_log

_COMPILE_CALLBACK = "tvm_callback_cuda_compile"
_STOCK_CALLBACK = tvm.get_global_func(_COMPILE_CALLBACK)


class _CompileOptions(NamedTuple):
    """Holds the target and the pass configs with which a factory calls `tvm.compile`."""

    target: Any = None
    configs: dict[str, Any] = {}


def intercept_compiles() -> None:
    """Makes `tvm.compile` stop the factory that calls it, and hand over its module."""

    def stop(mod: Any, target: Any = None, pipeline: Any = None) -> None:
        context = tvm.transform.PassContext.current()
        if pipeline not in (None, "default", "tirx") or context.disabled_pass:
            input_log().note_pretence("it chooses TVM's passes, and tld runs only the usual ones")
        configs = {str(name): getattr(v, "value", v) for name, v in context.config.items()}
        target = target or tvm.target.Target.current(allow_none=True)
        raise policy.CompileReached(mod, _CompileOptions(target, configs))

    tirx.build = stop  # `tvm.compile` ends here too


def keep_members_reachable() -> None:
    """Lets `Module.name` give the function with its module, which holds its callees."""

    def member(module: Any, name: str) -> Any:
        if name.startswith("__") or name not in nodes.functions(module):
            raise AttributeError(f"the module has no prim_func `{name}`")
        func = module[name]
        func.tld_home = (module, name)
        return func

    tvm.IRModule.__getattr__ = member


def elaborate(call: Call, is_customized: Callable[[], bool]) -> Elaborated:
    """Runs a kernel's Python, and returns its unit with the sites of its statements."""
    made, arguments, compiled = _run(call)
    owner, name = _find_kernel(call, made)
    options = call.options
    own = compiled.target or owner[name].attrs.get("target")
    target, own_target = policy.targets_of(call, own, _canonical_target)
    module = _with_callees(owner, name)
    configs = compiled.configs | dict(options.pass_configs)
    build_options.check_pass_configs(configs)
    flags = build_options.flag_tokens(options.compile_flags)
    if target != targets.CPU:
        flags = [*cuda_flags.from_environment(), *flags]
        if not tvm.get_global_func(_COMPILE_CALLBACK).same_as(_STOCK_CALLBACK):
            input_log().note_pretence(
                f"it replaces `{_COMPILE_CALLBACK}`; use `compile_flags` instead"
            )
    printed_digest = fingerprints.key_of(name, module.script(show_meta=True))
    unit = Unit(
        name=name,
        tir=serialization.pack(module),
        digest=tir_identity.digest(module, printed_digest),
        printed_digest=printed_digest,
        script=module.script() if len(module.functions) > 1 else module[name].script(),
        target=target,
        out_idx=build_options.output_indices(options.out_idx, len(module[name].params)),
        pass_configs={key: _json(key, configs[key]) for key in sorted(configs)},
        device_flags=flags,
    )
    lower_here = partial(lowering.lowered, unit, lambda _: None) if is_customized() else None
    return policy.elaborated(unit, arguments or {}, lower_here)._replace(
        sites=sites.sites_of(module),
        calling=CallingConvention(launches=arguments is None),
        own_target=own_target,
    )


def _run(call: Call) -> tuple[Any, dict[str, Any] | None, _CompileOptions]:
    """Returns what the kernel's Python gives, its arguments if it takes any, and its options."""
    kernel = call.kernel
    if isinstance(kernel, tirx.PrimFunc):
        binding.reject_any(call)
        return kernel, None, _CompileOptions()
    if hasattr(kernel, "constexpr_names"):  # `@T.jit`
        every = inspect.signature(kernel.func).parameters.values()
        signature = inspect.Signature([p for p in every if p.name in kernel.constexpr_names])
        arguments = binding.bind(call, signature, set(), extras_allowed=False)
        return kernel.specialize(**arguments), arguments, _CompileOptions()
    arguments = binding.bind(call, inspect.signature(kernel), set(), extras_allowed=False)
    try:
        return kernel(*call.args, **call.kwargs), arguments, _CompileOptions()
    except policy.CompileReached as compiled:
        return compiled.made, arguments, compiled.options


def _find_kernel(call: Call, made: Any) -> tuple[Any, str]:
    """Returns the module that holds the kernel, and the kernel's name there."""
    if isinstance(made, tvm.s_tir.Schedule):
        made = made.mod
    if isinstance(made, tirx.PrimFunc):
        name = str(made.attrs.get("global_symbol") or call.name.rpartition(".")[2])
        return getattr(made, "tld_home", None) or (tvm.IRModule({name: made}), name)
    if not isinstance(made, tvm.IRModule):
        raise TypeError(f"`{call.name}` returned {type(made).__name__}, not a prim_func")
    functions = nodes.functions(made)
    called = {name for func in functions.values() for name in _callees(func)}
    roots = [name for name in functions if name not in called]
    if "main" not in roots and len(roots) != 1:
        raise TypeError(
            f"`{call.name}` returned a module with {len(roots)} kernels; "
            "return one of them, or name one `main`"
        )
    return made, "main" if "main" in roots else roots[0]


def _with_callees(owner: Any, name: str) -> Any:
    """Returns a module of the kernel and its callees, so that other edits do not change it."""
    functions, needed = nodes.functions(owner), [name]
    for caller in needed:
        needed += [new for new in _callees(functions[caller]) if new not in needed]
    # Callees are private, so that the kernel is the library's one entry.
    kept = {member: functions[member].without_attr("global_symbol") for member in needed}
    kept[name] = kept[name].without_attr("target").with_attr("global_symbol", name)
    return tvm.IRModule({owner.get_global_var(member): kept[member] for member in sorted(kept)})


def _callees(func: Any) -> list[str]:
    found = (nodes.callees(statement) for statement, _ in nodes.statements(func.body))
    return list(dict.fromkeys(name for names in found for name in names))


def _canonical_target(target: Any) -> str | None:
    if isinstance(target, tvm.target.Target):
        arch = target.attrs.get("arch")
        target = str(target.kind.name) if arch is None else str(arch)
    return targets.CPU if target == "llvm" else targets.canonical(target)


def _json(name: str, value: Any) -> str:
    try:
        return json.dumps(value, sort_keys=True)
    except TypeError:
        raise BadRequest("bad-option", f"the pass config `{name}` must be plain data") from None
