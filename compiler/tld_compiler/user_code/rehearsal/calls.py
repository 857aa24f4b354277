"""Follows a rehearsal from each call of a kernel to the compile of what that call made."""

import abc
import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from tld._protocol.model import Finding, Marks, Position, RelatedSite
from tld._protocol.rehearsal import CallState
from tld_compiler.user_code.reads.input_log import input_log
from tld_compiler.user_code.rehearsal.supervisor import Supervisor

_MOST_CALLERS = 4  # that a fault cites


@dataclass(eq=False)
class KernelCall:
    """One call of a kernel, or of a function that is defined inside one."""

    file: str
    kernel: str  # the top-level function or method
    inner: str  # the name of the function that is called, if that is inside `kernel`
    args: list[Any]
    kwargs: dict[str, Any]
    called_at: Position | None = None  # in the file that is rehearsed
    own_options: Any = None  # the frontend's compile options from the decorator, if there is one
    is_direct: bool = True  # a call with just these arguments gives the same kernel
    state: CallState = "running"
    result: Any = None
    returned_tir: bool = False
    compiles: int = 0  # how often something that this call made has been compiled
    compiles_before: int = 0  # how many compiles of any kernel came before this call

    @classmethod
    def of(cls, file: str, qualname: str, args: list[Any], kwargs: dict[str, Any]) -> "KernelCall":
        """Returns a call of the function with this `__qualname__`."""
        kernel, nested, rest = qualname.partition(".<locals>")
        return cls(file, kernel, rest.rpartition(".")[2] or nested, args, kwargs)

    def is_of(self, file: str, kernel: str) -> bool:
        return self.file == file and self.kernel == kernel

    def returns(self, result: Any) -> Any:
        """Records the call's result, and passes it on."""
        self.result = result
        return result


class Compile(NamedTuple):
    """A compile that the script has asked for. `func` and `options` are the frontend's types."""

    func: Any
    options: Any
    is_direct: bool  # elaborating the call's arguments leads to this compile
    describe_options: Callable[[], dict[str, str]]  # see `CallTracker.describe_options`


class CallListener:
    """Receives a tracker's events. A subclass overrides those that it needs."""

    def began(self, call: KernelCall) -> None:
        """Is called before the kernel's Python runs."""

    def ended(self, call: KernelCall, error: BaseException | None) -> None:
        """Is called when the kernel's Python has returned or raised."""

    def superseded(self, call: KernelCall) -> None:
        """Is called when the calls of a function inside the kernel take the place of `call`."""

    def compiled(self, call: KernelCall, compile: Compile) -> None:
        """Is called for a compile of what `call` made. `call.compiles` does not count it yet."""

    def marked(self, call: KernelCall, marks: Marks) -> None:
        """Is called when a use of the kernel that `call` last compiled shows more about it."""

    def launched(self, call: KernelCall, interface: str) -> None:
        """Is called before each launch of that kernel. See `ObservedCall.interface`."""

    def faulted(self, call: KernelCall, finding: Finding) -> None:
        """Is called for a mistake in how the program uses that kernel."""


