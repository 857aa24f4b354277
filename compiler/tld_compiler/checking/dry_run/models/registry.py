"""Registers models under the names of their intrinsics."""

from collections.abc import Callable
from typing import Any, TypeVar

from tld_compiler.checking.dry_run.evaluation import MODELS
from tld_compiler.checking.dry_run.execution import BLOCKING_MODELS

Function = TypeVar("Function", bound=Callable[..., Any])


def models(*names: str) -> Callable[[Function], Function]:
    """Registers a model. It is called with the warp set, the call, and the call's arguments."""
    return _adding_to(MODELS, names)


def models_blocking(*names: str) -> Callable[[Function], Function]:
    """Registers a model that may block. It is a generator, which yields each `Wait`."""
    return _adding_to(BLOCKING_MODELS, names)


def _adding_to(table: dict[str, Any], names: tuple[str, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names, function))
        return function

    return register
