"""Rehearses a TileLang program: to report its calls, or to get the kernel of one of them."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy
import torch
import tvm

from tld._protocol.jobs import Elaborated
from tld._protocol.model import Marks, ReplayPoint
from tld._protocol.rehearsal import AS_SCRIPT, RehearsalStarted, Rehearse
from tld_compiler import pretend_gpu
from tld_compiler.frontends.interface import BadRequest, Call, Send
from tld_compiler.frontends.tilelang.arguments.call_tracker import CallTracker, Invocation
from tld_compiler.frontends.tilelang.arguments.reporter import Reporter, digest_of
from tld_compiler.frontends.tilelang.elaborate import kernels, python_checks, stand_ins
from tld_compiler.frontends.tilelang.private import jit, sampling
from tld_compiler.user_code.reads.input_log import InputLog
from tld_compiler.user_code.rehearsal import script
from tld_compiler.user_code.rehearsal.cases import Case
from tld_compiler.user_code.rehearsal.stub import Stub
from tld_compiler.user_code.rehearsal.supervisor import StopRehearsal, Supervisor


def rehearse(log: InputLog, job: Rehearse, send: Send) -> None:
    send(RehearsalStarted())
    reporter = Reporter(log, job, send)
    _perform(log, reporter)
    reporter.finish()


def replay(log: InputLog, call: Call, point: ReplayPoint) -> Elaborated:
    """Raises what the kernel raises."""
    catcher = _Catcher(log.program.file, call.name, point)
    _perform(log, catcher)
    if catcher.error:
        raise catcher.error
    if catcher.found is None:
        raise BadRequest("bad-argument", f"the file no longer calls `{call.name}` as it did")
    reason = "only running the file gives its arguments, and tld runs it with made-up data"
    return kernels.packed(call, catcher.found)._replace(canonical=None, unservable=reason)


def _perform(log: InputLog, audience: "Reporter | _Catcher") -> None:
    supervisor = audience.supervisor
    supervisor.listener = tracker = CallTracker(supervisor, audience)
    jit.observe_creation(tracker.jit_made)
    jit.intercept_compiles(tracker.compile)
    jit.intercept_builds(tracker.jit_call)
    jit.intercept_lowering(tracker.compile, stand_ins.lowered_artifact)
    sampling.sample_instead_of_tuning(supervisor.guarded)
    sampling.replace_timer(stand_ins.do_bench)
    vars(torch.testing).update(assert_close=Stub(), assert_allclose=Stub())
    vars(torch.profiler).update(profile=Stub())
    vars(torch.library).update(opcheck=lambda op, args, kwargs=None, **_: op(*args, **kwargs or {}))
    # Shape inference imports Dynamo, for seconds, only to tell it to keep away.
    dynamo = ModuleType("torch._dynamo")
    vars(dynamo).update(disable=_unchanged, __getattr__=Stub().__getattr__)
    vars(torch)["_dynamo"] = sys.modules.setdefault(dynamo.__name__, dynamo)
    torch.default_generator.manual_seed(0)
    if b"random" in log.program.source:
        numpy.random.seed(0)
    pretend_gpu.for_rehearsal(supervisor.note_operation)
    script.perform(log, supervisor, audience)


def _unchanged(fn: Any = None, *_: Any, **__: Any) -> Any:
    return _unchanged if fn is None else fn


class _Catcher:
    def __init__(self, file: str, kernel: str, point: ReplayPoint) -> None:
        self.supervisor = Supervisor(lambda _: None)
        self.found: kernels.FoundKernel | None = None
        self.error: BaseException | None = None
        self._file = file
        self._kernel = kernel
        self._point = point
        self._wanted: list[Invocation] = []

    def wants_script(self) -> bool:
        return self._point.test == AS_SCRIPT

    def test_files(self) -> list[str]:
        return [self._file] if self._is_waiting() else []

    def go_through(self, cases: list[Case], run: Callable[[Case], None]) -> None:
        for case in cases:
            if case.id == self._point.test and self._is_waiting():
                self.supervisor.begin_case(case.id, case.is_uncertain)
                run(case)

    def _is_waiting(self) -> bool:
        return self.found is None and self.error is None

    def began(self, call: Invocation) -> None:
        self.supervisor.note_news()
        is_kernel = (call.file, call.kernel) == (self._point.file, self._kernel)
        if is_kernel and self._is_waiting() and digest_of(call) == self._point.arguments:
            self._wanted.append(call)
            python_checks.start()

    def ended(self, call: Invocation, error: BaseException | None) -> None:
        if call not in self._wanted or not self._is_waiting():
            return
        if error:
            self.error = error
            raise StopRehearsal
        if self._point.compile_index < 0 and isinstance(call.result, tvm.tirx.PrimFunc):
            self._catch(call, call.result, call.own_options)

    def superseded(self, call: Invocation) -> None:
        pass

    def marked(self, call: Invocation, observed: Marks) -> None:
        pass

    def compiled(
        self, call: Invocation, func: Any, options: jit.CompileOptions, direct: bool
    ) -> None:
        if (
            call in self._wanted
            and self._is_waiting()
            and call.compiles >= self._point.compile_index
        ):
            self._catch(call, func, options)

    def _catch(self, call: Invocation, func: Any, options: jit.CompileOptions) -> None:
        self.found = kernels.FoundKernel(func, call.kwargs, options=options)
        raise StopRehearsal
