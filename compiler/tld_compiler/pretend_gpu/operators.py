"""Runs torch's operators for the pretend GPU, at a cost that does not grow with the tensors.

Small tensors are real ones on the CPU, so that lengths, offsets and masks come out right. Large
ones are `meta` tensors, with a shape and no data, and so is everything computed from them. Where
their data is needed after all, it is made up.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The most elements of a tensor with real data
MAX_FLOATS = 1 << 16
MAX_INDICES = 1 << 22

_META = torch.device("meta")
_aten = torch.ops.aten
# The addresses of storages whose data is not what a GPU would have computed. An address that is
# used again only makes another tensor seem stale.
_stale_storages: set[int] = set()


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yields the tensors in a value, looking through lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def made_up_data(tensor: torch.Tensor) -> torch.Tensor:
    """Returns ones in the shape of `tensor`, using the memory of a single element.

    Ones are valid as a count, a mask or a divisor, and nearly always as an index.
    """
    return torch.ones((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def mark_stale(value: Any) -> None:
    """Records that a real run would have other data in the tensors of `value`."""
    _stale_storages.update(_storage_of(one) for one in tensors_in(value) if _has_storage(one))


def has_true_data(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor holds what it would in a real run, but for random numbers."""
    return _has_storage(tensor) and _storage_of(tensor) not in _stale_storages


def _has_storage(tensor: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return bool(torch._C._has_storage(tensor) and not tensor.is_meta)


def _storage_of(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_id(tensor))


def as_meta(value: Any) -> Any:
    """Returns `value` with each tensor in it replaced by a meta tensor of the same layout."""
    return map_tensors(_meta_like, value)


class BoundedCostMode(TorchDispatchMode):
    """Runs each operator on real data if its tensors are small, and else on shapes alone."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and skipping means importing it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = list(tensors_in([args, kwargs]))
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if (created := _large_creation(op, args, kwargs, inputs)) is not None:
            return created
        if op is _aten._local_scalar_dense.default and inputs[0].is_meta:
            return made_up_data(inputs[0]).item()
        if not any(tensor.is_meta or _is_large(tensor.numel(), tensor.dtype) for tensor in inputs):
            if (result := _large_result(op, args, kwargs, inputs)) is not None:
                return result
            # The CPU lacks some dtypes, and made-up indices may be out of range.
            with contextlib.suppress(Exception):
                result = op(*args, **kwargs)
                if _stale_storages and not all(map(has_true_data, inputs)):
                    mark_stale(result)
                return result.zero_() if "empty" in op.__name__ else result
        result = _run_without_data(op, args, kwargs, inputs)
        mark_stale(result)
        return result


def _is_large(count: float, dtype: torch.dtype) -> bool:
    return count > (MAX_FLOATS if dtype.is_floating_point else MAX_INDICES)


def _large_creation(op: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
    """Returns a meta tensor if the operator makes a large tensor from no data, else None."""
    name = op.__name__.partition(".")[0]
    if name.endswith("_like") and inputs[0].is_meta:
        layout = {key: kwargs[key] for key in ("dtype", "memory_format") if key in kwargs}
        return torch.empty_like(inputs[0], **layout)
    if inputs and not name.startswith("new_"):
        return None
    names = [argument.name for argument in op._schema.arguments]
    if "size" in names and "stride" not in names:
        at = names.index("size")
        before, size, after = args[:at], args[at], args[at + 1 :]
        if math.prod(size) <= MAX_FLOATS:
            return None
        # The same call for an empty tensor shows which dtype torch chooses.
        dtype = kwargs.get("dtype") or op(*before, [0], *after, **kwargs).dtype
        large = _is_large(math.prod(size), dtype)
        return torch.empty(size, dtype=dtype, device=_META) if large else None
    if "size" in names:
        count = math.prod(args[names.index("size")])
    else:  # arange, randperm, eye and the like
        count = max(
            (abs(argument) for argument in args if isinstance(argument, int | float)), default=0
        )
        count **= 2 if name == "eye" else 1
    return _run_on_meta(op, args, kwargs) if count > MAX_INDICES else None


def _large_result(op: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
    """Returns a meta result if small inputs broadcast or repeat to a large one, else None."""
    bound = math.prod(math.prod(shape) for shape in {tensor.shape for tensor in inputs})
    if op is _aten.repeat.default:
        bound *= math.prod(args[1])
    if bound > 4 * MAX_INDICES and not op._schema.is_mutable:
        with contextlib.suppress(Exception):
            result = _run_on_meta(op, args, kwargs)
            if any(_is_large(tensor.numel(), tensor.dtype) for tensor in tensors_in(result)):
                return result
    return None


def _run_without_data(op: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
    """Runs an operator on shapes, or on made-up data if its result's shape needs data."""
    if op._schema.is_mutable and len(op._schema.returns) == 1:
        return kwargs.get("out", args[0])
    try:
        return _run_on_meta(op, args, kwargs)
    except (RuntimeError, NotImplementedError):
        # The result's shape depends on the data, as with `nonzero` or a mask.
        if any(tensor.numel() > 4 * MAX_INDICES for tensor in inputs):
            raise
    args, kwargs = map_tensors(
        lambda tensor: made_up_data(tensor) if tensor.is_meta else tensor, [args, kwargs]
    )
    return op(*args, **kwargs)


def _run_on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = as_meta([args, kwargs])
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs["device"] = _META
    return op(*args, **kwargs)


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Returns `value` with `change` applied to each tensor in it. Tuples become lists."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        return [map_tensors(change, item) for item in value]
    if isinstance(value, dict):
        return {name: map_tensors(change, item) for name, item in value.items()}
    return value
