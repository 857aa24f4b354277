"""This module has a mapping that forgets its least recently used items."""

from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Lru(Generic[Key, Value]):
    """Keeps items until their total cost exceeds a budget, then drops the least recently used."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._items: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self.used = 0

    def get(self, key: Key) -> Value | None:
        if key not in self._items:
            return None
        self._items.move_to_end(key)
        return self._items[key][0]

    def put(self, key: Key, value: Value, cost: int = 1) -> None:
        self.drop(key)
        self._items[key] = (value, cost)
        self.used += cost
        while self.used > self._budget:
            self.drop(next(iter(self._items)))

    def drop(self, key: Key) -> None:
        if key in self._items:
            self.used -= self._items.pop(key)[1]
