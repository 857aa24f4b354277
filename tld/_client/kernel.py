"""Launches a built kernel with PyTorch tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tld._client import launch_sizes, mismatches, outputs, runtime, verification
from tld._client.traceable import Traceable
from tld._protocol.jobs import Library
from tld._protocol.model import Signature
from tld._protocol.requests import Fetched


class Param(NamedTuple):
    """Describes one of a kernel's parameters."""

    name: str
    dtype: Any  # torch's
    shape: list[int | str]  # empty for a scalar; a dynamic extent is its expression


class Kernel(Traceable):
    """Takes the kernel's inputs, and returns its outputs if it has `out_idx`.

    It runs on the device of its tensors, in that device's current stream.
    """

    _launch: Callable[[tuple[Any, ...]], Any]

    def __init__(self, fetched: Fetched) -> None:
        super().__init__()
        assert fetched.library is not None
        self._fetched = fetched
        self._load(fetched.library)
        if fetched.library.unverified:
            self._pending = verification.PendingLibrary(fetched.key, fetched.library)
            self._launch = self._launch_checked
        if fetched.sizes_file and launch_sizes.is_dynamic(fetched.library.signature):
            self._launch = partial(self._launch_first, self._launch)

    @property
    def key(self) -> str:
        """Identifies the library: all its inputs, through every stage."""
        return self._fetched.key

    @property
    def params(self) -> list[Param]:
        """Inputs and outputs, in the order of the prim_func."""
        return [
            Param(
                parameter.name,
                outputs.torch_dtype(parameter),
                [int(extent) if extent.isdigit() else extent for extent in parameter.shape or []],
            )
            for parameter in self._library.signature.parameters
        ]

    @property
    def out_idx(self) -> list[int]:
        return list(self._library.signature.outputs)

    def get_kernel_source(self) -> str:
        return self._library.device_source

    def __call__(self, *inputs: Any) -> Any:
        if self._is_compiling():
            from tld._client.tracing import call_in_graph

            return call_in_graph(self._number, *inputs)
        return self._launch(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._verified()._replace(diagnostics=[]),)

    def __repr__(self) -> str:
        return f"<tld kernel {self._library.signature.name} {self.key[:12]}>"

    def _load(self, library: Library) -> None:
        function = runtime.entry_point(self.key, library, self._fetched.packages)
        self._launch = self._launch_library = _launcher(function, library.signature)
        self._library = library
        verification.note_loaded(self.key, library)

    def _launch_first(
        self, launch: Callable[[tuple[Any, ...]], Any], inputs: tuple[Any, ...]
    ) -> Any:
        """Launches the kernel, and notes the sizes. Later launches go straight to `launch`."""
        self._launch = launch
        result = launch(inputs)
        launch_sizes.note(self._fetched.sizes_file, self._library.signature, inputs)
        return result

    def _launch_checked(self, inputs: tuple[Any, ...]) -> Any:
        """Launches an unverified library, or the right one once that is known."""
        if (library := self._pending.before_launch()) and library is not self._library:
            self._load(library)
        return self._launch_library(inputs)

    def _verified(self) -> Fetched:
        """Waits for verification, and returns the build that may leave this process."""
        library = self._pending.wait() if self._library.unverified else self._library
        return self._fetched._replace(library=library, sizes_file="")


def _launcher(function: Any, signature: Signature) -> Callable[[tuple[Any, ...]], Any]:
    """Returns a function that allocates outputs and launches on the right device and stream."""
    import torch

    parameters = outputs.inputs_of(signature)
    count, results = len(parameters), len(signature.outputs)
    tensors = [index for index, parameter in enumerate(parameters) if parameter.shape is not None]
    on_gpu = signature.device_type == "cuda"
    several_gpus = on_gpu and torch.cuda.device_count() > 1

    def anchor_of(inputs: tuple[Any, ...]) -> Any:
        """Returns a tensor on the kernel's device, for the library's allocator and stream."""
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
            made = None
            if results:
                anchor = torch.empty(0, device=signature.device_type) if anchor is None else anchor
                if signature.allocates_outputs:
                    arguments = (*inputs, anchor)
                else:
                    made = outputs.allocate(signature, inputs, anchor.device)
                    arguments = _interleaved(inputs, made, signature.outputs)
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
        if made:
            result = made[0] if results == 1 else made
        return result if results == 1 else list(result) if results else None

    return launch


def _interleaved(inputs: tuple[Any, ...], made: list[Any], places: list[int]) -> tuple[Any, ...]:
    """Returns the inputs with the outputs inserted at their places among the parameters."""
    arguments = list(inputs)
    for place in sorted(places):
        arguments.insert(place, made[places.index(place)])
    return tuple(arguments)
