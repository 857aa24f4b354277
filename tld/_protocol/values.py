"""Kernel arguments as Python expressions, which is how they travel and are remembered.

Beside builtins, the expressions use `T`, `torch`, and three helpers that workers supply:
`tensor(shape, dtype, strides)`, `lookup("module:name")` and `instance(class, attributes)`. Values
are recognized by their type's name, so that describing one imports nothing.
"""

import enum
import math
import sys
from collections.abc import Callable
from typing import Any


class Undescribable(TypeError):
    pass


def describe(value: Any) -> str:
    try:
        return _describe(value)
    except RecursionError:
        raise Undescribable("a value that holds itself cannot be sent to the compiler") from None


def _describe(value: Any) -> str:
    kind = type(value)
    if value is None or kind in (bool, int, str, bytes, range):
        return repr(value)
    if kind is float:
        return repr(value) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, enum.Enum):
        return f"{_lookup(kind)}({_describe(value.value)})"
    if kind in (tuple, list, set, frozenset, dict):
        return _container(value)
    for base in kind.__mro__:
        if describer := _FOREIGN.get((base.__module__.partition(".")[0], base.__name__)):
            return describer(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _construction(value, value._fields)
    if hasattr(kind, "__dataclass_fields__"):
        import dataclasses

        return _construction(value, [f.name for f in dataclasses.fields(value) if f.init])
    if callable(value):
        return _lookup(value)
    if _is_plain_object(value):
        return f"instance({_lookup(kind)}, {_describe(vars(value))})"
    raise Undescribable(
        f"a {kind.__qualname__} cannot be sent to the compiler; pass numbers, strings, dtypes, "
        "tensors, enums, dataclasses, importable functions, or containers and objects of those"
    )


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are all there is to it, by the test that `pickle` uses."""
    kind: Any = type(value)
    if kind.__reduce_ex__ is not object.__reduce_ex__ or not hasattr(value, "__dict__"):
        return False
    try:
        _, made_with, state, *items = value.__reduce_ex__(2)
    except (TypeError, ValueError):
        return False
    return made_with == (kind,) and _is_attributes(state, value) and not any(items)


def _is_attributes(state: Any, value: Any) -> bool:
    return isinstance(state or {}, dict) and (state or {}).keys() == vars(value).keys()


def _container(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_describe(k)}: {_describe(v)}" for k, v in value.items()) + "}"
    items = [_describe(item) for item in value]
    if isinstance(value, list):
        return f"[{', '.join(items)}]"
    if isinstance(value, tuple):
        return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
    return f"{type(value).__name__}([{', '.join(sorted(items))}])"


def _construction(value: Any, fields: Any) -> str:
    arguments = ", ".join(f"{name}={_describe(getattr(value, name))}" for name in fields)
    return f"{_lookup(type(value))}({arguments})"


def _lookup(value: Any) -> str:
    defined = getattr(value, "orig_func", value)  # a T.macro wraps its function
    module, name = getattr(defined, "__module__", ""), getattr(defined, "__qualname__", "")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not value:
        raise Undescribable(
            f"{name or value!r} cannot be sent to the compiler, because it cannot be imported; "
            "define it at the top level of a module"
        )
    return f'lookup("{module}:{name}")'


def _tensor(value: Any) -> str:
    strides = "" if value.is_contiguous() else f", {tuple(value.stride())}"
    return f"tensor({tuple(value.shape)}, {value.dtype}{strides})"


def _buffer(value: Any) -> str:
    shape, strides = _describe(tuple(value.shape)), _describe(tuple(value.strides))
    return f'T.StridedTensor({shape}, {strides}, "{value.dtype}")'


def _operator(symbol: str) -> Callable[[Any], str]:
    return lambda value: f"({_describe(value.a)} {symbol} {_describe(value.b)})"


_FOREIGN: dict[tuple[str, str], Callable[[Any], str]] = {
    ("torch", "dtype"): str,
    ("torch", "device"): lambda value: f'torch.device("{value.type}")',
    ("torch", "Size"): lambda value: f"torch.Size({list(value)})",
    ("torch", "Tensor"): _tensor,
    ("numpy", "generic"): lambda value: f"{_lookup(type(value))}({_describe(value.item())})",
    ("numpy", "dtype"): lambda value: f'lookup("numpy:dtype")("{value}")',
    ("tvm_ffi", "dtype"): lambda value: f'T.dtype("{value}")',
    ("tvm", "Buffer"): _buffer,
    ("tvm", "Var"): lambda value: f'T.dynamic("{value.name}", "{value.dtype}")',
    ("tvm", "IntImm"): lambda value: (
        repr(value.value) if value.dtype == "int32" else f"T.{value.dtype}({value.value})"
    ),
    ("tvm", "Add"): _operator("+"),
    ("tvm", "Sub"): _operator("-"),
    ("tvm", "Mul"): _operator("*"),
    ("tvm", "FloorDiv"): _operator("//"),
}
