"""Sees through the decorators that libraries put between a kernel's name and `tilelang.jit`."""

import dataclasses
import gc
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tld_compiler.frontends.interface import Call
from tld_compiler.frontends.tilelang.elaborate import factories
from tld_compiler.frontends.tilelang.elaborate.factories import FactoryResult
from tld_compiler.frontends.tilelang.private import jit
from tld_compiler.user_code import binding, syntax

_DEPTH = 8  # the most references to follow from a wrapper to its function


class WrapperCall(NamedTuple):
    """The outcome of calling a wrapper."""

    reached: Call | None  # the call of the jit function, if there was one
    is_transparent: bool = False  # the arguments and the result passed unchanged
    result: FactoryResult = FactoryResult(None)


def defined(call: Call) -> FunctionType | None:
    """Returns the function as the file defines it, whatever has been wrapped around it."""
    level, seen = [call.kernel], set[int]()
    for _ in range(_DEPTH):
        for value in level:
            if isinstance(value, FunctionType) and value.__code__.co_qualname == call.name:
                return value
        seen.update(map(id, level))
        level = [part for value in level for part in _parts(value) if id(part) not in seen]
    return None


def _parts(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), *vars(value).values()]
    return [] if isinstance(value, type | ModuleType) else gc.get_referents(value)


def defines(function: FunctionType, name: str) -> bool:
    """Returns whether a function of this name is defined inside `function`, at any depth."""
    return any(code.co_name == name for code in _inner_code(function.__code__))


def may_define_jit(function: FunctionType | None) -> bool:
    """Returns whether the function, or one inside it, uses any name with "jit" in it."""
    codes = [function.__code__, *_inner_code(function.__code__)] if function else []
    return any("jit" in name for code in codes for name in (*code.co_names, *code.co_freevars))


def is_jitted_elsewhere(kernel: Any, function: FunctionType) -> bool:
    """Returns whether something other than a plain call makes a kernel of the function."""
    if getattr(kernel, "__func__", kernel) is function:
        return kernel is function and "Kernel" in function.__code__.co_names
    return not may_define_jit(function)


def jit_of(function: FunctionType) -> Any:
    """Returns the first jit function that the module has made of `function`, or else a new one."""
    values = (jit.without_caches(value) for value in function.__globals__.values())
    kernels = (value for value in values if jit.is_jit(jit.without_autotuner(value)))
    own = (k for k in kernels if jit.function_of(jit.without_autotuner(k)) is function)
    return next(own, None) or jit.plain_jit(function)


def call_through(call: Call, function: FunctionType) -> WrapperCall:
    """Calls the wrapper, as far as the jit function that it makes of `function`."""
    reached: list[Call] = []
    token = object()

    def note(kernel: Any, /, *args: Any, **kwargs: Any) -> object:
        reached.append(dataclasses.replace(call, kernel=kernel, args=list(args), kwargs=kwargs))
        return token

    result = FactoryResult(None)
    try:
        with jit.calls_diverted(function, note):
            result = factories.run(call, call.kwargs)
    except Exception as error:
        if not reached:
            if isinstance(error, TypeError):  # it may be the arguments that are at fault
                binding.bind(call, inspect.signature(function), set(), False)
            raise
    if not reached:
        return WrapperCall(None, result=result)
    is_unchanged = _identities(reached[0]) == _identities(call)
    return WrapperCall(reached[0], is_unchanged and len(reached) == 1 and result.value is token)


def _identities(call: Call) -> object:
    """Returns a value that is equal for two calls with the very same argument objects."""
    return list(map(id, call.args)), {name: id(value) for name, value in call.kwargs.items()}


def _inner_code(code: CodeType) -> Iterator[CodeType]:
    for inner in syntax.nested_code(code):
        yield inner
        yield from _inner_code(inner)
