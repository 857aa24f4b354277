"""Makes a kernel's inputs from its signature."""

import re
from collections.abc import Mapping
from typing import Any

from tld._client import outputs
from tld._errors import UsageError
from tld._protocol.model import Parameter, Signature

DEFAULT_EXTENT = 1024
DEFAULT_SCALAR = 1

_SYMBOL = re.compile(r"(?<![\w.])[^\W\d]\w*(?![\w.(])")
_DTYPE = re.compile(r"\D+(?P<bits>\d+)(?:_\w*?)?(?:x(?P<lanes>\d+))?")


def run_time_values(signature: Signature, given: Mapping[str, float]) -> dict[str, float]:
    """Returns the given or default value of each scalar parameter and each symbol in a shape."""
    scalars = [parameter.name for parameter in signature.parameters if parameter.shape is None]
    extents = [extent for parameter in signature.parameters for extent in parameter.shape or []]
    symbols = [symbol for extent in extents for symbol in _SYMBOL.findall(extent)]
    values = dict.fromkeys(scalars, DEFAULT_SCALAR) | dict.fromkeys(symbols, DEFAULT_EXTENT)
    return {name: given.get(name, value) for name, value in values.items()}


def make(signature: Signature, values: Mapping[str, float]) -> list[Any]:
    """Returns random inputs for a kernel, the same ones at each call."""
    import torch

    generator = torch.Generator(signature.device_type).manual_seed(0)
    return [
        _scalar(parameter, values[parameter.name])
        if parameter.shape is None
        else _tensor(parameter, values, generator)
        for parameter in outputs.inputs_of(signature)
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

    dtype = outputs.torch_dtype(parameter)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"cannot make `{parameter.name}`: PyTorch has no {parameter.dtype}")
    shape = [_extent(parameter, extent, values) for extent in parameter.shape or []]
    options = {"generator": generator, "device": generator.device}
    width = _DTYPE.fullmatch(parameter.dtype)
    if width and int(width["bits"]) < 8 and shape:  # several elements share a byte
        shape[-1] = shape[-1] * int(width["bits"]) * int(width["lanes"] or 1) // 8
        return torch.randint(256, shape, dtype=torch.uint8, **options).view(dtype)
    if dtype.is_floating_point:
        return torch.randn(shape, **options).to(dtype)
    # Integers may be indices, so they stay small.
    return torch.randint(2, shape, **options).to(dtype)


def _extent(parameter: Parameter, text: str, values: Mapping[str, float]) -> int:
    try:
        extent = outputs.evaluate_extent(text, values)
    except (SyntaxError, NameError, AttributeError, TypeError, ZeroDivisionError):
        raise UsageError(f"cannot work out the extent `{text}` of `{parameter.name}`") from None
    if not isinstance(extent, int) or extent < 0:
        raise UsageError(f"the extent `{text}` of `{parameter.name}` cannot be {extent}")
    return extent
