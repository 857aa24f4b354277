"""Makes tensors say that they are on the GPU, while `operators` does their arithmetic on the CPU.

During elaboration this applies only to tensors that user code has put on the GPU, and to read their
data is pretence. In a rehearsal it applies to every tensor, so that none costs much.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tld._protocol.values.tensors import DEFAULT_DEVICE, OWN_ATTRIBUTES
from tld_compiler.pretend_gpu import gpus, history
from tld_compiler.pretend_gpu.operators import (
    BoundedCostMode,
    as_meta,
    has_true_data,
    made_up_data,
    mark_stale,
    tensors_in,
)
from tld_compiler.user_code.reads.callers import user_frame
from tld_compiler.user_code.reads.input_log import input_log

_GPU_INDEX = OWN_ATTRIBUTES  # the attribute that marks a tensor with the index of its GPU
# A tensor argument reaches a worker as a description, without data. These attributes hold its
# device, and the names of the original's attributes that the description leaves out.
_DEVICE, _UNSENT = f"{_GPU_INDEX}_device", f"{_GPU_INDEX}_unsent"
_NEVER_SENT = frozenset(
    {"storage_offset", "_base", "grad", "grad_fn", "is_leaf", "is_pinned", "is_conj", "is_neg"}
)
_PLACEMENT = frozenset({"is_cuda", "is_cpu", "is_meta", "device", "get_device"})
_TO_HOST = frozenset({"tolist", "numpy", "__array__"})
# Functions that reveal a tensor's data, even if only through the shape of their result
_READS = _TO_HOST | {
    *("item", "cpu", "__bool__", "__int__", "__float__", "__index__", "__complex__", "__format__"),
    *("__contains__", "is_nonzero", "equal", "allclose", "data_ptr", "untyped_storage"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
    *("repeat_interleave", "one_hot", "tensor_split", "__dlpack__"),
}
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__")
# Functions that tell only what a real GPU's tensor would tell too
_DESCRIPTION = frozenset(
    {"shape", "dtype", "ndim", "size", "stride", "dim", "numel", "element_size", "is_contiguous"}
    | {"layout", "is_nested", "requires_grad"}
)
# These reject a mix of CPU and meta tensors before `BoundedCostMode` sees the call.
_COMPARING_DEVICES = ("scaled_dot_product_attention",)
_MOST_OFFSETS = 4096
# Functions that read a zero-dimensional tensor as a size
_SIZED = ("zeros", "ones", "empty", "full", "arange", "view", "reshape", "narrow", "expand")


class _GpuTensorMode(TorchFunctionMode):
    """Intercepts every call of torch's Python API, to place its tensors and notice reads."""

    rehearsing = False
    made_up_integers_read = False
    layouts_may_differ = False  # a real run may have other shapes or dtypes from here on
    on_operation: Callable[[], None] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.device:
            is_index = args and isinstance(args[0], int)
            return func("cuda", args[0]) if is_index else func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _DESCRIPTION:
            return func(*args, **kwargs)
        inputs = [tensor for tensor in tensors_in([args, kwargs]) if self.is_on_gpu(tensor)]
        # Code that is told "cuda" of a CPU tensor may skip the move that a real run would make.
        if name == "cuda" or (name in _PLACEMENT and user_frame(sys._getframe(1))):
            history.note_possible_move(inputs)
        if name in ("cuda", "pin_memory"):
            moved = args[0].detach() if hasattr(args[0], _DEVICE) else args[0]
            gpu = args[1] if len(args) > 1 else kwargs.get("device")
            return _mark_as_on_gpu(moved, gpu=gpu) if name == "cuda" else args[0]
        if inputs and name in ("device", "get_device") and not hasattr(inputs[0], _DEVICE):
            gpus.reveal(_gpu_of(inputs[0]).index, sys._getframe(1))
        if inputs and (answer := self._answer(name, args, kwargs, inputs)) is not None:
            return answer
        args, wanted = _redirect_to_cpu(func, name, args, kwargs)
        if not (inputs or wanted is not None or self.rehearsing):
            return func(*args, **kwargs)
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if is_in_place or "out" in kwargs:
            destination = kwargs.get("out", args[:1])  # else the first argument, if there is one
            note_writes_to([destination], "it copies from a tensor on the GPU")
        if self.on_operation:
            self.on_operation()
        if name in _COMPARING_DEVICES and any(tensor.is_meta for tensor in inputs):
            args, kwargs = as_meta([args, kwargs])
        # Autocast is for the GPU, and so leaves the dtypes of these CPU tensors as they are.
        self.layouts_may_differ |= torch.is_autocast_enabled()
        try:
            with self._keeping_cpu_generator(), WithCustomOps():
                # The result goes where the call asks for it, or else where its first input is.
                like = vars(inputs[0]) if inputs and wanted is None else {}
                result = func(*args, **kwargs)
        except Exception:
            input_log().note_pretence("an operation fails on the GPU that tld pretends to have")
            raise
        if self.rehearsing:
            constructs = func in _device._device_constructors() and not inputs
            is_for_host = wanted is None and str(kwargs.get("device") or "cpu") == "cpu"
            history.note_call(name, inputs, result, constructs and is_for_host)
        return _mark_as_on_gpu(result, like.get(_DEVICE), like.get(_GPU_INDEX, wanted))

    @contextlib.contextmanager
    def _keeping_cpu_generator(self) -> Iterator[None]:
        """Restores the CPU's random state, since a real GPU would draw from its own generator."""
        state = None if self.rehearsing else torch.default_generator.get_state()
        try:
            yield
        finally:
            if state is not None:
                torch.default_generator.set_state(state)

    def is_on_gpu(self, tensor: torch.Tensor) -> bool:
        return self.rehearsing or hasattr(tensor, _GPU_INDEX)

    def _answer(self, name: str, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        """Returns the result of a call that needs no operator, or None. Notes reads of data."""
        first = inputs[0]
        if name in _PLACEMENT:
            return _placement(getattr(first, _DEVICE, None) or _gpu_of(first))[name]
        if name in _NEVER_SENT and hasattr(first, _DEVICE):
            _note_unsent(name)
        if name == "__repr__":
            return f"tensor(..., size={tuple(first.shape)}, dtype={first.dtype})"
        if _reads_data(name, args, kwargs, inputs):
            input_log().note_pretence(
                "it reads the data of a tensor on the GPU, which tld makes up"
            )
            is_integer = not first.is_floating_point() and first.dtype != torch.bool
            is_made_up = not all(map(has_true_data, inputs))
            self.made_up_integers_read |= is_integer and is_made_up
            self.layouts_may_differ |= is_made_up and _may_decide_a_shape(name, inputs)
        if name in ("equal", "allclose") and self.rehearsing:
            return True
        if name in _TO_HOST or (name == "__format__" and first.dim() == 0):
            data = made_up_data(first) if first.is_meta else first.detach()
            return getattr(data, name)(*args[1:], **kwargs)
        return None


class WithCustomOps(BoundedCostMode):
    """Runs the body that a library has registered for the GPU, and not its fake."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if body := _gpu_bodies.get(op._name):
            with _mode, torch._C._EnableTorchFunction():
                return body(*args, **kwargs or {})
        return super().__torch_dispatch__(op, types, args, kwargs)


_mode = _GpuTensorMode()
_gpu_bodies: dict[str, Callable[..., Any]] = {}


def prepare() -> None:
    """Fills torch's caches, and runs its first operations."""
    _device._device_constructors()
    # torch's first operations read /proc/cpuinfo, which would be an input of whoever ran them.
    square = torch.randn(32, 32)
    (square @ square).softmax(0).sum().item()


def install() -> None:
    """Switches the mode on, also inside `backward()` and for custom operators."""
    _mode.__enter__()
    node: Any = torch.autograd.function.BackwardCFunction
    apply = node.apply

    def apply_on_gpu(self: Any, *args: Any) -> Any:
        # The mode is off inside `backward()`, which is where backward kernels are called.
        with _mode:
            return apply(self, *args)

    node.apply = apply_on_gpu
    _note_custom_ops()


def _note_custom_ops() -> None:
    """Records the GPU body of each custom operator. All ways to register one end in `impl`."""
    register = torch.library.Library.impl

    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        register(library, op_name, fn, dispatch_key, **options)
        key = dispatch_key or library.dispatch_key
        name = f"{library.ns}::{str(getattr(op_name, '_name', op_name)).rpartition('::')[2]}"
        if key == "CUDA" or (key.startswith("CompositeExplicit") and name not in _gpu_bodies):
            _gpu_bodies[name] = fn

    torch.library.Library.impl = impl


def put_all_on_gpu(on_operation: Callable[[], None]) -> None:
    """Treats every tensor as being on the GPU, and reports each operation."""
    _mode.rehearsing, _mode.on_operation = True, on_operation


def forget_reads() -> None:
    """Resets `integers_were_made_up` and `layouts_may_differ`, as for a new test case."""
    _mode.made_up_integers_read = _mode.layouts_may_differ = False


def note_made_up_layout() -> None:
    """Records that user code has got a tensor whose shape is made up."""
    _mode.layouts_may_differ = True


def layouts_may_differ() -> bool:
    """Returns whether a real run may have given some tensor another shape or dtype."""
    return _mode.layouts_may_differ


def note_code_not_run(arguments: Any) -> None:
    """Records that code which a real run would call, and which may write to tensors, is skipped.

    Integers that differ among themselves, such as sequence offsets, are taken for its inputs.
    """
    mark_stale([one for one in tensors_in(arguments) if not _holds_varied_integers(one)])
    history.note_possible_writes(arguments)


def note_writes_to(values: Any, why: str) -> None:
    """Notes pretence if made-up data may be written into a CPU tensor among `values`.

    Reads of a CPU tensor are not intercepted, so it counts as read as soon as it is written.
    """
    if not all(map(_mode.is_on_gpu, tensors_in(values))):
        input_log().note_pretence(f"{why}, whose data tld makes up")


def _holds_varied_integers(tensor: torch.Tensor) -> bool:
    return len(set(true_integers(tensor, _MOST_OFFSETS) or ())) > 1


def true_integers(tensor: Any, most: int) -> list[int] | None:
    """Returns the elements of a small integer tensor, if they are those of a real run."""
    if not isinstance(tensor, torch.Tensor) or _mode.made_up_integers_read:
        return None
    with torch._C.DisableTorchFunction():
        is_integer = not (tensor.is_floating_point() or tensor.is_complex())
        if is_integer and 0 < tensor.numel() <= most and has_true_data(tensor):
            return [int(element) for element in tensor.flatten().tolist()]
    return None


def integers_were_made_up() -> bool:
    """Returns whether user code may have taken a size or a count from made-up data."""
    return _mode.made_up_integers_read


def tensor(
    shape: tuple[int, ...],
    dtype: Any,
    strides: tuple[int, ...] | None = None,
    *,
    device: str = DEFAULT_DEVICE,
    requires_grad: bool = False,
    is_parameter: bool = False,
    unsent: tuple[str, ...] = (),
) -> Any:
    """Returns a tensor without data. To ask for any fact that is not given here is pretence."""
    with torch._C.DisableTorchFunction():
        made = torch.empty(shape, dtype=dtype, device="meta")
        if strides is not None:
            made = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        made = torch.nn.Parameter(made, False) if is_parameter else made
        if unsent:
            setattr(made, _UNSENT, unsent)
            torch.Tensor.__getattr__ = _missing_attribute
        return _mark_as_on_gpu(made.requires_grad_(requires_grad), torch.device(device))


def _missing_attribute(tensor: torch.Tensor, name: str) -> Any:
    if name in vars(tensor).get(_UNSENT, ()):
        _note_unsent(name)
    raise AttributeError(f"'Tensor' object has no attribute '{name}'")


def _note_unsent(name: str) -> None:
    input_log().note_pretence(f"it reads `{name}` of a tensor argument, which is not sent")


def _placement(device: torch.device) -> dict[str, Any]:
    """Returns the answers to the names in `_PLACEMENT` for a tensor on this device."""
    kinds = {f"is_{kind}": device.type == kind for kind in ("cuda", "cpu", "meta")}
    return kinds | {"device": device, "get_device": -1 if device.index is None else device.index}


def _gpu_of(tensor: torch.Tensor) -> torch.device:
    return torch.device("cuda", gpus.index_of(getattr(tensor, _GPU_INDEX, None)))


def _mark_as_on_gpu(result: Any, device: torch.device | None = None, gpu: Any = None) -> Any:
    """Marks the tensors in `result` as being on `gpu`, and returns `result`.

    `device` is given only for tensors that derive from a described argument.
    """
    index = gpus.index_of(gpu)
    for tensor in tensors_in(result):
        setattr(tensor, _GPU_INDEX, index)
        if device:
            setattr(tensor, _DEVICE, device)
    return result


def _redirect_to_cpu(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Rewrites a call that asks for a GPU to ask for the CPU.

    Changes `kwargs` in place. Returns the new `args`, and the GPU that was asked for or None.
    """
    kwargs.pop("pin_memory", None)
    if name == "to" and len(args) > 1 and _is_gpu(args[1]):
        moved, gpu, *rest = args
        return (moved, "cpu", *rest), gpu
    device = kwargs.get("device")
    if device is None and func in _device._device_constructors():
        device = _device.CURRENT_DEVICE
    if not _is_gpu(device):
        return args, None
    kwargs["device"] = "cpu"
    return args, device


def _is_gpu(device: Any) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int


def _may_decide_a_shape(name: str, inputs: list[torch.Tensor]) -> bool:
    """Returns whether a read gives a count or a selection, and not just a float or a verdict."""
    if name in ("__bool__", "is_nonzero", "equal", "allclose", "data_ptr", "__format__"):
        return False
    if name in ("item", "__float__", "cpu", "to", *_TO_HOST):
        return not inputs[0].is_floating_point()
    return True


def _reads_data(name: str, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> bool:
    """Returns whether a call reveals the data of its input tensors to Python."""
    if name in _READS or (name == "where" and len(args) == 1):
        return True
    if name == "to":
        places = [*args[1:], kwargs.get("device")]
        return any(
            isinstance(place, str | torch.device) and str(place) == "cpu" for place in places
        )
    # A mask decides a shape, and torch reads a lone integer wherever it stands for a size.
    if name == "__getitem__":
        parts = args[1] if isinstance(args[1], tuple) else [args[1]]
        bounds = [(part.start, part.stop) for part in parts if isinstance(part, slice)]
        masks = [tensor for tensor in tensors_in(parts) if tensor.dtype == torch.bool]
        return bool(masks or list(tensors_in(bounds)))
    return name in _SIZED and any(tensor.dim() == 0 for tensor in inputs)
