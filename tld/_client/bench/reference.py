"""Loads the PyTorch function that `tld bench --ref` names."""

import functools
import importlib
import inspect
import os
import sys
from typing import Any

from tld._errors import UsageError
from tld._source import addresses


class Reference:
    """Calls the user's reference function, and reports its errors as usage errors."""

    def __init__(self, address: str) -> None:
        where, _, self.name = address.rpartition(":")
        if not where or not self.name:
            raise UsageError(f"--ref takes file.py:function or module:function, not `{address}`")
        sys.path.insert(0, os.getcwd())
        if where.endswith(".py") or os.path.isfile(where):
            where, folder = addresses.module_of(addresses.resolve(where, os.getcwd(), []).path)
            sys.path.insert(0, folder)
        try:
            module: Any = importlib.import_module(where)
            self._function = functools.reduce(getattr, self.name.split("."), module)
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot load {address}: {type(error).__name__}: {error}") from None

    def count_inputs(self, available: int) -> int:
        """Returns how many of the kernel's first inputs the function takes.

        The kernel's other inputs may be tensors that it writes.
        """
        try:
            parameters = inspect.signature(self._function).parameters.values()
        except (TypeError, ValueError):
            return available
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
            return available
        positional = [
            parameter
            for parameter in parameters
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        return min(
            available,
            sum(parameter.default is parameter.empty for parameter in positional) or available,
        )

    def __call__(self, *inputs: Any) -> Any:
        try:
            return self._function(*inputs)
        except Exception as error:
            raise UsageError(f"`{self.name}` raised {type(error).__name__}: {error}") from None
