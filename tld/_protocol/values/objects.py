"""Reads an object's state, and makes a copy from it, without running any code of its class."""

import contextlib
import functools
import types
from typing import Any, NamedTuple

_CONTAINERS: tuple[Any, ...] = (tuple, frozenset, list, set, dict)
_HEAP_TYPE, _IMMUTABLE_TYPE, _NO_INSTANTIATION = 1 << 9, 1 << 8, 1 << 7  # of `type.__flags__`


class Undescribable(TypeError):
    """A value cannot be written as an expression that gives a faithful copy."""


class ObjectState(NamedTuple):
    """Everything that an object of a plain Python class holds."""

    attributes: dict[str, Any]  # slots included
    items: Any = None  # a builtin container, if the class derives from one


def state_of(value: Any) -> ObjectState | None:
    """Returns all that the object holds, or None if some of that may be out of Python's reach."""
    kind: Any = type(value)
    if not _is_transparent(kind):
        return None
    attributes = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # it is not set
            attributes[name] = slot.__get__(value)
    if (base := _container_of(kind)) is None:
        return ObjectState(attributes)
    return ObjectState(
        attributes, base(dict.items(value) if base is dict else base.__iter__(value))
    )


def instance(kind: type, attributes: dict[str, Any], items: Any = None) -> Any:
    """Makes an object with this state."""
    base = _container_of(kind)
    if base in (tuple, frozenset):
        made = base.__new__(kind, items)
    elif base:
        made = base.__new__(kind)
        base.__init__(made, items)
    else:
        made = object.__new__(kind)
    for name, value in attributes.items():
        if slot := _slots(kind).get(name):
            slot.__set__(made, value)
        else:
            object.__getattribute__(made, "__dict__")[name] = value
    return made


def as_keywords(kind: type, state: ObjectState) -> dict[str, Any] | None:
    """Returns the arguments that make the object, if its constructor does nothing but keep them."""
    fields = _constructor_fields(kind)
    if fields is None:
        return None
    if state.items is None:
        return state.attributes if tuple(state.attributes) == fields else None
    is_whole = not state.attributes and len(state.items) == len(fields)
    return dict(zip(fields, state.items, strict=True)) if is_whole else None


@functools.lru_cache(maxsize=256)
def _constructor_fields(kind: Any) -> tuple[str, ...] | None:
    """Returns the fields of a dataclass or named tuple that has only its generated constructor."""
    if type(kind).__call__ is not type.__call__:
        return None
    if issubclass(kind, tuple):
        maker = next(base for base in kind.__mro__ if "__new__" in vars(base))
        is_generated = str(kind.__new__.__module__).startswith("namedtuple_")
        return maker._fields if is_generated and kind.__init__ is object.__init__ else None
    code = getattr(kind.__init__, "__code__", None)
    if not (code and code.co_qualname.startswith("__create_fn__") and _is_dataclass(kind)):
        return None
    if kind.__new__ is not object.__new__ or hasattr(kind, "__post_init__"):
        return None
    fields = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    is_frozen = kind.__dataclass_params__.frozen  # which sets its fields past `__setattr__`
    has_setter = not is_frozen and kind.__setattr__ is not object.__setattr__
    members = (
        vars(base).get(name) for base in kind.__mro__ for name in {*fields} - {*_slots(kind)}
    )
    if has_setter or any(hasattr(type(member), "__set__") for member in members):
        return None
    return fields if {*fields} == kind.__dataclass_fields__.keys() else None


@functools.lru_cache(maxsize=256)
def _is_transparent(kind: Any) -> bool:
    """Returns whether attributes and items are all that an object of this class consists of."""
    own = [base for base in kind.__mro__ if base is not object and base not in _CONTAINERS]
    if not own or not all(map(_is_written_in_python, own)):
        return False
    # A class that pickles itself may be a singleton, or hold what is valid in one process only.
    pickles_itself = any(vars(base).keys() & {"__reduce__", "__reduce_ex__"} for base in own)
    return not pickles_itself or _is_dataclass(kind) or kind.__module__ == "collections"


def _is_written_in_python(kind: type) -> bool:
    flags = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANTIATION)
    is_allocated_natively = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return flags == _HEAP_TYPE and not is_allocated_natively


def _is_dataclass(kind: type) -> bool:
    return hasattr(kind, "__dataclass_fields__")


def _container_of(kind: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }
