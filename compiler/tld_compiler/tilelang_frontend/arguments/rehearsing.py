"""Rehearses a TileLang program: to report its calls, or to get the kernel of one of them."""

import ast
import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy
import torch
import tvm

from tld._protocol import rehearsal, values
from tld._protocol.jobs import Elaborated
from tld._protocol.model import Finding, Specialization
from tld._protocol.rehearsal import Rehearsed, Seen
from tld._protocol.targets import TargetError
from tld_compiler import binding
from tld_compiler.frontend import BadRequest, Call, Send
from tld_compiler.pretend import tensors
from tld_compiler.pretend.thrift import tensors_in
from tld_compiler.rehearsal import script
from tld_compiler.rehearsal.director import Curtain, Director
from tld_compiler.rehearsal.stub import Stub, holds_stub
from tld_compiler.tilelang_frontend.arguments.call_tracker import Audience, CallTracker, Invocation
from tld_compiler.tilelang_frontend.elaborate import kernels, python_checks, stand_ins
from tld_compiler.tilelang_frontend.ir import units
from tld_compiler.tilelang_frontend.private import jit, pipeline, sampling
from tld_compiler.user import arguments, failures, statements
from tld_compiler.user.inputs import Ledger

MAX_PER_KERNEL = 16


def rehearse(ledger: Ledger, fatal: list[str], send: Send) -> None:
    reporter = _Reporter(ledger, fatal, send)
    _perform(ledger, reporter.director, reporter, reporter.report)
    reporter.report()


def replay(ledger: Ledger, call: Call, which: tuple[int, int]) -> Elaborated:
    """Raises what the kernel raises."""
    catcher = _Catcher(call, which)
    _perform(ledger, catcher.director, catcher, lambda: None)
    if catcher.error:
        raise catcher.error
    if catcher.found is None:
        raise BadRequest("bad-argument", f"the file no longer calls `{call.name}` as it did")
    reason = "only running the file gives its arguments, and tld runs it with made-up data"
    return kernels.packed(call, catcher.found)._replace(canonical=None, unservable=reason)


def _perform(
    ledger: Ledger, director: Director, audience: Audience, after_each: Callable[[], None]
) -> None:
    director.listener = recorder = CallTracker(ledger.program.file, director, audience)
    jit.intercept_compiles(recorder.compile)
    jit.intercept_builds(recorder.jit_call)
    jit.intercept_lowering(recorder.compile, stand_ins.lowered_artifact)
    sampling.sample_instead_of_tuning(director.guarded)
    sampling.replace_timer(stand_ins.do_bench)
    vars(torch.testing).update(assert_close=Stub(), assert_allclose=Stub())
    vars(torch.profiler).update(profile=Stub())
    # Shape inference imports Dynamo, for seconds, only to tell it to keep away.
    dynamo = ModuleType("torch._dynamo")
    vars(dynamo).update(disable=lambda fn=None, *_, **__: fn, __getattr__=Stub().__getattr__)
    vars(torch)["_dynamo"] = sys.modules.setdefault(dynamo.__name__, dynamo)
    torch.default_generator.manual_seed(0)
    if b"random" in ledger.program.source:
        numpy.random.seed(0)
    tensors.make_all_pretend()
    script.perform(ledger, director, after_each)


