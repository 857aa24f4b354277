"""Packs a prim_func and its options into a `Unit`, the same way whoever elaborated it."""

import json
from typing import Any

import tvm
import tvm_ffi

from tld._protocol import fingerprints, targets
from tld._protocol.jobs import Unit
from tld._protocol.model import Site
from tld_compiler.frontends import tir_identity
from tld_compiler.frontends.build_options import check_pass_configs, flag_tokens, output_indices
from tld_compiler.frontends.interface import BadRequest
from tld_compiler.frontends.tilelang.ir import sites
from tld_compiler.frontends.tilelang.private import pipeline
from tld_compiler.frontends.tilelang.private.versions import layout_variables

LINE_DIRECTIVES = "tl.emit_line_directives"
# Already merged into the options, and flags hold paths, which have no place in a key.
_OPTION_ATTRIBUTES = ("tilelang_pass_configs", "tilelang_compile_flags")


def canonical_target(target: Any) -> str | None:
    """Returns tld's name for a target, which may be a TVM object."""
    return targets.canonical(str(target) if isinstance(target, tvm.target.Target) else target)


def unit_of(
    func: Any, target: str, out_idx: Any, pass_configs: dict[Any, Any], compile_flags: Any
) -> tuple[Unit, list[Site]]:
    """Returns a prim_func's unit and the positions of its sites.

    The options are those that `tilelang.compile` passes on, with the function's own merged in.
    """
    configs = plain(pipeline.normalize_quietly(pass_configs))
    flags = flag_tokens(configs.pop("tl.device_compile_flags", None)) + flag_tokens(compile_flags)
    _check(configs)
    compiler = configs.pop("tl.cuda_compiler", "")
    if target == targets.CPU:
        flags += ["-fopenmp"] if configs.get("tl.cpu_parallel") else []
    else:
        flags += _cuda_flags(configs)
    for attribute in _OPTION_ATTRIBUTES:
        func = func.without_attr(attribute)
    positions = sites.sites_of(func)
    text = func.script(show_meta=True)
    # Asked-for line directives put positions into the library.
    printed = fingerprints.key_of(text, positions if configs.get(LINE_DIRECTIVES) else None)
    unit = Unit(
        name=str(func.attrs["global_symbol"]),
        tir=tvm.ir.save_json(func).encode(),
        digest=tir_identity.digest(func, printed),
        script=func.script(),
        target=target,
        out_idx=output_indices(out_idx, len(func.params)),
        pass_configs={name: json.dumps(configs[name], sort_keys=True) for name in sorted(configs)},
        device_flags=flags,
        device_compiler=compiler,
        printed_digest=printed,
        prints_whole=not _hides_a_type(func),
    )
    return unit, positions


def function_of(unit: Unit) -> Any:
    """Returns a new copy of a unit's prim_func."""
    return layout_variables.load(unit.tir.decode())


def configs_of(unit: Unit) -> dict[str, Any]:
    """Returns a unit's pass configs as Python values."""
    return {name: json.loads(value) for name, value in unit.pass_configs.items()}


def survives_transport(unit: Unit, func: Any) -> bool:
    """Says whether a function is unchanged by serialization. A subnormal float64 is not."""
    try:
        for attribute in _OPTION_ATTRIBUTES:
            func = func.without_attr(attribute)
        copy = function_of(unit)
        return bool(tvm_ffi.structural_equal(copy, func, True))
    except Exception:
        return False


def _hides_a_type(func: Any) -> bool:
    """Says whether a call prints without its result's type, and no argument implies that type."""
    hidden = []

    def visit(node: Any) -> None:
        if isinstance(node, tvm.tirx.Call) and isinstance(node.op, tvm.ir.Op):
            implied = {"", "void", "handle", "bool", *(str(arg.dtype) for arg in node.args)}
            if str(node.dtype) not in implied and not node.op.get_attr("TScriptDtypePrintLocation"):
                hidden.append(node)

    tvm.tirx.stmt_functor.post_order_visit(func.body, visit)
    return bool(hidden)


def _cuda_flags(configs: dict[str, Any]) -> list[str]:
    flags = ["--use_fast_math"] if configs.get("tl.enable_fast_math") else []
    if (level := configs.get("tl.ptxas_register_usage_level")) is not None:
        flags.append(f"--ptxas-options=--register-usage-level={int(level)}")
    if configs.get(LINE_DIRECTIVES):
        flags.append("-lineinfo")
    return flags


def _check(configs: dict[str, Any]) -> None:
    check_pass_configs(configs)
    if configs.get("tl.cuda_compiler", "nvcc") not in ("nvcc", "nvrtc"):
        raise BadRequest("bad-option", 'the pass config `tl.cuda_compiler` is "nvcc" or "nvrtc"')


def plain(value: Any) -> Any:
    """Converts TVM objects, such as the values of a function's attributes, to Python's."""
    if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm | tvm.tirx.StringImm):
        return bool(value.value) if value.dtype == "bool" else value.value
    if hasattr(value, "items"):
        return {plain(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | tvm_ffi.Array):
        return [plain(item) for item in value]
    return str.__str__(value) + "" if isinstance(value, str) else value
