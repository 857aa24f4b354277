"""Follows a rehearsal from each call of a kernel to the compile of what it returned."""

import contextlib
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import tvm

from tld._protocol.model import Position
from tld._protocol.rehearsal import CallState
from tld_compiler.rehearsal.director import Director
from tld_compiler.tilelang_frontend.elaborate.stand_ins import PretendKernel
from tld_compiler.tilelang_frontend.private import jit


@dataclass(eq=False)
class Invocation:
    """One call of a kernel."""

    file: str
    kernel: str
    args: list[Any]
    kwargs: dict[str, Any]
    ordinal: int = 0  # among the calls of this kernel
    origin: Position | None = None
    own_flags: list[str] = field(default_factory=list)  # those of its `@tilelang.jit`
    is_nested: bool = False  # of a function inside the one that `kernel` names
    direct: bool = True  # a call with these arguments alone gives the same kernel
    state: CallState = "running"
    result: Any = None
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


class CallTracker:
    def __init__(self, file: str, director: Director, audience: Audience) -> None:
        self._file = file
        self._director = director
        self._audience = audience
        self._calls: list[Invocation] = []
        self._running: list[Invocation] = []
        self._counts: Counter[tuple[str, str]] = Counter()
        self._compiles = 0

    @property
    def is_building(self) -> bool:
        return bool(self._running) and self._running[-1].compiles_before == self._compiles

    @property
    def has_compiled(self) -> bool:
        return self._compiles > 0

    @contextlib.contextmanager
    def kernel(
        self, file: str, name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Iterator[Invocation]:
        call = self._invocation(file, name, args, kwargs)
        # The body of a jit function, or a factory's own helper, is part of a call under way.
        if any((running.file, running.kernel) == (file, call.kernel) for running in self._running):
            yield call
            return
        if call.is_nested:
            self._inherit(call, None)
        with self._following(call):
            yield call

    def jit_call(self, kernel: Any, args: Any, kwargs: Any, build: Callable[[], Any]) -> Any:
        function = jit.function_of(kernel)
        arguments = _by_name(kernel.signature, args, kwargs)
        call = self._invocation(function.__code__.co_filename, function.__qualname__, *arguments)
        call.own_flags = jit.options_of(kernel).compile_flags
        if call.is_nested:
            self._inherit(call, kernel)
        with self._following(call):
            return call.returns(build())

    def _invocation(
        self, file: str, qualified: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Invocation:
        name, nested, _ = qualified.partition(".<locals>")
        return Invocation(file, name, args, kwargs, is_nested=bool(nested))

    def compile(self, func: Any, options: jit.CompileOptions) -> PretendKernel:
        for call in self._makers(func):
            if call.state == "running":
                direct = call.compiles_before == self._compiles
            else:
                direct = isinstance(call.result, tvm.tirx.PrimFunc)
            self._audience.compiled(call, func, options, call.direct and direct)
            call.compiles += 1
        self._compiles += 1
        return PretendKernel(func, options.out_idx)

    @contextlib.contextmanager
    def _following(self, call: Invocation) -> Iterator[Invocation]:
        call.ordinal = self._counts[call.file, call.kernel]
        call.origin = _caller_in(self._file, call)
        call.compiles_before = self._compiles
        self._counts[call.file, call.kernel] += 1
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

    def _inherit(self, call: Invocation, kernel: Any) -> None:
        """A function inside another goes by the name of that one. `kernel` is it, if it is jit."""
        place = (call.file, call.kernel, False)
        outer = self._latest(lambda other: (other.file, other.kernel, other.is_nested) == place)
        if outer:
            self._audience.superseded(outer)
        if outer and outer.state == "running" and outer.compiles_before == self._compiles:
            call.args, call.kwargs, call.direct = outer.args, outer.kwargs, outer.direct
        elif outer:
            returned = kernel is not None and jit.without_autotuner(outer.result) is kernel
            call.direct = returned and not call.args and outer.kwargs.keys().isdisjoint(call.kwargs)
            call.args, call.kwargs = outer.args, outer.kwargs | call.kwargs
        else:
            call.direct = False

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
