"""A built kernel, called with PyTorch tensors."""

from collections.abc import Callable
from typing import Any

from tld._client import mismatches, runtime
from tld._protocol.model import Signature
from tld._protocol.requests import Fetched


class Kernel:
    """Takes the kernel's inputs, and returns its outputs if it has `out_idx`.

    It runs on the device of its tensors, in that device's current stream.
    """

    def __init__(self, fetched: Fetched) -> None:
        self._adopt(fetched)

    @property
    def key(self) -> str:
        """Identifies the library: all its inputs, through every stage."""
        return self._key

    def get_kernel_source(self) -> str:
        return self._source

    def __call__(self, *inputs: Any) -> Any:
        return self._launch(inputs)

    def __repr__(self) -> str:
        return f"<tld kernel {self._name} {self._key[:12]}>"

    def _adopt(self, fetched: Fetched) -> None:
        library = fetched.library
        assert library is not None
        function = runtime.entry_point(fetched.key, library, fetched.packages)
        self._launch = _launcher(function, library.signature)
        self._key, self._source, self._name = (
            fetched.key,
            library.device_source,
            library.signature.name,
        )


def _launcher(function: Any, signature: Signature) -> Callable[[tuple[Any, ...]], Any]:
    import torch

    parameters = [p for i, p in enumerate(signature.parameters) if i not in signature.outputs]
    count, outputs = len(parameters), len(signature.outputs)
    tensors = [index for index, parameter in enumerate(parameters) if parameter.shape is not None]
    on_gpu = signature.device_type == "cuda"
    several_gpus = on_gpu and torch.cuda.device_count() > 1

    def anchor_of(inputs: tuple[Any, ...]) -> Any:
        """A tensor on the kernel's device, which gives the library an allocator and a stream."""
        for index in tensors:
            value = inputs[index]
            if isinstance(value, torch.Tensor) and (value.is_cuda or not signature.host_mapped):
                return value
        return None

    def launch(inputs: tuple[Any, ...]) -> Any:
        if len(inputs) != count:
            raise mismatches.wrong_count(signature.name, parameters, len(inputs))
        anchor, arguments = anchor_of(inputs), inputs
        try:
            if outputs:
                anchor = torch.empty(0, device=signature.device_type) if anchor is None else anchor
                arguments = (*inputs, anchor)
            if anchor is None and on_gpu:
                import tvm_ffi

                with tvm_ffi.use_torch_stream():
                    result = function(*arguments)
            elif (
                several_gpus
                and anchor.is_cuda
                and anchor.device.index != torch.cuda.current_device()
            ):
                # The library switches to its tensors' device, and does not switch back.
                with torch.cuda.device(anchor.device):
                    result = function(*arguments)
            else:
                result = function(*arguments)
        except Exception as error:
            # Checked only now: the library checks too, so a good call pays nothing.
            if clearer := mismatches.explain(signature, parameters, inputs):
                raise clearer from error
            raise
        return result if outputs == 1 else list(result) if outputs else None

    return launch
