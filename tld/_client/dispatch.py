"""Finds the kernel for a call's arguments. This runs on every launch of an eager kernel."""

import ast
import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from tld._protocol import values
from tld._protocol.model import CallingConvention

KernelAndCalling = tuple[Any, CallingConvention]  # a kernel, and how its function is called
_Fetch = Callable[[tuple[Any, ...], dict[str, Any]], KernelAndCalling]
_Pick = Callable[[tuple[Any, ...]], tuple[Any, ...]]


def _is_plain(value: Any) -> bool:
    """Says whether every equal value of the same type gives the same kernel, now and later."""
    if type(value) is float:
        return value != 0 and value == value  # -0.0 equals 0.0, and a NaN nothing
    kind = type(value)
    is_dtype = kind.__name__ == "dtype" and kind.__module__ == "torch"
    return value is None or is_dtype or isinstance(value, int | str | enum.Enum)


def _exact_key(given: tuple[Any, ...]) -> Hashable:
    """Returns a key with types in it, since 1, 1.0 and True are equal but give other kernels."""
    others: list[Any] = []

    def key(value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is tuple:
            return tuple(map(key, value))
        if kind is int or _is_plain(value):
            return kind, value
        others.append(value)
        return None

    return key(given), values.describe(others) if others else None


class FactoryCalls:
    """Caches the kernels that a factory has returned, by their arguments."""

    def __init__(self, fetch: _Fetch) -> None:
        self._fetch = fetch
        self._kernels: dict[Hashable, Any] = {}
        # A faster cache, by the arguments and their types. It also has the types inside tuples.
        self._seen: dict[Hashable, tuple[Any, list[tuple[int, list[type]]]]] = {}

    def call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], built: KernelAndCalling | None = None
    ) -> Any:
        """Returns the kernel for these arguments.

        `built` is that kernel, if it is fetched already.
        """
        given = (*args, *kwargs.values()) if kwargs else args
        quick = (given, *kwargs, *map(type, given))
        try:
            kernel, with_tuples = self._seen[quick]
            for index, types in with_tuples:
                if [*map(type, given[index])] != types:
                    break
            else:
                return kernel
        except (KeyError, TypeError):
            pass
        key = _exact_key((args, tuple(kwargs.items())))
        if key not in self._kernels:
            self._kernels[key] = (built or self._fetch(args, kwargs))[0]
        tuples = {
            index: argument for index, argument in enumerate(given) if isinstance(argument, tuple)
        }
        items = [
            item for index, argument in enumerate(given) for item in tuples.get(index, [argument])
        ]
        has_attributes = any(hasattr(argument, "__dict__") for argument in tuples.values())
        if all(map(_is_plain, items)) and not has_attributes:
            with_tuples = [(index, list(map(type, argument))) for index, argument in tuples.items()]
            self._seen[quick] = self._kernels[key], with_tuples
        return self._kernels[key]


@dataclass
class _Template:
    """Holds the kernels for one set of compile-time arguments, by the extents of their tensors."""

    extents: list[tuple[int, int, bool]]  # the argument's index, the axis, whether it is a stride
    kernels: dict[Hashable, Any]


@dataclass
class _CallForm:
    """Describes one way to spell a call: how many arguments by position, and which by keyword."""

    names: list[str]
    fixed_names: list[str]  # the compile-time arguments
    defaults: tuple[Any, ...]  # of the launch's arguments that are left out
    compile_time: _Pick
    inputs: _Pick
    templates: dict[Hashable, _Template] = field(default_factory=dict)


class EagerCalls:
    """Launches an eager kernel, with a cached build for each specialization."""

    def __init__(self, name: str, calling: CallingConvention, fetch: _Fetch) -> None:
        self._name = name
        self._calling = calling
        self._fetch = fetch
        self._forms: dict[Hashable, _CallForm] = {}
        # The kernels by their compile-time arguments, shared among all forms of the call.
        self._known: dict[Hashable, tuple[CallingConvention, dict[Hashable, Any]]] = {}

    def call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], built: KernelAndCalling | None = None
    ) -> Any:
        """Launches the kernel for these arguments.

        `built` is that kernel, if it is fetched already.
        """
        spelling = (len(args), *kwargs) if kwargs else len(args)
        form = self._forms.get(spelling)
        if form is None:
            form = self._forms[spelling] = self._call_form(len(args), list(kwargs))
        given = (*args, *kwargs.values(), *form.defaults) if kwargs or form.defaults else args
        fixed = form.compile_time(given)
        try:
            template = form.templates[(fixed, *map(type, fixed))]
        except (KeyError, TypeError):
            key = (*form.fixed_names, _exact_key(fixed))
            if key not in self._known:
                built = built or self._fetch(args, kwargs)
                self._known[key] = built[1], {}
            template = _template(form, *self._known[key])
            if all(map(_is_plain, fixed)):
                form.templates[(fixed, *map(type, fixed))] = template
        extents: Hashable
        try:
            extents = tuple(
                [
                    given[index].stride(axis) if is_stride else given[index].shape[axis]
                    for index, axis, is_stride in template.extents
                ]
            )
        except (AttributeError, IndexError):
            extents = values.describe(given)  # the compiler will say what is wrong
        kernel = template.kernels.get(extents)
        if kernel is None:
            kernel = template.kernels[extents] = (built or self._fetch(args, kwargs))[0]
        return kernel(*form.inputs(given))

    def _call_form(self, count: int, keywords: list[str]) -> _CallForm:
        calling = self._calling
        names = [*calling.parameters[:count], *keywords]
        if len(set(names)) != count + len(keywords):
            raise TypeError(f"`{self._name}` takes ({', '.join(calling.parameters)}), each once")
        left_out = [name for name in calling.runtime if name not in names]
        for name in left_out:
            if name not in calling.runtime_defaults:
                raise TypeError(f"`{self._name}` needs a value for {name}")
        defaults = tuple(ast.literal_eval(calling.runtime_defaults[name]) for name in left_out)
        fixed = [name for name in names if name not in calling.runtime]
        # One order for every spelling, but for `**kwargs`, whose order the kernel can see.
        places = {name: index for index, name in enumerate(calling.parameters)}
        fixed.sort(key=lambda name: places.get(name, len(places)))
        names += left_out
        return _CallForm(names, fixed, defaults, _pick(names, fixed), _pick(names, calling.runtime))


def _template(
    form: _CallForm, calling: CallingConvention, kernels: dict[Hashable, Any]
) -> _Template:
    """Finds the extents that select a kernel. A constant that is given by name is not one."""
    extents = [
        (form.names.index(constant.parameter), constant.axis, constant.is_stride)
        for constant in calling.constants
        if constant.parameter in form.names and constant.name not in form.names
    ]
    return _Template(extents, kernels)


def _pick(names: list[str], wanted: list[str]) -> _Pick:
    """Returns a function that selects some arguments, always as a tuple, unlike `itemgetter`."""
    indices = list(map(names.index, wanted))
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))
