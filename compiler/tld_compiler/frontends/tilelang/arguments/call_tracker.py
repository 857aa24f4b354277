"""Follows a rehearsal from each call of a kernel to the compile of what it returned."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import tvm

from tld._protocol.model import JIT_ARGUMENT, Marks, Position
from tld._protocol.rehearsal import CallState
from tld_compiler.frontends.tilelang.elaborate.stand_ins import PretendKernel
from tld_compiler.frontends.tilelang.private import jit
from tld_compiler.user_code.reads.input_log import input_log
from tld_compiler.user_code.rehearsal.supervisor import Supervisor

_FACTORY = "_tld_factory"  # on a jit function: the call that defined it


@dataclass(eq=False)
class Invocation:
    """One call of a kernel."""

    file: str
    kernel: str
    args: list[Any]
    kwargs: dict[str, Any]
    origin: Position | None = None
    own_options: jit.CompileOptions = field(default_factory=jit.CompileOptions)  # its decorator's
    inner: str = ""  # the name of the function that is called, if it is inside `kernel`
    direct: bool = True  # a call with these arguments alone gives the same kernel
    state: CallState = "running"
    result: Any = None
    defined: dict[str, Any] = field(default_factory=dict)  # its jit functions, by name
    compiles: int = 0
    compiles_before: int = 0  # of any kernel, when it began

    def returns(self, result: Any) -> Any:
        self.result = result
        return result


class Audience(Protocol):
    def began(self, call: Invocation) -> None: ...

    def ended(self, call: Invocation, error: BaseException | None) -> None: ...

    def superseded(self, call: Invocation) -> None:
        """The calls of a function inside it stand for it."""

    def compiled(
        self, call: Invocation, func: Any, options: jit.CompileOptions, direct: bool
    ) -> None:
        """`call.compiles` counts the earlier ones."""

    def marked(self, call: Invocation, observed: Marks) -> None:
        """The use of what it compiled last has shown something more about it."""


class CallTracker:
    def __init__(self, supervisor: Supervisor, audience: Audience) -> None:
        self._supervisor = supervisor
        self._audience = audience
        self._calls: list[Invocation] = []
        self._running: list[Invocation] = []
        self._compiles = 0

    @property
    def is_building(self) -> bool:
        return bool(self._running) and self._running[-1].compiles_before == self._compiles

    @contextlib.contextmanager
    def kernel(
        self, file: str, name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Iterator[Invocation]:
        call = self._invocation(file, name, args, kwargs)
        # The body of a jit function, or a factory's own helper, is part of a call under way.
        if any((running.file, running.kernel) == (file, call.kernel) for running in self._running):
            yield call
            return
        if call.inner:
            place = (call.file, call.kernel, "")
            outer = self._latest(lambda other: (other.file, other.kernel, other.inner) == place)
            self._inherit(call, outer, None)
        with self._following(call):
            yield call

    def jit_made(self, kernel: Any) -> None:
        if code := getattr(jit.function_of(kernel), "__code__", None):
            place = (code.co_filename, code.co_qualname.partition(".<locals>")[0])
            for running in self._running:
                if (running.file, running.kernel) == place and not running.inner:
                    running.defined[code.co_name] = kernel
                    setattr(kernel, _FACTORY, running)

    def jit_call(self, kernel: Any, args: Any, kwargs: Any, build: Callable[[], Any]) -> Any:
        code = jit.function_of(kernel).__code__
        arguments = _by_name(kernel.signature, args, kwargs)
        call = self._invocation(code.co_filename, code.co_qualname, *arguments)
        if call.inner or jit.has_its_name(kernel):
            call.own_options = jit.options_of(kernel)
        else:
            call.kwargs[JIT_ARGUMENT] = code.co_name
        if call.inner:
            self._inherit(call, getattr(kernel, _FACTORY, None), kernel)
        with self._following(call):
            return call.returns(build())

    def _invocation(
        self, file: str, qualified: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Invocation:
        name, nested, rest = qualified.partition(".<locals>")
        return Invocation(file, name, args, kwargs, inner=rest.rpartition(".")[2] or nested)

    def compile(self, func: Any, options: jit.CompileOptions) -> PretendKernel:
        def tell(observed: Marks) -> None:
            for call in makers:
                self._audience.marked(call, observed)

        for call in (makers := self._makers(func)):
            if call.state == "running":
                direct = call.compiles_before == self._compiles
            else:
                direct = isinstance(call.result, tvm.tirx.PrimFunc)
            self._audience.compiled(call, func, options, call.direct and direct)
            call.compiles += 1
        self._compiles += 1
        self._supervisor.has_compiled = True
        return PretendKernel(func, options.out_idx, tell)

    @contextlib.contextmanager
    def _following(self, call: Invocation) -> Iterator[Invocation]:
        call.origin = _caller_in(input_log().program.file, call)
        call.compiles_before = self._compiles
        self._calls.append(call)
        self._running.append(call)
        try:
            self._audience.began(call)
            yield call
        except Exception as error:
            call.state = "failed"
            self._audience.ended(call, error)
            raise
        else:
            call.state = "done"
            self._audience.ended(call, None)
        finally:
            self._running.pop()

    def _inherit(self, call: Invocation, outer: Invocation | None, kernel: Any) -> None:
        """A function inside another goes by the name of that one. `kernel` is it, if it is jit."""
        if outer is None:
            call.direct = False
            return
        self._audience.superseded(outer)
        if outer.state == "running" and outer.compiles_before == self._compiles:
            call.args, call.kwargs, call.direct = outer.args, outer.kwargs, outer.direct
            return
        is_named = kernel is not None and outer.defined.get(call.inner) is kernel
        fits_beside = not call.args and outer.kwargs.keys().isdisjoint(call.kwargs)
        call.direct = outer.direct and is_named and fits_beside
        call.args, call.kwargs = outer.args, outer.kwargs | call.kwargs
        if is_named and jit.without_autotuner(outer.result) is not kernel:
            call.kwargs[JIT_ARGUMENT] = call.inner

    def _makers(self, func: Any) -> list[Invocation]:
        """The calls that `func` came from: several, where one factory returns another's result."""
        makers = {
            (call.file, call.kernel): call for call in self._calls if _holds(call.result, func)
        }
        if makers:
            return list(makers.values())
        if (defined := jit.function_of(func)) is None:  # a pass has been run over it
            found = self._latest(lambda other: not other.compiles and other.state != "failed")
            return [found] if found else []
        file = defined.__code__.co_filename
        name, nested, _ = defined.__qualname__.partition(".<locals>")
        if nested:
            found = self._latest(lambda other: (other.file, other.kernel) == (file, name))
            return [found] if found else []
        with self._following(Invocation(file, name, [], {})) as bare:
            bare.returns(func)
        return [bare]

    def _latest(self, wanted: Callable[[Invocation], bool]) -> Invocation | None:
        return next(filter(wanted, [*reversed(self._running), *reversed(self._calls)]), None)


def _holds(result: Any, func: Any) -> bool:
    if isinstance(result, dict):
        result = list(result.values())
    parts = result if isinstance(result, list | tuple) else [result]
    return any(isinstance(part, tvm.tirx.PrimFunc) and part.same_as(func) for part in parts)


def _by_name(
    signature: inspect.Signature, args: Any, kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    parameters = list(signature.parameters.values())[: len(args)]
    if len(parameters) < len(args) or any(p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters):
        return list(args), dict(kwargs)
    return [], {
        parameter.name: value for parameter, value in zip(parameters, args, strict=True)
    } | kwargs


def _caller_in(file: str, call: Invocation) -> Position:
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_filename == file and (file, code.co_qualname) != (call.file, call.kernel):
            return Position(file, frame.f_lineno)
        frame = frame.f_back
    return Position(file, 1)
