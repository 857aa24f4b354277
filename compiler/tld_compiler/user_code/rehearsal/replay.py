"""Rehearses a script again as far as one call, whose arguments could not be written down."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tld._protocol.model import ReplayPoint
from tld._protocol.rehearsal import AS_SCRIPT
from tld_compiler.frontends.interface import BadRequest
from tld_compiler.user_code.reads.input_log import InputLog
from tld_compiler.user_code.rehearsal import script
from tld_compiler.user_code.rehearsal.calls import CallListener, Compile, KernelCall, MakeTracker
from tld_compiler.user_code.rehearsal.cases import Case
from tld_compiler.user_code.rehearsal.specializations import NO_COMPILE, digest_of
from tld_compiler.user_code.rehearsal.supervisor import StopRehearsal, Supervisor

UNSERVABLE = "only running the file gives its arguments, and tld runs it with made-up data"


class Replayed(NamedTuple):
    """The kernel that a replay has stopped at. `func` and `options` are the frontend's types."""

    func: Any
    arguments: dict[str, Any]
    options: Any


def replay(
    log: InputLog,
    kernel: str,
    point: ReplayPoint,
    make_tracker: MakeTracker,
    before_kernel: Callable[[], None],
) -> Replayed:
    """Runs the file up to `point`. Raises what the kernel raises, or `BadRequest`."""
    run = _Replay(log.program.file, kernel, point, before_kernel)
    run.supervisor.tracker = make_tracker(run.supervisor, run)
    script.run(log, run.supervisor, run)
    if isinstance(run.outcome, BaseException):
        raise run.outcome
    if run.outcome is None:
        raise BadRequest("bad-argument", f"the file no longer calls `{kernel}` as it did")
    return run.outcome


class _Replay(CallListener):
    """Runs only the script or test case that makes the call, and stops it there."""

    def __init__(
        self, file: str, kernel: str, point: ReplayPoint, before_kernel: Callable[[], None]
    ) -> None:
        self.supervisor = Supervisor(on_failure=lambda _: None)
        self.outcome: Replayed | BaseException | None = None
        self._file = file
        self._kernel = kernel
        self._point = point
        self._before_kernel = before_kernel
        self._matches: list[KernelCall] = []

    def wants_script(self) -> bool:
        return self._point.test == AS_SCRIPT

    def test_files(self) -> list[str]:
        return [self._file] if self.outcome is None else []

    def run_cases(self, cases: list[Case], run_case: Callable[[Case], None]) -> None:
        for case in cases:
            if case.id == self._point.test and self.outcome is None:
                self.supervisor.begin_case(case.id, case.is_uncertain)
                run_case(case)

    def began(self, call: KernelCall) -> None:
        self.supervisor.note_progress()
        is_kernel = call.is_of(self._point.file, self._kernel)
        if is_kernel and self.outcome is None and digest_of(call) == self._point.arguments:
            self._matches.append(call)
            self._before_kernel()

    def ended(self, call: KernelCall, error: BaseException | None) -> None:
        if error:
            self._stop_at(call, error)
        elif self._point.compile_index == NO_COMPILE and call.returned_tir:
            self._stop_at(call, Replayed(call.result, call.kwargs, call.own_options))

    def compiled(self, call: KernelCall, compile: Compile) -> None:
        if call.compiles >= self._point.compile_index:
            self._stop_at(call, Replayed(compile.func, call.kwargs, compile.options))

    def _stop_at(self, call: KernelCall, outcome: Replayed | BaseException) -> None:
        if call in self._matches and self.outcome is None:
            self.outcome = outcome
            raise StopRehearsal
