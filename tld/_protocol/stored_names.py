"""Lets a record's field have another name in stored data than in the code.

This is apart from `wire` so that a command which sends nothing does not import msgpack.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Record = TypeVar("Record")
BY_TYPE: dict[type, list[str]] = {}  # the stored name of each field, in order


def stored_as(**names: str) -> Callable[[type[Record]], type[Record]]:
    """Gives some fields of a named tuple the names that they have in stored data."""

    def register(cls: Any) -> Any:
        if unknown := names.keys() - cls._fields:
            raise TypeError(f"{cls.__name__} has no field {min(unknown)}")
        BY_TYPE[cls] = [names.get(field, field) for field in cls._fields]
        return cls

    return register
