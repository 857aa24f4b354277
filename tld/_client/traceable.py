"""Numbers loaded kernels and functions, since a compiled graph can hold a number but no object."""

import itertools
import weakref
from typing import Any

_numbered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Traceable:
    """Gives a callable a number, by which `torch.compile` can put it in a graph."""

    def __init__(self) -> None:
        import torch

        self._is_compiling = torch.compiler.is_compiling
        self._number = next(_numbers)
        _numbered[self._number] = self


def numbered(number: int) -> Any:
    """Returns the `Traceable` with this number."""
    return _numbered[number]
