"""Uses the features that only TileLang's later versions have, where they are present."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilelang import env
from tilelang.autotuner import tuner

# By name, because the attribute `tilelang.jit` is the decorator.
_jit: Any = importlib.import_module("tilelang.jit")

LATER_NAMES = {"tl.tileop.region": "tl.region"}  # of operations, from 0.1.14 on

_DEBUG_VARIABLES = {
    "TILELANG_PASS_DIFF": "get_pass_diff_mode",
    "TL_LOWER_TRACE": "get_lower_trace_mode",
    "TILELANG_PASS_PROFILE": "is_pass_profile_enabled",
    "TILELANG_JIT_DIAGNOSTICS": "is_jit_diagnostics_enabled",
}


def debug_request() -> str | None:
    """Names the variable or the instrument that asks for TileLang's debug output, if any does."""
    for variable, getter in _DEBUG_VARIABLES.items():
        if hasattr(env, getter) and getattr(env, getter)():
            return variable
    session = sys.modules.get("tilelang.instrumentation.session")
    if session and (session._tool_factories or session.current_compile_pass_instrumentation()):
        return "a pass instrument"
    return None


def tuning_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments with which the autotuner compiles a configuration."""
    if not hasattr(tuner, "_PASS_CONFIGS_KEY"):
        return dict(config)
    arguments = {name: value for name, value in config.items() if name != "pass_configs"}
    return arguments | {tuner._PASS_CONFIGS_KEY: config.get("pass_configs")}


def tuning_folders(autotuner: Any) -> tuple[Path, list[Path]]:
    """Returns the autotuner's cache folder that is written, and the folders that are read."""
    if not hasattr(env, "get_cache_read_dirs"):
        return autotuner.cache_dir, [autotuner.cache_dir]
    read = [autotuner._get_cache_dir(root) for root in env.get_cache_read_dirs()]
    return autotuner.write_cache_dir, read


def replace_process_pool(make: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the function behind `par_compile(executor="process")` with `make` of it."""
    if hasattr(_jit, "_par_compile_process"):
        _jit._par_compile_process = make(_jit._par_compile_process)