class CallTracker(abc.ABC):
    """Keeps the history of kernel calls, and tells a listener of each.

    Rewritten code reports the calls of plain functions. A frontend's subclass reports the calls of
    its jit functions, and all compiles.
    """

    def __init__(self, supervisor: Supervisor, listener: CallListener) -> None:
        self._supervisor = supervisor
        self._listener = listener
        self._calls: list[KernelCall] = []
        self._running: list[KernelCall] = []
        self._compiles = 0
        self._in_use: list[KernelCall] = []  # made the kernel that was last called or launched

    @abc.abstractmethod
    def is_tir(self, value: Any) -> bool:
        """Returns whether a value is a function that could be compiled."""

    @abc.abstractmethod
    def describe_options(self, call: KernelCall, options: Any) -> dict[str, str]:
        """Returns as expressions the options that a compile adds to those of the decorator.

        Raises `TargetError` or `Undescribable` if tld cannot repeat that compile.
        """

    @property
    def is_building(self) -> bool:
        """Whether a kernel's own Python is running, and has compiled nothing yet."""
        return bool(self._running) and self._is_before_compile(self._running[-1])

    @contextlib.contextmanager
    def kernel_body(
        self, file: str, qualname: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Iterator[KernelCall]:
        """Brackets the body of a plain function that makes a kernel."""
        call = KernelCall.of(file, qualname, args, kwargs)
        # The body of a jit function, or a factory's own helper, is part of a call under way.
        if any(running.is_of(file, call.kernel) for running in self._running):
            yield call
            return
        if call.inner:
            outer = self._latest(lambda other: other.is_of(file, call.kernel) and not other.inner)
            self._merge_with_outer(call, outer, selector=None)
        with self._tracking(call):
            yield call

    def note_fault(self, finding: Finding) -> None:
        """Reports a mistake with the kernel in use, by default on the user's current line."""
        if finding.position is None and (frames := _users_frames()):
            callers = [RelatedSite("called from here", position=at) for at in frames[1:]]
            finding = finding._replace(position=frames[0], related=callers[:_MOST_CALLERS])
        for call in self._in_use:
            self._listener.faulted(call, finding)

    def _note_launch(self, makers: list[KernelCall], interface: str, faults: list[Finding]) -> None:
        """Reports a launch of what these calls made, and what is wrong with it."""
        self._in_use = makers
        self._supervisor.has_compiled = True  # perhaps in an earlier test
        for call in makers:
            self._supervisor.note_kernel(call.file, call.kernel)
            self._listener.launched(call, interface)
        for fault in faults:
            self._supervisor.note_fault(fault)

    def _note_compile(
        self, makers: list[KernelCall], func: Any, options: Any
    ) -> Callable[[Marks], None]:
        """Reports a compile of what these calls made. Returns a function that adds marks to it."""
        for call in makers:
            is_running = call.state == "running"
            is_own_result = self._is_before_compile(call) if is_running else call.returned_tir
            # A function that compiles its own kernel will state the options again when elaborated.
            describe = dict if is_running else partial(self.describe_options, call, options)
            compile = Compile(func, options, call.is_direct and is_own_result, describe)
            self._listener.compiled(call, compile)
            call.compiles += 1
        self._compiles += 1
        self._supervisor.has_compiled = True

        def add_marks(marks: Marks) -> None:
            for call in makers:
                self._listener.marked(call, marks)

        return add_marks

    @contextlib.contextmanager
    def _tracking(self, call: KernelCall) -> Iterator[KernelCall]:
        call.called_at = _caller_in(input_log().program.file, call)
        call.compiles_before = self._compiles
        self._supervisor.note_kernel(call.file, call.kernel)
        self._in_use = [call]
        self._calls.append(call)
        self._running.append(call)
        try:
            self._listener.began(call)
            yield call
        except Exception as error:
            call.state = "failed"
            self._listener.ended(call, error)
            raise
        else:
            call.state, call.returned_tir = "done", self.is_tir(call.result)
            self._listener.ended(call, None)
        finally:
            self._running.pop()

    def _merge_with_outer(
        self, call: KernelCall, outer: KernelCall | None, selector: dict[str, str] | None
    ) -> None:
        """Restates the call of an inner function as a call of the kernel that defined it.

        `selector` has the extra arguments with which an elaboration finds the inner function. It
        is None if there is no way to name that function.
        """
        if outer is None:
            call.is_direct = False
            return
        self._listener.superseded(outer)
        if outer.state == "running" and self._is_before_compile(outer):
            call.args, call.kwargs, call.is_direct = outer.args, outer.kwargs, outer.is_direct
            return
        arguments_combine = not call.args and outer.kwargs.keys().isdisjoint(call.kwargs)
        call.is_direct = outer.is_direct and selector is not None and arguments_combine
        call.args, call.kwargs = outer.args, outer.kwargs | call.kwargs | (selector or {})

    def _is_before_compile(self, call: KernelCall) -> bool:
        return call.compiles_before == self._compiles

    def _latest(self, wanted: Callable[[KernelCall], bool]) -> KernelCall | None:
        """Returns the innermost running call that is wanted, or else the last finished one."""
        return next(filter(wanted, [*reversed(self._running), *reversed(self._calls)]), None)


MakeTracker = Callable[[Supervisor, CallListener], CallTracker]


def _users_frames() -> list[Position]:
    """Returns the lines of the user's own code that are on the stack, innermost first."""
    found, log = [], input_log()
    for frame, line in traceback.walk_stack(sys._getframe()):
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if file == log.program.file or (file.startswith("/") and log.is_users_module(module, file)):
            found.append(Position(file, line))
    return list(dict.fromkeys(found))


def _caller_in(file: str, call: KernelCall) -> Position:
    """Returns the innermost line of `file` on the stack that is outside the kernel itself."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_filename == file and not call.is_of(file, code.co_qualname):
            return Position(file, frame.f_lineno)
        frame = frame.f_back
    return Position(file, 1)
