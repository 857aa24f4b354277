"""Answers user code's questions about the GPUs.

An answer that comes from the client's GPUs or from the target's stated card becomes an input of the
kernel. Any other answer is made up, and is noted as pretence.

A `caller` parameter is the frame that will receive the answer. Its source shows whether the answer
can reach a kernel at all.
"""

import ast
import sys
import uuid
from types import FrameType
from typing import Any

import torch

from tld._protocol import facts
from tld._protocol.model import Device
from tld_compiler.user_code.reads import value_flow
from tld_compiler.user_code.reads.callers import user_frame
from tld_compiler.user_code.reads.input_log import input_log
from tld_compiler.user_code.reads.value_flow import Rules, Use

# The numbers below are the values of CUDA's enum `cudaDeviceAttr`.
# Attributes that are the same on every GPU
_CONSTANTS = {
    1: 1024,  # threads in a block
    2: 1024,
    3: 1024,
    4: 64,  # a block's extents
    5: (1 << 31) - 1,
    6: 65535,
    7: 65535,  # a grid's extents
    8: 48 << 10,  # static shared memory
    9: 64 << 10,  # constant memory
    10: 32,  # threads in a warp
    12: 64 << 10,
    82: 64 << 10,  # registers of a block and of an SM
}
# Attributes that are fields of a `Device`
_FIELDS = {16: "sm_count", 38: "l2_cache", 39: "threads_per_sm", 75: "major", 76: "minor"}
_FIELDS |= {81: "shared_per_sm", 97: "shared_per_block"}
# The attribute behind each of torch's properties
_PROPERTIES = {
    "max_threads_per_block": 1,
    "shared_memory_per_block": 8,
    "warp_size": 10,
    "clock_rate": 13,
    "multi_processor_count": 16,
    "is_integrated": 18,
    "pci_bus_id": 33,
    "pci_device_id": 34,
    "memory_clock_rate": 36,
    "memory_bus_width": 37,
    "L2_cache_size": 38,
    "max_threads_per_multi_processor": 39,
    "pci_domain_id": 50,
    "major": 75,
    "minor": 76,
    "shared_memory_per_multiprocessor": 81,
    "regs_per_multiprocessor": 82,
    "is_multi_gpu_board": 84,
    "shared_memory_per_block_optin": 97,
}
_COMPARISONS_WITH_ZERO = ("> 0", ">= 1", "!= 0", "== 0", "< 1", "<= 0")

is_rehearsal = False  # a rehearsal's results are never served, so it needs no pretence noted
chosen: int | None = None  # the index of the GPU that the user's file has made current, if any


