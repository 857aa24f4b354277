"""Tells the daemon of a rehearsal's calls, each as a specialization that makes it again."""

import ast
import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from tld import _paths
from tld._protocol import fingerprints, values
from tld._protocol.model import Finding, Marks, ReplayPoint, Specialization
from tld._protocol.rehearsal import (
    AS_SCRIPT,
    ObservedCall,
    RehearsalGoal,
    Rehearse,
    Rehearsed,
    ScriptRun,
)
from tld._protocol.targets import TargetError
from tld._source.usage import is_test_code
from tld_compiler.frontends.interface import Send
from tld_compiler.frontends.tilelang.arguments.call_tracker import Invocation
from tld_compiler.frontends.tilelang.ir import units
from tld_compiler.frontends.tilelang.private import jit, pipeline
from tld_compiler.pretend_gpu import tensors
from tld_compiler.pretend_gpu.operators import tensors_in
from tld_compiler.serving import process
from tld_compiler.user_code import arguments, binding, failures
from tld_compiler.user_code.importing import statements
from tld_compiler.user_code.reads.input_log import InputLog
from tld_compiler.user_code.rehearsal import cases
from tld_compiler.user_code.rehearsal.cases import Case
from tld_compiler.user_code.rehearsal.stub import holds_stub
from tld_compiler.user_code.rehearsal.supervisor import Supervisor

MAX_PER_KERNEL = 16

_LOOKED_UP = re.compile(r'lookup\("([\w.]+):')
_real_path = cache(os.path.realpath)


class _Arguments(NamedTuple):
    """A call's, as they were when it began."""

    written: Specialization | None  # None if they cannot be written down
    shown: dict[str, str]
    digest: str
    marks: Marks
    case: str


class Reporter:
    def __init__(self, log: InputLog, job: Rehearse, send: Send) -> None:
        self.supervisor = Supervisor(self._stumble)
        self._log = log
        self._runs = job.runs  # that are not over
        self._files = {script_run.file for script_run in job.runs}
        # What is called while the tests are collected belongs to none of them.
        self._is_shared = job.runs[0].is_for_tests
        self._goal = RehearsalGoal("", {}) if self._is_shared else job.runs[0].goal
        self._fatal = job.runs[0].fatal
        self._send = send
        self._script = statements.Script(ast.parse(log.program.source), log.program.kernel_lines)
        self._test = AS_SCRIPT
        self._failures: dict[str, Finding] = {}
        self._at_import: list[Finding] = []
        self._kernels_error: BaseException | None = None
        self._arguments: dict[Invocation, _Arguments | None] = {}
        self._open: dict[Invocation, ObservedCall] = {}  # until a compile gives it options
        self._compiled: dict[Invocation, ObservedCall] = {}
        self._known: set[str] = set()
        self._told: Counter[tuple[object, ...]] = Counter()
        self._conclusive: Counter[str] = Counter()  # by kernel
        self._modules = 0

    def wants_script(self) -> bool:
        return not self._is_shared

    def test_files(self) -> list[str]:
        wanted = (e for e in self._runs if not e.goal or e.goal.kernels.keys() - {AS_SCRIPT})
        return list(dict.fromkeys(script_run.file for script_run in wanted))

    def go_through(self, found: list[Case], run: Callable[[Case], None]) -> None:
        """Each script_run has a fork of its own, so that none sees what another has run."""
        if not self._is_shared:
            self._run_cases(found, run)
        self._log.snapshot()
        while self._is_shared and self._runs:
            if status := process.in_fork(partial(self._do, self._runs[0], found, run)):
                process.die_as(status)
            self._runs = self._runs[1:]
            self._log.skip_forks_entries()

    def finish(self) -> None:
        for _ in self._runs:  # several are left only if pytest has stopped early
            self._report(is_over=True)

    def _do(self, script_run: ScriptRun, found: list[Case], run: Callable[[Case], None]) -> None:
        self._goal, self._fatal = script_run.goal, script_run.fatal
        self._log.program = self._log.program._replace(file=script_run.file)
        others = self._files - {script_run.file}
        of_file = [stumble for stumble in self._at_import if _files_of(stumble).isdisjoint(others)]
        self._failures = {AS_SCRIPT: of_file[0]} if of_file else {}
        real = _real_path(script_run.file)
        self._run_cases([case for case in found if _real_path(case.file) == real], run)
        self._report(is_over=True)

    def _run_cases(self, found: list[Case], run: Callable[[Case], None]) -> None:
        for case in cases.select_cases(found, self._goal, self._conclusive, self._fatal):
            self._test = case.test
            self.supervisor.begin_case(case.id, case.is_uncertain)
            tensors.forget_reads()
            self._report()
            run(case)

    def _report(self, is_over: bool = False) -> None:
        """Inputs are many, and mostly come with imports."""
        with_inputs = is_over or len(sys.modules) != self._modules
        self._modules = len(sys.modules)
        inputs = self._log.snapshot() if with_inputs else None
        self._send(Rehearsed(inputs, self._failures, self._test, is_over))

    def began(self, call: Invocation) -> None:
        self._log.take_pretence()
        if self._goal is None or self._goal.file == _real_path(call.file):
            self._arguments[call] = self._described(call)
            if seen := self._tell(call, self._specialization(call, call.direct, -1, {}), None):
                self._open[call] = seen
        if f"{call.file}:{call.kernel}" in self._fatal:
            raise RuntimeError(f"`{call.kernel}` crashes or hangs")

    def ended(self, call: Invocation, error: BaseException | None) -> None:
        self._kernels_error = error
        self._log.note_error(error)
        if self._log.take_pretence() and any(True for _ in tensors_in(call.kwargs)):
            call.direct = False  # it has read a tensor's data, which no description holds
        if seen := self._open.get(call):
            self.supervisor.note_news()
            self._send(self._counted(seen._replace(state=call.state, is_conclusive=bool(error))))

    def superseded(self, call: Invocation) -> None:
        if seen := self._open.pop(call, None):
            self._told[_quota(call, seen.specialization)] -= 1
            self._send(seen._replace(specialization=None, state="done"))

    def compiled(
        self, call: Invocation, func: Any, options: jit.CompileOptions, direct: bool
    ) -> None:
        if call not in self._arguments:
            return
        try:
            # A function that compiles its own kernel will state the options again.
            layer = {} if call.state == "running" else _layer(options, call.own_options)
            found = self._specialization(call, direct, call.compiles, layer)
        except (TargetError, values.Undescribable):
            found = None  # as for another vendor's GPU
        if seen := self._tell(call, found, self._open.pop(call, None), is_conclusive=True):
            self._compiled[call] = seen

    def marked(self, call: Invocation, observed: Marks) -> None:
        seen = self._compiled.get(call)
        if not seen or not (found := seen.specialization):
            return
        marks = found.marks._replace(
            sizes=found.marks.sizes or observed.sizes,
            untunable_scalar=found.marks.untunable_scalar or observed.untunable_scalar,
        )
        if marks != found.marks:
            self._compiled[call] = seen._replace(specialization=found._replace(marks=marks))
            self._send(self._compiled[call])

    def _tell(
        self,
        call: Invocation,
        found: Specialization | None,
        earlier: ObservedCall | None,
        is_conclusive: bool = False,
    ) -> ObservedCall | None:
        identity = repr((call.file, call.kernel, call.inner, call.state, _identity(found)))
        is_new = identity not in self._known
        if earlier is None:
            if not is_new or self._told[_quota(call, found)] >= self._limit(found):
                return None
            self._told[_quota(call, found)] += 1
            self.supervisor.note_news()
            self._report()
        self._known.add(identity)
        number = earlier.number if earlier else len(self._known)
        state = "done" if earlier else call.state
        seen = ObservedCall(number, call.file, call.kernel, found, state, is_conclusive)
        self._send(self._counted(seen))
        return seen

    def _counted(self, seen: ObservedCall) -> ObservedCall:
        found = seen.specialization
        if seen.is_conclusive and found and not found.marks.may_be_wrong:
            self._conclusive[seen.kernel] += 1
        return seen

    def _limit(self, found: Specialization | None) -> int:
        if self._goal is None:
            return MAX_PER_KERNEL
        is_one_of_several = found and found.marks.is_alternative
        return 2 * cases.ENOUGH if is_one_of_several else cases.ENOUGH

    def _described(self, call: Invocation) -> _Arguments | None:
        """None for a call that is not worth repeating."""
        known = {name: value for name, value in call.kwargs.items() if not holds_stub(value)}
        given, lost = [*call.args, *known.values()], len(known) < len(call.kwargs)
        if any(self.supervisor.guards) or holds_stub(given) or (lost and not given):
            return None
        marks = Marks(is_alternative=bool(self.supervisor.guards))
        if lost:  # as when a size comes out of a module that is not installed
            marks = marks._replace(guess=0)
        if self.supervisor.doubtful or (tensors.integers_were_read() and _is_degenerate(given)):
            marks = marks._replace(is_uncertain=True)
        written = None
        with contextlib.suppress(values.Undescribable):
            args, kwargs = values.describe_call(call.args, known)
            written = Specialization("rehearsal", kwargs, args)
        if written and self._needs_running(call, written):
            written = None
        shown = {name: binding.shown(value) for name, value in call.kwargs.items()}
        return _Arguments(written, shown, digest_of(call), marks, self.supervisor.case)

    def _needs_running(self, call: Invocation, written: Specialization) -> bool:
        """Whether an import of the kernel's file lacks something that the call rests on."""
        if call.file == self._log.program.file:
            names = {call.kernel.partition(".")[0], *arguments.names_in(written)}
            if self._script.needs_running(names):
                return True
        modules = _LOOKED_UP.findall(" ".join([*written.args, *written.kwargs.values()]))
        files = {getattr(sys.modules.get(module), "__file__", None) for module in modules}
        return any(
            file == self._log.program.file or is_test_code(file, self._log.program.file)
            for file in filter(None, files - {call.file})
        )

    def _specialization(
        self, call: Invocation, direct: bool, compile_index: int, layer: dict[str, str]
    ) -> Specialization | None:
        if (given := self._arguments[call]) is None:
            return None
        if direct and given.written:
            options = [layer] if layer else []
            return given.written._replace(options=options, args_at=call.origin, marks=given.marks)
        if given.marks.guess is not None:
            return None
        point = ReplayPoint(call.file, given.case, given.digest, compile_index)
        marks = given.marks._replace(replay=point)
        return Specialization("rehearsal", given.shown, args_at=call.origin, marks=marks)

    def _stumble(self, error: BaseException) -> None:
        self._log.note_error(error)
        is_collecting = self._is_shared and self._test == AS_SCRIPT
        if error is not self._kernels_error and (is_collecting or self._test not in self._failures):
            finding = _in_project(failures.finding_for(error, self._log))
            self._failures.setdefault(self._test, finding)
            if is_collecting:
                self._at_import.append(finding)


