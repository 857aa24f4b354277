"""`tld.load`: a kernel function whose builds come from the daemon."""

import ast
import os
import sys
from collections.abc import Hashable
from typing import Any

from tld._client import connection
from tld._client.kernel import Kernel
from tld._errors import CompileError, UsageError
from tld._protocol import targets, values
from tld._protocol.model import Calling, Context, Device, Specialization
from tld._protocol.requests import Fetch, Fetched, Resolve, Resolved


def load(
    address: str | os.PathLike[str],
    *,
    target: str | dict[str, Any] | None = None,
    out_idx: int | list[int] | None = None,
    pass_configs: dict[Any, Any] | None = None,
    compile_flags: str | list[str] | None = None,
    live: bool = False,
) -> "KernelFunction":
    """Return the kernel at `path/file.py:name` or `package.module:name`, without importing it.

    `target` and `out_idx` replace the kernel's own; `pass_configs` and `compile_flags` add to its
    own. With `live=True`, kernels switch to each new successful build between calls.
    """
    try:
        canonical_target = targets.canonical(target)
    except targets.TargetError as error:
        raise UsageError(str(error)) from None
    given = {
        "target": canonical_target,
        "out_idx": out_idx,
        # Sorted, and by value, so that the spelling of a key does not matter.
        "pass_configs": dict(
            sorted((getattr(k, "value", k), v) for k, v in (pass_configs or {}).items())
        )
        or None,
        "compile_flags": compile_flags,
    }
    options = {name: values.describe(value) for name, value in given.items() if value is not None}
    request = Resolve(connection.current_context(), os.fspath(address))
    resolved = connection.ask(request, Resolved, _raise_compile_error, private_fallback=True)
    return KernelFunction(resolved, options, live)


class KernelFunction:
    """Called as the original function is: a factory returns a kernel, an eager kernel runs."""

    def __init__(self, resolved: Resolved, options: dict[str, str], live: bool) -> None:
        self._resolved = resolved
        self._options = [options] if options else []
        self._live = live
        self._calling: Calling | None = None
        self._kernels: dict[Hashable, Kernel] = {}

    def compile(self, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel for these arguments and the source as it is now. Raises `CompileError`."""
        specialization = Specialization(
            "recorded",
            {name: values.describe(value) for name, value in kwargs.items()},
            [values.describe(value) for value in args],
            self._options,
        )
        request = Fetch(_context(), self._resolved.file, self._resolved.name, specialization)
        fetched = connection.ask(request, Fetched, private_fallback=True)
        if fetched.library is None:
            raise CompileError(fetched.diagnostics)
        self._calling = fetched.calling
        return Kernel(fetched)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Like `@tilelang.jit`, this keeps each kernel that it has fetched."""
        if not self._resolved.takes_arguments:
            if () not in self._kernels:
                self._kernels[()] = self.compile()
            return self._kernels[()](*args, **kwargs)
        kernel = None if self._calling else self.compile(*args, **kwargs)
        key, inputs = self._split(args, kwargs)
        kernel = kernel or self._kernels.get(key) or self.compile(*args, **kwargs)
        self._kernels[key] = kernel
        return kernel if inputs is None else kernel(*inputs)

    def __repr__(self) -> str:
        return f"<tld function {self._resolved.file}:{self._resolved.name}>"

    def _split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Hashable, list[Any] | None]:
        """What selects the kernel, and for an eager one, what to launch it with."""
        calling = self._calling
        assert calling is not None
        if not calling.launches:
            return (_hashable(args), _hashable(tuple(kwargs.items()))), None
        given = dict(zip(calling.parameters, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs):
            raise TypeError(
                f"`{self._resolved.name}` takes ({', '.join(calling.parameters)}), each once"
            )
        try:
            extents = [
                given[name].stride(axis) if is_stride else given[name].shape[axis]
                for name, axis, is_stride in calling.constants
            ]
        except (AttributeError, IndexError, KeyError):
            extents = [
                values.describe(tuple(given.values()))
            ]  # the compiler will say what is wrong
        inputs = [
            given.pop(name) if name in given else self._default(name) for name in calling.runtime
        ]
        return (tuple(extents), _hashable(tuple(given.items()))), inputs

    def _default(self, name: str) -> Any:
        assert self._calling is not None
        if name not in self._calling.runtime_defaults:
            raise TypeError(f"`{self._resolved.name}` needs a value for {name}")
        return ast.literal_eval(self._calling.runtime_defaults[name])


def _hashable(value: Any) -> Hashable:
    """With types, because 1, 1.0 and True are equal and yet give different kernels."""
    kind = type(value)
    if kind is tuple:
        return tuple(map(_hashable, value))
    return (kind, value) if kind in (int, str, bool) else values.describe(value)


def _raise_compile_error(reply: object) -> None:
    if isinstance(reply, Fetched):
        raise CompileError(reply.diagnostics)


def _context() -> Context:
    return connection.current_context()._replace(device=_current_gpu())


def _current_gpu() -> Device | None:
    if "torch" not in sys.modules and not os.path.exists("/dev/nvidiactl"):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Device(
        gpu.name,
        gpu.major,
        gpu.minor,
        gpu.multi_processor_count,
        gpu.shared_memory_per_block_optin,
        gpu.shared_memory_per_multiprocessor,
        gpu.max_threads_per_multi_processor,
        gpu.total_memory,
        gpu.L2_cache_size,
    )
