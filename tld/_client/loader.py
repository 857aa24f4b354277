"""Defines `tld.load`, which gives a kernel function whose builds come from the daemon."""

import os
import sys
from typing import Any, NamedTuple, cast

from tld._client import connection, driver
from tld._client.dispatch import EagerCalls, FactoryCalls
from tld._client.kernel import Kernel
from tld._client.live import LiveFunctionState, LiveKernel
from tld._client.traceable import Traceable
from tld._client.verification import is_capturing
from tld._errors import CompileError, UsageError
from tld._protocol import targets, values
from tld._protocol.model import JIT_ARGUMENT, CallingConvention, Context, Specialization
from tld._protocol.remote import Notice
from tld._protocol.requests import Fetch, Fetched, Resolve, Resolved
from tld._rendering import printable

_printed: set[Notice] = set()


def load(
    address: str | os.PathLike[str],
    *,
    target: str | dict[str, Any] | None = None,
    out_idx: int | list[int] | None = None,
    pass_configs: dict[Any, Any] | None = None,
    compile_flags: str | list[str] | None = None,
    live: bool = False,
) -> "KernelFunction":
    """Returns the kernel at `path/file.py:name` or `package.module:name`, without importing it.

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


class _FactoryCall(NamedTuple):
    """Remembers a call of a factory that has returned a jit function."""

    call: Specialization
    calling: CallingConvention

    def combined_with(self, call: Specialization) -> Specialization:
        """Returns one specialization for the factory's call and the jit function's call."""
        names, name = self.calling.parameters, self.calling.returns_jit
        given = dict(zip(names, call.args, strict=False)) | call.kwargs
        if len(given) != len(call.args) + len(call.kwargs):
            raise TypeError(f"`{name}` takes ({', '.join(names)}), each once")
        if shared := given.keys() & self.call.kwargs.keys():
            raise UsageError(f"`{name}` and its factory both take `{min(shared)}`; rename one")
        return self.call._replace(kwargs=self.call.kwargs | given | {JIT_ARGUMENT: repr(name)})


class KernelFunction(Traceable):
    """Stands for the original function: a factory returns a kernel, and an eager kernel runs."""

    def __init__(
        self,
        resolved: Resolved,
        options: dict[str, str],
        live: bool,
        factory: _FactoryCall | None = None,
    ) -> None:
        super().__init__()
        self._resolved = resolved
        self._options = options
        self._factory = factory
        self._live_state = LiveFunctionState() if live else None
        self._forget_kernels()

    def compile(self, *args: Any, **kwargs: Any) -> Kernel:
        """Returns the kernel for these arguments and the current source. Raises `CompileError`."""
        return self._fetch(args, kwargs)[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the function. Like `@tilelang.jit`, this keeps each kernel that it has fetched."""
        if self._is_compiling():
            from tld._client.tracing import call

            return call(self._number, args, kwargs)
        if self._live_state and self._live_state.called_differently and not is_capturing():
            self._live_state = LiveFunctionState()
            self._forget_kernels()
        return self._call(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelFunction, (
            self._resolved,
            self._options,
            bool(self._live_state),
            self._factory,
        )

    def __repr__(self) -> str:
        return f"<tld function {self._resolved.file}:{self._resolved.name}>"

    def _forget_kernels(self) -> None:
        self._call = self._call_first if self._resolved.takes_arguments else self._call_prim_func
        self._prim_func_kernel: Kernel | None = None

    def _fetch(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Kernel, CallingConvention]:
        outer = self._factory.call if self._factory else Specialization("recorded")
        beside = [*outer.args, *outer.kwargs.values()]
        by_position, by_name = values.describe_call(args, kwargs, self._resolved.file, beside)
        options = [self._options] if self._options else []
        specialization = Specialization("recorded", by_name, by_position, options)
        if self._factory:
            specialization = self._factory.combined_with(specialization)
        request = Fetch(_context(), self._resolved.file, self._resolved.name, specialization)
        fetched = connection.ask(request, Fetched, _print_notice, private_fallback=True)
        if fetched.calling.returns_jit:
            factory = _FactoryCall(specialization, fetched.calling)
            function = KernelFunction(
                self._resolved, self._options, bool(self._live_state), factory
            )
            return cast(Kernel, function), fetched.calling
        if fetched.library is None:
            raise CompileError(fetched.diagnostics)
        if self._live_state:
            return cast(Kernel, LiveKernel(request, fetched, self._live_state)), fetched.calling
        return Kernel(fetched), fetched.calling

    def _call_prim_func(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._prim_func_kernel is None:
            self._prim_func_kernel = self.compile()
        return self._prim_func_kernel(*args, **kwargs)

    def _call_first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the first call, whose build shows whether the function is a factory or eager."""
        kernel, calling = self._fetch(args, kwargs)
        if calling.launches:
            eager = EagerCalls(self._resolved.name, calling, self._fetch)
            self._call = eager.call
            return eager.call(args, kwargs, (kernel, calling))
        factory = FactoryCalls(self._fetch)
        self._call = factory.call
        return factory.call(args, kwargs, (kernel, calling))


def _raise_compile_error(reply: object) -> None:
    if isinstance(reply, Fetched):
        raise CompileError(reply.diagnostics)


def _print_notice(reply: object) -> None:
    if isinstance(reply, Notice) and reply not in _printed:
        _printed.add(reply)
        print(f"tld: {printable(reply.message)}", file=sys.stderr)


def _context() -> Context:
    return driver.with_gpus(connection.current_context())
