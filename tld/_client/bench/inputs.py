"""Makes a kernel's inputs from its signature."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from tld._errors import UsageError
from tld._protocol.model import Parameter, Signature

DEFAULT_EXTENT = 1024
DEFAULT_SCALAR = 1

_SYMBOL = re.compile(r"(?<![\w.])[^\W\d]\w*(?![\w.(])")
_DTYPE = re.compile(r"\D+(\d+)(?:_\w*?)?(?:x(\d+))?")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., int]] = {"min": min, "max": max, "int32": int, "int64": int}


def run_time_values(signature: Signature, given: Mapping[str, float]) -> dict[str, float]:
    """A value for each scalar parameter and each symbol in a shape."""
    extents = (extent for parameter in signature.parameters for extent in parameter.shape or [])
    values: dict[str, float] = {
        **{
            parameter.name: DEFAULT_SCALAR
            for parameter in signature.parameters
            if parameter.shape is None
        },
        **{symbol: DEFAULT_EXTENT for extent in extents for symbol in _SYMBOL.findall(extent)},
    }
    return {name: given.get(name, value) for name, value in values.items()}


def make(signature: Signature, values: Mapping[str, float]) -> list[Any]:
    """The same ones each time."""
    import torch

    generator = torch.Generator(signature.device_type).manual_seed(0)
    return [
        _scalar(parameter, values[parameter.name])
        if parameter.shape is None
        else _tensor(parameter, values, generator)
        for parameter in parameters_of(signature)
    ]


def parameters_of(signature: Signature) -> list[Parameter]:
    return [
        parameter for i, parameter in enumerate(signature.parameters) if i not in signature.outputs
    ]


def _scalar(parameter: Parameter, value: float) -> float:
    if parameter.dtype == "handle":
        raise UsageError(f"cannot make an input for `{parameter.name}`, a pointer with no shape")
    if "float" in parameter.dtype:
        return float(value)
    if value != int(value):
        raise UsageError(f"`{parameter.name}` is of type {parameter.dtype}, and cannot be {value}")
    return bool(value) if parameter.dtype == "bool" else int(value)


def _tensor(parameter: Parameter, values: Mapping[str, float], generator: Any) -> Any:
    import torch

    dtype = getattr(torch, (parameter.torch_dtype or parameter.dtype).removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"cannot make `{parameter.name}`: PyTorch has no {parameter.dtype}")
    shape = [_extent(parameter, extent, values) for extent in parameter.shape or []]
    options = {"generator": generator, "device": generator.device}
    width = _DTYPE.fullmatch(parameter.dtype)
    if width and int(width[1]) < 8 and shape:  # several to a byte
        shape[-1] = shape[-1] * int(width[1]) * int(width[2] or 1) // 8
        return torch.randint(256, shape, dtype=torch.uint8, **options).view(dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, **options).to(dtype)
    # They may be indices, so they stay small.
    return torch.randint(2, shape, **options).to(dtype)


def _extent(parameter: Parameter, text: str, values: Mapping[str, float]) -> int:
    def evaluate(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return values[name]
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](evaluate(left), evaluate(right))
            case ast.Call(ast.Attribute(attr=name), arguments):
                return _FUNCTIONS[name](*map(evaluate, arguments))
        raise KeyError(text)

    try:
        extent = evaluate(ast.parse(text, mode="eval").body)
    except (SyntaxError, KeyError, ZeroDivisionError):
        raise UsageError(f"cannot work out the extent `{text}` of `{parameter.name}`") from None
    if not isinstance(extent, int) or extent < 0:
        raise UsageError(f"the extent `{text}` of `{parameter.name}` cannot be {extent}")
    return extent
