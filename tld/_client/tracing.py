"""Lets loaded kernels run inside `torch.compile`. Dynamo imports this when it first meets one.

Each library becomes a custom operator, whose schema says which inputs it may write.
"""

import ast
import functools
import weakref
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tld._client import mismatches, outputs
from tld._client.traceable import numbered
from tld._protocol import values
from tld._protocol.model import CallingConvention, Parameter, Signature
from tld._protocol.values import tensors

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

_operators: dict[str, Any] = {}
_fetched: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


@torch.compiler.allow_in_graph
def call_in_graph(number: int, /, *args: Any, **kwargs: Any) -> Any:
    """Launches a kernel or eager function as a custom operator.

    Dynamo runs this on fake tensors, and the stages after Dynamo see only the operator.
    """
    target = numbered(number)
    if hasattr(target, "_library"):
        return _through_operator(target, *args)
    if not any(map(is_fake, [*args, *kwargs.values()])):  # the eager back end
        return target._call(args, kwargs)
    if not target._resolved.takes_arguments:
        return _through_operator(_fetch_once(target, (), {})[0], *args)
    examples = tuple(map(_example, args)), {name: _example(v) for name, v in kwargs.items()}
    kernel, calling = _fetch_once(target, *examples)
    return _through_operator(kernel, *_specialized_inputs(calling, args, kwargs))


def call(number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Traces a call of a loaded function. A call with no tensors is taken to be a factory's."""
    if any(isinstance(value, torch.Tensor) for value in [*args, *kwargs.values()]):
        return call_in_graph(number, *args, **kwargs)
    fixed = tuple(map(_constant, args)), {name: _constant(v) for name, v in kwargs.items()}
    return functools.partial(call_in_graph, _number_of_result(number, *fixed))


def _constant(value: Any) -> Any:
    return guard_scalar(value) if isinstance(value, int | float) else value


@torch.compiler.assume_constant_result
def _number_of_result(number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Calls a factory, and returns the number of the kernel that it gives."""
    result = numbered(number)._call(args, kwargs)
    return int(getattr(result, "_kernel", result)._number)


def _fetch_once(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, CallingConvention]:
    known, call = _fetched.setdefault(function, {}), values.describe([args, kwargs])
    if call not in known:
        known[call] = function._fetch(args, kwargs)
    found: tuple[Any, CallingConvention] = known[call]
    return found


def _example(value: Any) -> Any:
    """Returns a value with this call's concrete sizes. Reading them adds no guard to the graph."""
    if isinstance(value, torch.Tensor):
        shape, strides = (tuple(map(_example, sizes)) for sizes in (value.shape, value.stride()))
        device = str(value.device)
        return tensors.TensorFacts(shape, strides, value.dtype, device, value.requires_grad)
    return value.node.hint if isinstance(value, _SYMBOLS) else value


def _specialized_inputs(calling: CallingConvention, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Guards the graph on all that the kernel is compiled for, and returns the launch's inputs."""
    given = dict(zip(calling.parameters, args, strict=False)) | kwargs
    fixed = [value for name, value in given.items() if name not in calling.runtime]
    for constant in calling.constants:
        if (tensor := given.get(constant.parameter)) is not None:
            fixed.append((tensor.stride() if constant.is_stride else tensor.shape)[constant.axis])
    for value in fixed:
        if isinstance(value, _SYMBOLS):
            guard_scalar(value)
    defaults = {name: ast.literal_eval(text) for name, text in calling.runtime_defaults.items()}
    return [(defaults | given)[name] for name in calling.runtime]


def _through_operator(kernel: Any, *inputs: Any) -> Any:
    """Launches a kernel through its custom operator, which is registered at first use."""
    kernel = getattr(kernel, "_kernel", kernel)  # a graph keeps a live kernel's present build
    signature = kernel._library.signature
    if len(inputs) != len(parameters := outputs.inputs_of(signature)):
        raise mismatches.wrong_count(signature.name, parameters, len(inputs))
    if kernel.key not in _operators:
        _operators[kernel.key] = _operator(kernel.key, signature, kernel._launch)
    result = _operators[kernel.key](*inputs)
    return list(result) if isinstance(result, tuple) else result


def _operator(key: str, signature: Signature, launch: Any) -> Any:
    parameters = {f"input{at}": given for at, given in enumerate(outputs.inputs_of(signature))}
    declared = ", ".join(
        f"{_schema_type(name, given)} {name}" for name, given in parameters.items()
    )
    returned = ", ".join("Tensor" for _ in signature.outputs)

    def run(*inputs: Any) -> Any:
        result = launch(inputs)
        return tuple(result) if isinstance(result, list) else result

    def fake(*inputs: Any) -> Any:
        devices = (value.device for value in inputs if isinstance(value, torch.Tensor))
        own = (device for device in devices if device.type == signature.device_type)
        made = outputs.allocate(signature, inputs, next(own, signature.device_type))
        return made[0] if len(made) == 1 else tuple(made) or None

    operator = torch.library.custom_op(
        f"tld::kernel_{key[:32]}",
        run,
        mutates_args=[
            name for name, given in parameters.items() if "!" in _schema_type(name, given)
        ],
        schema=f"({declared}) -> {returned if len(signature.outputs) == 1 else f'({returned})'}",
    )
    operator.register_fake(fake)
    return operator


def _schema_type(name: str, parameter: Parameter) -> str:
    if parameter.shape is not None or parameter.dtype == "handle":
        return f"Tensor({name}!)?" if parameter.may_be_written else "Tensor?"
    return (
        "SymInt" if "int" in parameter.dtype else "bool" if parameter.dtype == "bool" else "float"
    )