def digest_of(call: Invocation) -> str:
    """The same for the same call in another run, even where its arguments cannot be written."""
    return fingerprints.key_of(call.inner, _sketch([call.args, call.kwargs], depth=4))


def _sketch(value: Any, depth: int) -> str:
    with contextlib.suppress(values.Undescribable):
        return values.describe(value)
    if isinstance(value, list | tuple | dict):
        parts = list(value.values() if isinstance(value, dict) else value)
    elif code := getattr(value, "__code__", None):
        parts = [code.co_qualname, getattr(value, "__defaults__", None)]
    else:
        parts = list(getattr(value, "__dict__", {}).values())
    inside = [_sketch(part, depth - 1) for part in parts] if depth else []
    return f"{type(value).__name__}({', '.join(inside)})"


def _in_project(finding: Finding) -> Finding:
    """On the innermost line that is not pytest's or another installed package's."""
    places = [finding.position, *(remark.position for remark in finding.related)]
    own = (place for place in places if place and not _paths.is_installed(place.file))
    return finding._replace(position=next(own, finding.position))


def _files_of(finding: Finding) -> set[str]:
    places = [finding.position, *(remark.position for remark in finding.related)]
    return {place.file for place in places if place}


def _quota(call: Invocation, found: Specialization | None) -> tuple[object, ...]:
    """Calls that may come to nothing must not crowd out the others."""
    kind = found and (found.marks.is_uncertain, found.marks.guess, found.marks.is_alternative)
    return call.file, call.kernel, call.inner, kind


def _identity(specialization: Specialization | None) -> object:
    """Equal for two calls that give one kernel, wherever and whenever they are made."""
    if specialization is None:
        return None
    if point := specialization.marks.replay:
        return point.arguments, point.compile_index, specialization.marks.may_be_wrong
    return specialization.kwargs, specialization.args, specialization.options, specialization.marks


def _layer(options: jit.CompileOptions, own: jit.CompileOptions) -> dict[str, str]:
    """What a compile has been given beyond the options of the kernel's own decorator."""
    own_configs = pipeline.named(own.pass_configs)
    stated = {
        "target": None if options.target is own.target else units.canonical_target(options.target),
        "out_idx": None if options.out_idx == own.out_idx else options.out_idx,
        "pass_configs": {
            name: value
            for name, value in pipeline.named(options.pass_configs).items()
            if name not in own_configs or own_configs[name] != value
        },
        "compile_flags": [flag for flag in options.compile_flags if flag not in own.compile_flags],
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
