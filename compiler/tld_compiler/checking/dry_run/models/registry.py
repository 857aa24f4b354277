"""Decorators that register a model under the names of its intrinsics."""

from collections.abc import Callable
from typing import Any, TypeVar

from tld_compiler.checking.dry_run.evaluation import MODELS
from tld_compiler.checking.dry_run.execution import WAITING_MODELS

Function = TypeVar("Function", bound=Callable[..., Any])


def models(*names: str) -> Callable[[Function], Function]:
    return _adding_to(MODELS, names)


def models_waiting(*names: str) -> Callable[[Function], Function]:
    """For a generator, which yields each wait for other threads."""
    return _adding_to(WAITING_MODELS, names)


def _adding_to(table: dict[str, Any], names: tuple[str, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names, function))
        return function

    return register
