"""Allocates a kernel's outputs from its signature, where its library does not, or does not run."""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from tld._protocol.model import Parameter, Signature

# The functions that a printed extent may call. Casts do nothing, since the numbers are Python's.
_T = SimpleNamespace(
    min=min,
    max=max,
    int32=lambda value: value,
    int64=lambda value: value,
    Cast=lambda _, value: value,
    ceildiv=lambda a, b: -(-a // b),
    Div=lambda a, b: a // b,
)


def inputs_of(signature: Signature) -> list[Parameter]:
    """Returns the parameters that a caller passes."""
    return [given for at, given in enumerate(signature.parameters) if at not in signature.outputs]


def allocate(signature: Signature, inputs: tuple[Any, ...], device: Any) -> list[Any]:
    """Returns an uninitialized tensor for each output of a launch."""
    import torch

    symbols = bind_symbols(signature, inputs)
    return [
        torch.empty(shape_of(parameter, symbols), dtype=torch_dtype(parameter), device=device)
        for parameter in (signature.parameters[at] for at in signature.outputs)
    ]


def bind_symbols(signature: Signature, inputs: tuple[Any, ...]) -> dict[str, Any]:
    """Returns the value that the inputs give each scalar, extent and stride, by its text."""
    import torch

    symbols: dict[str, Any] = {}
    for parameter, value in zip(inputs_of(signature), inputs, strict=False):
        if parameter.shape is None:
            symbols[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            shape = list(value.shape)
            shape[-1:] = [extent * packing(parameter) for extent in shape[-1:]]
            symbols = dict(zip(parameter.shape, shape, strict=False)) | symbols
            symbols = dict(zip(parameter.strides, value.stride(), strict=False)) | symbols
    return symbols


def dynamic_sizes(signature: Signature, inputs: tuple[Any, ...]) -> dict[str, int]:
    """Returns the symbolic extents, strides and integer scalars that the inputs fix, by name."""
    scalars = (parameter for parameter in signature.parameters if parameter.shape is None)
    not_integers = {scalar.name for scalar in scalars if "int" not in scalar.dtype}
    return {
        name: value
        for name, value in bind_symbols(signature, inputs).items()
        if name.isidentifier() and name not in not_integers and type(value) is int
    }


def shape_of(parameter: Parameter, symbols: dict[str, Any]) -> list[int]:
    """Returns the shape of the torch tensor for a parameter, given the values of its symbols."""
    shape = [evaluate_extent(extent, symbols) for extent in parameter.shape or []]
    shape[-1:] = [extent // packing(parameter) for extent in shape[-1:]]
    return shape


def evaluate_extent(extent: str, symbols: Mapping[str, Any]) -> Any:
    """Returns the value of an extent as TVM prints it, such as `T.ceildiv(n, 4)`."""
    return eval(_compiled(extent), {"T": _T}, symbols)


def torch_dtype(parameter: Parameter) -> Any:
    """Returns torch's dtype for a parameter, or None if torch has none."""
    import torch

    return getattr(torch, (parameter.torch_dtype or parameter.dtype).removeprefix("torch."), None)


def packing(parameter: Parameter) -> int:
    """Returns how many of a parameter's elements one torch element holds, along the last axis."""
    is_narrow = parameter.dtype.startswith(("float4", "int4", "uint4"))
    return 2 if is_narrow and not parameter.dtype.endswith("x2") else 1


@functools.cache
def _compiled(extent: str) -> Any:
    return compile(extent, "<extent>", "eval")
