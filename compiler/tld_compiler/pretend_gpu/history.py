"""Remembers what a rehearsal knows for certain of how a tensor was made.

A launch is blamed only on such knowledge, so each fact is dropped at the first doubt.
"""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tld._protocol.values.tensors import OWN_ATTRIBUTES
from tld_compiler.pretend_gpu.operators import tensors_in

_ON_HOST = f"{OWN_ATTRIBUTES}_on_host"
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# Functions that are known to write to none of their tensors
_VIEWS = frozenset(
    {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute"}
    | {"contiguous", "detach", "to", "__getitem__"}
)

_unwritten: set[StorageWeakRef] = set()


def note_call(name: str, inputs: list[torch.Tensor], result: Any, is_made_on_host: bool) -> None:
    """Records a call of one of torch's functions.

    `is_made_on_host` says that it constructs a tensor, and that nothing has asked for a GPU.
    """
    if name in _UNINITIALIZED:
        _unwritten.update(_storages_in(result))
    elif name not in _VIEWS:
        note_possible_writes(inputs)
    if is_made_on_host:
        for tensor in tensors_in(result):
            setattr(tensor, _ON_HOST, True)
    elif name in ("to", "type", "type_as", "__set__"):  # these may move a tensor without a copy
        note_possible_move(inputs)


def note_possible_writes(value: Any) -> None:
    """Records that the tensors in `value` may have been written."""
    if _unwritten:
        _unwritten.difference_update(_storages_in(value))


def note_possible_move(value: Any) -> None:
    """Records that a real run may have the tensors in `value` on the GPU by now."""
    for tensor in tensors_in(value):
        vars(tensor).pop(_ON_HOST, None)


def forget_unwritten() -> None:
    """Records that any tensor may have been written."""
    _unwritten.clear()


def is_on_host(value: Any) -> bool:
    """Returns whether a value is a tensor that a real run would have on the CPU."""
    return isinstance(value, torch.Tensor) and _ON_HOST in vars(value)


def is_unwritten(value: Any, others: Any) -> bool:
    """Returns whether a value is straight from `torch.empty`, with no alias among `others`."""
    storages = _storages_in(value)
    return bool(storages & _unwritten) and storages.isdisjoint(_storages_in(others))


def _storages_in(value: Any) -> set[StorageWeakRef]:
    with torch._C.DisableTorchFunction():
        tensors = filter(torch._C._has_storage, tensors_in(value))
        return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}
