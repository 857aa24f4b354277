"""Packs a prim_func and its options into a `Unit`, the same way whoever elaborated it."""

import difflib
import json
import shlex
import warnings
from typing import Any

import tilelang
import tvm
import tvm_ffi

from tld._protocol import fingerprints, targets
from tld._protocol.jobs import Unit
from tld._protocol.model import Site
from tld_compiler.frontend import BadRequest
from tld_compiler.tilelang_frontend import sites
from tld_compiler.tilelang_frontend.private import pipeline

LINE_DIRECTIVES = "tl.emit_line_directives"
# Already merged into the options, and flags hold paths, which have no place in a key.
_OPTION_ATTRIBUTES = ("tilelang_pass_configs", "tilelang_compile_flags")


def canonical_target(target: Any) -> str | None:
    return targets.canonical(str(target) if isinstance(target, tvm.target.Target) else target)


def unit_of(
    func: Any, target: str, out_idx: Any, pass_configs: dict[Any, Any], compile_flags: Any
) -> tuple[Unit, list[Site]]:
    """Takes the options that `tilelang.compile` passes on, with the function's own merged in."""
    with warnings.catch_warnings(action="ignore"):
        configs = {name: plain(value) for name, value in pipeline.normalize(pass_configs).items()}
    flags = _tokens(configs.pop("tl.device_compile_flags", None)) + _tokens(compile_flags)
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
    digest = fingerprints.key_of(text, positions if configs.get(LINE_DIRECTIVES) else None)
    unit = Unit(
        name=str(func.attrs["global_symbol"]),
        tir=tvm.ir.save_json(func).encode(),
        digest=digest,
        script=func.script(),
        target=target,
        out_idx=_output_indices(out_idx, len(func.params)),
        pass_configs={name: json.dumps(configs[name], sort_keys=True) for name in sorted(configs)},
        device_flags=flags,
        device_compiler=compiler,
    )
    return unit, positions


def function_of(unit: Unit) -> Any:
    return tvm.ir.load_json(unit.tir.decode())


def configs_of(unit: Unit) -> dict[str, Any]:
    return {name: json.loads(value) for name, value in unit.pass_configs.items()}


def survives_transport(unit: Unit, func: Any) -> bool:
    """Not every constant does: a subnormal float64 is one that does not."""
    try:
        for attribute in _OPTION_ATTRIBUTES:
            func = func.without_attr(attribute)
        return bool(function_of(unit).script(show_meta=True) == func.script(show_meta=True))
    except Exception:
        return False


def _cuda_flags(configs: dict[str, Any]) -> list[str]:
    flags = ["--use_fast_math"] if configs.get("tl.enable_fast_math") else []
    if (level := configs.get("tl.ptxas_register_usage_level")) is not None:
        flags.append(f"--ptxas-options=--register-usage-level={int(level)}")
    if configs.get(LINE_DIRECTIVES):
        flags.append("-lineinfo")
    return flags


def _check(configs: dict[str, Any]) -> None:
    known = [str(name) for name in tvm.transform.PassContext.list_configs()]
    for name, value in configs.items():
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, n=1, cutoff=0)
            raise BadRequest(
                "bad-option", f"unknown pass config `{name}`; did you mean `{nearest[0]}`?"
            )
        try:
            tilelang.transform.PassContext(config={name: value})
        except Exception:
            raise BadRequest(
                "bad-option", f"the pass config `{name}` cannot be {value!r}"
            ) from None
    if configs.get("tl.cuda_compiler", "nvcc") not in ("nvcc", "nvrtc"):
        raise BadRequest("bad-option", 'the pass config `tl.cuda_compiler` is "nvcc" or "nvrtc"')


def plain(value: Any) -> Any:
    """Values that came through a function's attributes are TVM objects."""
    if isinstance(value, tvm.tirx.IntImm | tvm.tirx.FloatImm | tvm.tirx.StringImm):
        return bool(value.value) if value.dtype == "bool" else value.value
    if hasattr(value, "items"):
        return {plain(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | tvm_ffi.Array):
        return [plain(item) for item in value]
    return str.__str__(value) + "" if isinstance(value, str) else value


def _tokens(flags: Any) -> list[str]:
    given = [flags] if isinstance(flags, str) else flags or []
    try:
        return [token for flag in given for token in shlex.split(str(flag))]
    except ValueError as error:
        raise BadRequest(
            "bad-option", f"cannot read the compile flags {flags!r}: {error}"
        ) from None


def _output_indices(out_idx: Any, count: int) -> list[int]:
    given = [] if out_idx is None else [out_idx] if isinstance(out_idx, int) else list(out_idx)
    indices = [int(index) % count for index in given if -count <= int(index) < count]
    if len(set(indices)) != len(given):
        raise BadRequest(
            "bad-option", f"out_idx={out_idx} does not fit a kernel of {count} parameters"
        )
    return indices
