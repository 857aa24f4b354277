"""Says which argument of a failed launch does not fit the kernel, and how."""

import re
from typing import Any

from tld._protocol.model import Parameter, Signature

# A library takes these in place of a parameter's own dtype.
_ALSO_ACCEPTED = {
    "bool": ("torch.int8", "torch.uint8"),
    "float8_e4m3": ("torch.float8_e4m3fn", "torch.float8_e4m3fnuz"),
    "float8_e5m2": ("torch.float8_e5m2fnuz",),
}
# Types narrower than a byte are packed along the last axis, in a tensor of any dtype.
_PACKED = re.compile(r"(float[46]|u?int[124])(?!\d)")


def wrong_count(name: str, parameters: list[Parameter], given: int) -> TypeError:
    """Returns the error for a launch with the wrong number of inputs."""
    names = ", ".join(parameter.name for parameter in parameters)
    plural = "" if len(parameters) == 1 else "s"
    return TypeError(f"`{name}` takes {len(parameters)} input{plural} ({names}), not {given}")


def explain(
    signature: Signature, parameters: list[Parameter], inputs: tuple[Any, ...]
) -> Exception | None:
    """Returns an error for the first input that does not fit its parameter, if there is one."""
    import torch

    symbols: dict[str, tuple[int, str]] = {}
    for parameter, value in zip(parameters, inputs, strict=True):
        if parameter.shape is None or value is None:
            continue
        subject = f"`{signature.name}`: `{parameter.name}` must"
        if not isinstance(value, torch.Tensor):
            if hasattr(value, "__dlpack__"):  # another library's tensor
                continue
            return TypeError(f"{subject} be a tensor, not {type(value).__name__}")
        if not _has_its_dtype(parameter, value):
            return TypeError(f"{subject} have dtype {parameter.torch_dtype}, not {value.dtype}")
        if value.device.type != signature.device_type and not signature.host_mapped:
            return ValueError(
                f"{subject} be on a {signature.device_type} device, not {value.device}"
            )
        if problem := _shape_problem(parameter, tuple(value.shape), symbols):
            return ValueError(f"{subject} have shape {problem}")
        if not _has_its_strides(parameter, value):
            wanted = (
                f"have strides {_as_tuple(parameter.strides)}"
                if parameter.strides
                else "be contiguous"
            )
            fix = "; pass `.contiguous()`" if not value.is_contiguous() else ""
            return ValueError(f"{subject} {wanted}, not strides {value.stride()}{fix}")
    return None


def _as_tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _has_its_dtype(parameter: Parameter, value: Any) -> bool:
    if not parameter.torch_dtype or _PACKED.match(parameter.dtype):
        return True
    return str(value.dtype) in (parameter.torch_dtype, *_ALSO_ACCEPTED.get(parameter.dtype, ()))


def _has_its_strides(parameter: Parameter, value: Any) -> bool:
    if value.numel() == 0:
        return True
    if not parameter.strides or _PACKED.match(parameter.dtype):
        return bool(parameter.strides or value.is_contiguous())
    axes = zip(parameter.strides, value.stride(), value.shape, strict=True)
    # A stated stride of 0 stands for any.
    return all(
        not wanted.isdigit() or int(wanted) in (0, real) or n <= 1 for wanted, real, n in axes
    )


def _shape_problem(
    parameter: Parameter, shape: tuple[int, ...], symbols: dict[str, tuple[int, str]]
) -> str | None:
    """Says how a shape differs from its parameter's, and adds the symbols that it binds."""
    extents = parameter.shape or []
    wanted = _as_tuple(extents)
    if len(shape) != len(extents):
        return f"{wanted}, not {shape}"
    compared = extents[:-1] if _PACKED.match(parameter.dtype) else extents
    for extent, actual in zip(compared, shape, strict=False):
        if extent.isdigit() and int(extent) != actual:
            return f"{wanted}, not {shape}"
        if extent.isidentifier():
            known, source = symbols.setdefault(extent, (actual, parameter.name))
            if known != actual:
                return f"{wanted} with {extent}={known} as in `{source}`, not {shape}"
    return None
