"""Makes the autotuner take a few samples of its grid, and time none."""

import contextlib
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tilelang
from tilelang.autotuner.capture import get_autotune_inputs
from tilelang.autotuner.param import AutotuneResult
from tilelang.autotuner.tuner import AutoTuneImpl, AutoTuner

from tld._errors import is_machine_failure
from tld_compiler.frontends.tilelang.private.versions import optional

SAMPLES = 3


def sample_instead_of_tuning(
    trying: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
) -> None:
    """Has the autotuner compile a few configurations, each in `trying()`, and take the first."""

    def run(tuner: Any, *_: Any, **__: Any) -> Any:
        args, kwargs = getattr(tuner, "_kernel_parameters", None) or ((), ())
        configs = _configs(tuner.configs, args, dict(kwargs))
        build = tuner.jit_compile or tuner._default_compile
        given = {*list(inspect.signature(tuner.fn).parameters)[: len(args)], *dict(kwargs)}
        if not given.isdisjoint(configs[0]):
            return _result(build(), None)
        results, failures = [], []
        for config in _spread(configs):
            try:
                with trying():
                    kernel = build(**optional.tuning_arguments(config))
                if tuner.profile_args.supply_prog is None and get_autotune_inputs() is None:
                    kernel.note_tuning_without_inputs()
                results.append(_result(kernel, config))
            except Exception as error:
                if is_machine_failure(error):
                    raise
                failures.append(error)
        if not results:
            raise failures[0]
        return results[0]

    AutoTuner.run = run


def replace_timer(do_bench: Callable[..., Any]) -> None:
    """Replaces `tilelang.profiler.do_bench`."""
    tilelang.profiler.do_bench = tilelang.profiler.bench.do_bench = do_bench


def first_config(kernel: Any, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the autotuner's first configuration, less the arguments that the call gives."""
    if not isinstance(kernel, AutoTuneImpl):
        return {}
    try:
        config = _configs(kernel.configs, args, kwargs)[0]
    except Exception as error:
        if is_machine_failure(error):
            raise
        return {}
    unfilled = list(kernel.jit_impl.signature.parameters)[len(args) :]
    return {
        name: value for name, value in config.items() if name in unfilled and name not in kwargs
    }


def _configs(configs: Any, args: Any, kwargs: dict[str, Any]) -> list[dict[str, Any]]:
    return list(configs(*args, **kwargs) if callable(configs) else configs)


def _spread(configs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns a few configurations, evenly spaced from the first to the last."""
    last = len(configs) - 1
    return [configs[at] for at in sorted({last * step // (SAMPLES - 1) for step in range(SAMPLES)})]


def _result(kernel: Any, config: dict[str, Any] | None) -> Any:
    kernel.config = config
    return AutotuneResult(1.0, config, 1.0, "", kernel.prim_func, kernel)