class Properties:
    """Stands in for torch's device properties. Only those that are read become inputs."""

    def __init__(self, device: Any = None) -> None:
        self._index = index_of(device)

    def __getattr__(self, name: str) -> Any:
        caller = sys._getframe(1)
        if name in _PROPERTIES:
            return attribute(_PROPERTIES[name], self._index, caller)
        if name in ("name", "gcnArchName", "total_memory"):
            return getattr(card(self._index), "memory" if name == "total_memory" else "name")
        if name == "uuid":
            return uuid.UUID(_ask_about_gpu(facts.UUID, self._index, caller) or "0" * 32)
        if not name.startswith("_"):
            note_made_up(f"it asks for the GPU's `{name}`, which tld does not know", None)
        raise AttributeError(f"'_CudaDeviceProperties' object has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        return [*_PROPERTIES, "name", "gcnArchName", "total_memory", "uuid"]

    def __repr__(self) -> str:
        names = ("name", "major", "minor", "total_memory", "multi_processor_count")
        return f"_CudaDeviceProperties({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"


def card(device: Any = None) -> Device:
    """Returns the name and limits of a GPU, by default the current one."""
    index, program = index_of(device), input_log().program
    if index == program.gpus.current:
        input_log().note_surroundings("device")
    known: Device | None = _ask_about_gpu(facts.PROPERTIES, index, None)
    return known or program.device


def attribute(number: int, device: Any = None, caller: FrameType | None = None) -> int:
    """Returns what `cudaDeviceGetAttribute` would, or 1 if that is not known."""
    if number in _CONSTANTS:
        return _CONSTANTS[number]
    if number in _FIELDS:
        return int(getattr(card(device), _FIELDS[number]))
    known = _ask_about_gpu(facts.attribute(number), index_of(device), caller)
    return 1 if known is None else int(known)


def has_any(caller: FrameType) -> bool:
    """Returns whether there is a GPU. The compiler always gets True, so that it can target one."""
    if is_rehearsal or not user_frame(caller):
        return True
    return bool(input_log().ask(facts.HAS_GPU))


def count(caller: FrameType | None) -> int:
    """Returns the number of GPUs, or 1 if that is not known."""
    frame = user_frame(caller)
    if is_rehearsal or frame is None:
        return int(facts.value(input_log().program, facts.GPU_COUNT) or 1)  # type: ignore[arg-type]
    if not input_log().ask(facts.HAS_GPU):
        return 0
    if is_only_tested_for_zero(frame):
        return 1
    if (known := input_log().ask(facts.GPU_COUNT)) is None:
        why = "it asks for the number of GPUs, and `device.count` in the settings does not state it"
        note_made_up(why, frame)
    return int(known or 1)


def is_only_tested_for_zero(caller: FrameType) -> bool:
    """Returns whether `caller` only compares the count that it is about to get with zero."""
    return value_flow.goes_only_to(caller, Rules(_tests_for_zero, lambda _: False))


def current(caller: FrameType | None) -> int:
    """Returns the index of the current GPU."""
    return reveal(index_of(None), caller)


def reveal(index: int, caller: FrameType | None) -> int:
    """Returns `index`, and notes the client's current GPU as an input if a kernel may depend on it.

    Nearly all code only passes the index back to torch. That makes no input, so the ranks of a job
    share one elaboration.
    """
    frame = (
        None if is_rehearsal or index != input_log().program.gpus.current else user_frame(caller)
    )
    if frame and not value_flow.goes_only_to(frame, Rules(_selects_gpu, _names_gpu)):
        input_log().ask(facts.CURRENT_GPU)
    return index


def index_of(device: Any) -> int:
    """Returns the index of a GPU that is given in any form that torch accepts."""
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    if isinstance(device, int) and device >= 0:
        return device
    return input_log().program.gpus.current if chosen is None else chosen


def choose(device: Any) -> None:
    """Makes a GPU current, as `torch.cuda.set_device` does."""
    global chosen
    chosen = index_of(device)


def note_made_up(why: str, caller: FrameType | None) -> None:
    """Notes a made-up answer as pretence, unless `caller` only prints it."""
    is_shown = caller and user_frame(caller) is caller and value_flow.is_only_shown(caller)
    if not (is_rehearsal or is_shown):
        input_log().note_made_up_fact(why)


def _ask_about_gpu(part: str, index: int, caller: FrameType | None) -> Any:
    """Returns a fact about a GPU, or None if it is not known.

    The caller may have spelled out the index or have asked for the current GPU. Where that cannot
    be told apart, both facts become inputs.
    """
    if index == input_log().program.gpus.current:
        input_log().ask(facts.of_gpu(part, None))
    name = facts.of_gpu(part, index)
    if (known := input_log().ask(name)) is None:
        note_made_up(f"it asks for {name}, which tld cannot know without that GPU", caller)
    return known


def _tests_for_zero(use: Use) -> bool:
    if isinstance(parent := use.parent, ast.Compare):
        rest = ast.unparse(parent).removeprefix(ast.unparse(use.node)).strip()
        return parent.left is use.node and rest in _COMPARISONS_WITH_ZERO
    if isinstance(parent, ast.UnaryOp):
        return isinstance(parent.op, ast.Not)
    return isinstance(parent, ast.If | ast.IfExp | ast.Assert) and parent.test is use.node


def _selects_gpu(use: Use) -> bool:
    """Returns whether a use only tells torch which GPU to work on, or ignores the index."""
    if isinstance(parent := use.parent, ast.Attribute):
        return parent.attr == "type"
    if isinstance(parent, ast.Compare):
        return all(isinstance(operator, ast.Is | ast.IsNot) for operator in parent.ops)
    if use.function is None:
        return False
    if isinstance(parent, ast.keyword) and parent.arg == "device":
        return any(use.function is value for value in vars(torch).values())
    takers = ("get_device_properties", "get_device_name", "get_device_capability", "synchronize")
    return any(use.function is getattr(torch.cuda, name) for name in (*takers, "device"))


def _names_gpu(use: Use) -> bool:
    """Returns whether a use converts between a device and its index."""
    is_index = isinstance(use.parent, ast.Attribute) and use.parent.attr == "index"
    return is_index or use.function is torch.device
