"""Defines the value that a name gets when the statement that should have bound it has failed."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

_OPERATORS = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)


class Stub:
    """An unknown value. Any operation on it gives another, and no kernel is reported with one."""

    # Is told the arguments of each call, which the real function might have written to.
    _on_call: ClassVar[Callable[[Any], None] | None] = None

    def __init__(self, name: str = "") -> None:
        self._name = name

    def __getattr__(self, name: str) -> "Stub":
        if name.startswith("_"):
            raise AttributeError(name)
        return Stub(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns a stub, but leaves a decorated function as it is and runs a benchmarked one."""
        if Stub._on_call:
            Stub._on_call([args, kwargs])
        is_decorator = len(args) == 1 and inspect.isfunction(args[0]) and not kwargs
        if is_decorator and "bench" not in self._name and args[0].__name__ != "<lambda>":
            return args[0]
        if "bench" in self._name and args:  # what is timed may be the only call of a kernel
            with contextlib.suppress(Exception):
                args[0]()
        return Stub()

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __format__(self, spec: str) -> str:
        return "?"

    def __mro_entries__(self, bases: object) -> tuple[()]:
        return ()

    def _absorb(self, *_: Any) -> "Stub":
        return self

    __getitem__ = __setitem__ = __enter__ = __neg__ = __abs__ = _absorb
    __lt__ = __le__ = __gt__ = __ge__ = _absorb

    def __exit__(self, *_: Any) -> None:
        pass


for _name in _OPERATORS:
    setattr(Stub, f"__{_name}__", Stub._absorb)
    setattr(Stub, f"__r{_name}__", Stub._absorb)


def watch_calls(listener: Callable[[Any], None]) -> None:
    """Has `listener` told the arguments of each call of a stub."""
    Stub._on_call = listener


def holds_stub(value: Any) -> bool:
    """Returns whether a value is a stub, or a list, tuple or dict with one inside."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(holds_stub, value))
    return isinstance(value, Stub)
