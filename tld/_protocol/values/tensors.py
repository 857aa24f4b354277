"""Describes a torch tensor without its data."""

from typing import Any, NamedTuple

from tld._protocol.values.objects import Undescribable

DEFAULT_DEVICE = "cuda:0"
OWN_ATTRIBUTES = "_on_pretend_gpu"  # begins the names of those that tld puts on a worker's tensors


class TensorFacts(NamedTuple):
    """The properties of a tensor that are sent to the compiler."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: str
    requires_grad: bool
    is_parameter: bool = False
    unsent: tuple[str, ...] = ()  # the names of attributes that the program has put on it

    def expression(self) -> str:
        """Returns a call of the helper `tensor`, without the facts that have their usual value."""
        parts = [str(self.shape), str(self.dtype)]
        if self.strides != _contiguous_strides(self.shape):
            parts.append(str(self.strides))
        if self.device != DEFAULT_DEVICE:
            parts.append(f'device="{self.device}"')
        for name in ("requires_grad", "is_parameter", "unsent"):
            if value := getattr(self, name):
                parts.append(f"{name}={value}")
        return f"tensor({', '.join(parts)})"


def facts_of(tensor: Any) -> TensorFacts:
    """Returns the facts of a torch tensor. Raises Undescribable for a sparse or nested one."""
    if str(tensor.layout) != "torch.strided" or tensor.is_nested:
        raise Undescribable("a sparse or nested tensor cannot be sent to the compiler")
    return TensorFacts(
        tuple(tensor.shape),
        tuple(tensor.stride()),
        tensor.dtype,
        str(tensor.device),
        tensor.requires_grad,
        any(base.__name__ == "Parameter" for base in type(tensor).__mro__),
        tuple(sorted(name for name in vars(tensor) if not name.startswith(OWN_ATTRIBUTES))),
    )


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= max(extent, 1)
    return tuple(reversed(strides))
