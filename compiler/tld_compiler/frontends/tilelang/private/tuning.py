"""Sends the autotuner's compiles the usual way, and keeps its cache from serving a stale kernel.

That cache is keyed by the function's own text, and holds the winner's binary. Here only the choice
is kept, and the winner is compiled again from the source as it is now.
"""

import contextlib
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilelang import env
from tilelang.autotuner import param, tuner

from tld_compiler.frontends.tilelang.private.versions import optional

# Beside TileLang's own entry, which it would refuse to load without a binary.
_CHOICE = "{key}.tld-v1.json"


def route_sweeps() -> None:
    """Has the autotuner compile each configuration by itself, and cache only its choice."""
    stock_mode = tuner.AutoTuner._resolve_grouped_compile_mode

    def ungrouped(self: Any, **_: Any) -> Any:
        """Turns off grouping, which saves only on headers that the daemon has cut down."""
        return stock_mode(self, enable_grouped_compile=False, group_compile_size=1)

    tuner.AutoTuner._resolve_grouped_compile_mode = ungrouped
    tuner.AutoTuner._save_result_to_disk = _save
    tuner.AutoTuner._load_result_from_disk = _load
    # TileLang holds this lock around `_load`, which runs the user's factory, and that may call
    # another tuned kernel. The lock guarded TileLang's files; ours are replaced atomically.
    tuner.AutoTuner._lock = contextlib.nullcontext()


def widen_sweeps(width: Callable[[], int]) -> None:
    """Lets the tuner run `width()` compiles at once, which may exceed this machine's cores."""
    stock_count = tuner.AutoTuner._resolve_num_compile_workers

    def count(self: Any) -> int:
        stated = (env.TILELANG_AUTO_TUNING_CPU_COUNTS, env.TILELANG_AUTO_TUNING_MAX_CPU_COUNT)
        return max(int(stock_count(self)), 0 if max(map(int, stated)) > 0 else width())

    tuner.AutoTuner._resolve_num_compile_workers = count


def _save(self: Any, key: str, result: Any) -> None:
    choice = {"config": result.config, "latency": result.latency, "ref_latency": result.ref_latency}
    written_folder, _ = optional.tuning_folders(self)
    path = written_folder / _CHOICE.format(key=key)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_text(json.dumps(choice))
        temporary.replace(path)


def _load(self: Any, key: str) -> Any:
    """Compiles the configuration that was chosen earlier, if there is one and it still builds."""
    _, read_folders = optional.tuning_folders(self)
    choices = (_read(folder, key) for folder in read_folders)
    choice = next(filter(None, choices), None)
    if choice is None:
        return None
    # JSON has turned tuples into lists.
    same = (
        config for config in self.configs if json.loads(json.dumps(config)) == choice.get("config")
    )
    if (config := next(same, None)) is None:
        return None
    compile_config, _ = self._ensure_jit_functions()
    try:
        kernel = compile_config(**optional.tuning_arguments(config))
    except Exception:
        return None  # after an edit, another configuration may still build
    measured = {"latency": choice.get("latency"), "ref_latency": choice.get("ref_latency")}
    kernel.update_tuner_result(config=dict(config), **measured)
    return param.AutotuneResult(
        config=dict(config),
        libcode=kernel.get_kernel_source(),
        func=kernel.prim_func,
        kernel=kernel,
        **measured,
    )


def _read(folder: Path, key: str) -> dict[str, Any] | None:
    """Returns the choice in tld's own entry, or else the one that a plain run has made."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _CHOICE.format(key=key)).read_text()))
    with contextlib.suppress(OSError, ValueError, TypeError):
        config = json.loads((folder / key / param.BEST_CONFIG_PATH).read_text())
        return {"config": config, **json.loads((folder / key / param.LATENCY_PATH).read_text())}
    return None