class _Reporter:
    def __init__(self, ledger: Ledger, fatal: list[str], send: Send) -> None:
        self.director = Director(self._stumble)
        self._ledger = ledger
        self._fatal = fatal
        self._send = send
        self._script = statements.Script(
            ast.parse(ledger.program.source), ledger.program.kernel_lines
        )
        self._first_stumble: Finding | None = None
        self._kernels_error: BaseException | None = None
        self._reported: Rehearsed | None = None
        self._open: dict[Invocation, Seen] = {}  # until a compile gives it options
        self._known: set[str] = set()
        self._counts: Counter[tuple[str, str]] = Counter()

    def report(self) -> None:
        if (news := Rehearsed(self._ledger.snapshot(), self._first_stumble)) != self._reported:
            self._reported = news
            self._send(news)

    def began(self, call: Invocation) -> None:
        self._ledger.take_pretence()
        if seen := self._tell(call, self._specialization(call, call.direct, -1, {}), None):
            self._open[call] = seen
        if f"{call.file}:{call.kernel}" in self._fatal:
            raise RuntimeError(f"`{call.kernel}` crashes or hangs")

    def ended(self, call: Invocation, error: BaseException | None) -> None:
        self._kernels_error = error
        if self._ledger.take_pretence() and any(True for _ in tensors_in(call.kwargs)):
            call.direct = False  # it has read a tensor's data, which no description holds
        if seen := self._open.get(call):
            self.director.note_news()
            self._send(seen._replace(state=call.state))

    def superseded(self, call: Invocation) -> None:
        if seen := self._open.pop(call, None):
            self._send(seen._replace(specialization=None, state="done"))

    def compiled(
        self, call: Invocation, func: Any, options: jit.CompileOptions, direct: bool
    ) -> None:
        try:
            # A function that compiles its own kernel will state the options again.
            layer = {} if call.state == "running" else _layer(options, call.own_flags)
            found = self._specialization(call, direct, call.compiles, layer)
        except (TargetError, values.Undescribable):
            found = None  # as for another vendor's GPU
        self._tell(call, found, self._open.pop(call, None))

    def _tell(
        self, call: Invocation, found: Specialization | None, earlier: Seen | None
    ) -> Seen | None:
        identity = repr((call.file, call.kernel, call.is_nested, call.state, _identity(found)))
        if earlier is None:
            if identity in self._known or self._counts[call.file, call.kernel] >= MAX_PER_KERNEL:
                return None
            self._counts[call.file, call.kernel] += 1
            self.director.note_news()
            self.report()
        self._known.add(identity)
        number = earlier.number if earlier else self._counts.total()
        state = "done" if earlier else call.state
        self._send(seen := Seen(number, call.file, call.kernel, found, state))
        return seen

    def _specialization(
        self, call: Invocation, direct: bool, compile_index: int, layer: dict[str, str]
    ) -> Specialization | None:
        known = {name: value for name, value in call.kwargs.items() if not holds_stub(value)}
        given, lost = [*call.args, *known.values()], len(known) < len(call.kwargs)
        if any(self.director.guards) or holds_stub(given) or (lost and not given):
            return None
        marks = {rehearsal.ALTERNATIVE: ""} if self.director.guards else {}
        if lost:  # as when a size comes out of a module that is not installed
            marks[rehearsal.GUESS] = "0"
        if self.director.doubtful or (tensors.integers_were_read() and _is_degenerate(given)):
            marks[rehearsal.DOUBTFUL] = ""
        is_own = call.file == self._ledger.program.file
        with contextlib.suppress(values.Undescribable):
            kwargs = {name: values.describe(value) for name, value in known.items()}
            args = list(map(values.describe, call.args))
            found = Specialization(
                "rehearsal", kwargs, args, [*filter(None, (layer, marks))], call.origin
            )
            names = {call.kernel.partition(".")[0], *arguments.names_in(found)}
            if direct and not (is_own and self._script.needs_running(names)):
                return found
        marks[rehearsal.REPLAY] = repr((call.ordinal, compile_index))
        shown = {name: binding.shown(value) for name, value in call.kwargs.items()}
        return (
            Specialization("rehearsal", shown, [], [marks], call.origin)
            if is_own and not lost
            else None
        )

    def _stumble(self, error: BaseException) -> None:
        if self._first_stumble is None and error is not self._kernels_error:
            self._first_stumble = failures.finding_for(error, self._ledger)


class _Catcher:
    def __init__(self, call: Call, which: tuple[int, int]) -> None:
        self.director = Director(lambda _: None)
        self.found: kernels.FoundKernel | None = None
        self.error: BaseException | None = None
        self._wanted = (call.program.file, call.name, which[0])
        self._compile_index = which[1]

    def began(self, call: Invocation) -> None:
        self.director.note_news()
        if self._is_wanted(call):
            python_checks.start()

    def ended(self, call: Invocation, error: BaseException | None) -> None:
        self.director.note_news()
        if not self._is_wanted(call):
            return
        if error:
            self.error = error
            raise Curtain
        if self._compile_index < 0 and isinstance(call.result, tvm.tirx.PrimFunc):
            self._catch(call, call.result, jit.CompileOptions())

    def superseded(self, call: Invocation) -> None:
        pass

    def compiled(
        self, call: Invocation, func: Any, options: jit.CompileOptions, direct: bool
    ) -> None:
        if self._is_wanted(call) and call.compiles >= self._compile_index:
            self._catch(call, func, options)

    def _is_wanted(self, call: Invocation) -> bool:
        return (call.file, call.kernel, call.ordinal) == self._wanted and self.found is None

    def _catch(self, call: Invocation, func: Any, options: jit.CompileOptions) -> None:
        self.found = kernels.FoundKernel(func, call.kwargs, options=options)
        raise Curtain


def _identity(specialization: Specialization | None) -> object:
    """Equal for two calls that give one kernel, wherever and whenever they are made."""
    if specialization is None:
        return None
    replay = rehearsal.mark(specialization, rehearsal.REPLAY)
    options = replay.partition(",")[2] if replay else specialization.options
    return specialization.kwargs, specialization.args, options


def _layer(options: jit.CompileOptions, own_flags: list[str]) -> dict[str, str]:
    stated = {
        "target": units.canonical_target(options.target),
        "out_idx": options.out_idx,
        "pass_configs": pipeline.named(options.pass_configs),
        "compile_flags": [flag for flag in options.compile_flags if flag not in own_flags],
    }
    return {name: values.describe(value) for name, value in stated.items() if value or value == 0}


def _is_degenerate(given: list[Any]) -> bool:
    """Made-up counts are 0 or 1."""
    return any(number <= 1 for number in _numbers(given))


def _numbers(value: Any) -> Iterator[int]:
    if isinstance(value, torch.Tensor):
        yield from value.shape
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _numbers(item)
    elif type(value) is int:
        yield value
