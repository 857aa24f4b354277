"""A compiled graph cannot hold an object, so it holds that object's number."""

import itertools
import weakref
from typing import Any

_numbered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Traceable:
    """A callable that `torch.compile` can put in a graph."""

    def __init__(self) -> None:
        import torch

        self._is_compiling = torch.compiler.is_compiling
        self._number = next(_numbers)
        _numbered[self._number] = self


def numbered(number: int) -> Any:
    return _numbered[number]
