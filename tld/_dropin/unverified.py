"""Makes a `JITKernel` follow the verification of its library."""

from functools import partial
from typing import Any

from tld._client import launch_sizes, runtime, verification
from tld._protocol.dropin import Provided
from tld._protocol.jobs import Library
from tld_compiler.frontends.tilelang.private import served
from tld_compiler.frontends.tilelang.private.compile_hooks import CompileRequest


def kernel_from(request: CompileRequest, provided: Provided) -> Any:
    """Makes a kernel that switches to the right library if this one is rejected."""
    kernel, held = served.kernel_from(request, provided), provided.library
    assert held is not None
    if held.unverified:
        _LaunchGuard(kernel, request, provided, held)
    if provided.sizes_file and launch_sizes.is_dynamic(held.signature):
        note = partial(launch_sizes.note, provided.sizes_file, held.signature)
        served.after_first_launch(kernel, note)
    verification.note_loaded(provided.key, held)
    return kernel


class _LaunchGuard:
    """Stands between a kernel and its library until the verification's result is in."""

    def __init__(
        self, kernel: Any, request: CompileRequest, provided: Provided, held: Library
    ) -> None:
        self._kernel = kernel
        self._request = request
        self._provided = provided
        self._held = held
        self._pending = verification.PendingLibrary(provided.key, held)
        self._launch = kernel.torch_function
        served.redirect(kernel, self._launch_checked, self._verified_code)

    def _launch_checked(self, *args: Any, **kwargs: Any) -> Any:
        if library := self._pending.before_launch():
            self._use(library)
        return self._launch(*args, **kwargs)

    def _verified_code(self) -> bytes:
        library = self._pending.wait()
        self._use(library)
        return library.code

    def _use(self, library: Library) -> None:
        """Switches the kernel to the verified library, and stops checking before each launch."""
        if library is self._held:
            return
        if runtime.code_identity(library) != runtime.code_identity(self._held):
            right = served.kernel_from(self._request, self._provided._replace(library=library))
            self._launch = right.torch_function
            served.take_library(self._kernel, right)
        self._held = library
        served.redirect(self._kernel, self._launch, self._verified_code)
        verification.note_loaded(self._provided.key, library)
