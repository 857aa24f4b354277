"""Compares a kernel's result with a reference's."""

import math
from typing import Any, NamedTuple

# Relative tolerances, by the bytes of an element. float32's allows for TF32 matrix products.
_TOLERANCES = {1: 0.125, 2: 0.02, 4: 0.005, 8: 1e-9}
# From here on, a value that both sides have exactly is taken for a mask, such as -1e9.
_MASK_SIZE = 1e4


class Mismatch(NamedTuple):
    """Describes how a tensor differs from its reference."""

    tensor: str
    reference: str
    message: str
    share: float = 1.0  # the fraction of elements that differ
    position: list[int] | None = None  # of the worst element
    value: str | None = None
    expected: str | None = None


def compare(
    tensor: str, ours: Any, reference: str, theirs: Any, tolerance: float | None
) -> Mismatch | None:
    """Returns how a kernel's tensor differs from the reference's, or None if they agree.

    An element may be off by `tolerance` times the sum of its own size and the mean size.
    """
    import torch

    if not isinstance(theirs, torch.Tensor):
        message = f"`{tensor}` is a tensor, but {reference} is of type {type(theirs).__name__}"
        return Mismatch(tensor, reference, message)
    if ours.shape != theirs.shape:
        message = (
            f"`{tensor}` has shape {tuple(ours.shape)}, but {reference} has {tuple(theirs.shape)}"
        )
        return Mismatch(tensor, reference, message)
    if tolerance is None:
        tolerance = _TOLERANCES[ours.element_size()] if ours.is_floating_point() else 0
    got, wanted = ours.double(), theirs.detach().to(ours.device).double()
    size = wanted.abs().nan_to_num(0, 0, 0)
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    mean_size = size[~same | (size < _MASK_SIZE)].mean().nan_to_num(0)
    error = (got - wanted).abs().nan_to_num(math.inf, math.inf)
    differs = ~same & (error > tolerance * (size + mean_size))
    is_integral = not (ours.is_floating_point() or theirs.is_floating_point())
    if is_integral and not tolerance:  # a float64 drops the last bits of a large integer
        got, wanted = ours.long(), theirs.to(ours.device).long()
        differs |= got != wanted
    if not (count := int(differs.sum())):
        return None
    worst = torch.unravel_index(torch.where(differs, error, -1).argmax(), ours.shape)
    index = [int(coordinate) for coordinate in worst]
    numbers = (each[tuple(index)].item() for each in (got, wanted))
    value, expected = (f"{n:.6g}" if isinstance(n, float) else str(n) for n in numbers)
    share = count / ours.numel()
    message = (
        f"`{tensor}` differs from {reference} in {count} of {ours.numel()} elements "
        f"({share * 100:.3g}%); the worst is at {index}: {value}, not {expected}"
    )
    return Mismatch(tensor, reference, message, share, index, value, expected)
