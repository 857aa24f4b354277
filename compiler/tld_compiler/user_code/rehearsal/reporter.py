"""Does the `Rehearse` job: sends the daemon each distinct call of a kernel.

User code may end the worker at any moment, so a call is sent as soon as it begins, and again under
the same number whenever more is known of it.
"""

import operator
from collections import Counter

from tld._protocol import values
from tld._protocol.model import Finding, Marks, Specialization
from tld._protocol.rehearsal import ObservedCall, RehearsalStarted, Rehearse
from tld._protocol.targets import TargetError
from tld_compiler import pretend_gpu
from tld_compiler.frontends.interface import Send
from tld_compiler.user_code.reads.input_log import InputLog
from tld_compiler.user_code.rehearsal import cases, script
from tld_compiler.user_code.rehearsal.calls import CallListener, Compile, KernelCall, MakeTracker
from tld_compiler.user_code.rehearsal.runner import ScriptRunner
from tld_compiler.user_code.rehearsal.specializations import (
    NO_COMPILE,
    ArgumentCapturer,
    CapturedArguments,
)

MAX_PER_KERNEL = 16


def rehearse(log: InputLog, job: Rehearse, send: Send, make_tracker: MakeTracker) -> None:
    """Rehearses each of the job's files, and sends all of the job's answers."""
    send(RehearsalStarted())
    runner = ScriptRunner(log, job, send)
    runner.supervisor.tracker = make_tracker(runner.supervisor, _Reporter(log, runner, send))
    script.run(log, runner.supervisor, runner)
    runner.finish()


class _Reporter(CallListener):
    """Sends an `ObservedCall` for each call that is new and within its kernel's quota."""

    def __init__(self, log: InputLog, runner: ScriptRunner, send: Send) -> None:
        self._log = log
        self._runner = runner
        self._send = send
        self._capturer = ArgumentCapturer(log, runner.supervisor)
        self._arguments: dict[KernelCall, CapturedArguments | None] = {}
        # The last report of each call, before and after a compile has given it options
        self._uncompiled: dict[KernelCall, ObservedCall] = {}
        self._compiled: dict[KernelCall, ObservedCall] = {}
        self._unreported: dict[KernelCall, Specialization] = {}  # repeated, or over the quota
        # By specialization: the reports of its smallest and its largest launch so far
        self._extremes: dict[str, dict[str, ObservedCall]] = {}
        self._faults: set[tuple[object, ...]] = set()
        self._identities: set[str] = set()
        self._quota_used: Counter[tuple[object, ...]] = Counter()

    def began(self, call: KernelCall) -> None:
        self._log.take_pretence()
        if self._runner.wants_kernels_of(call.file):
            captured = self._arguments[call] = self._capturer.capture(call)
            found = captured and captured.specialization(call, call.is_direct, NO_COMPILE, {})
            if report := self._report(call, found, earlier=None):
                self._uncompiled[call] = report
        if self._runner.is_fatal(f"{call.file}:{call.kernel}"):
            raise RuntimeError(f"`{call.kernel}` crashes or hangs")

    def ended(self, call: KernelCall, error: BaseException | None) -> None:
        self._runner.kernel_error = error
        self._log.note_error(error)
        if self._log.take_pretence() and list(pretend_gpu.tensors_in(call.kwargs)):
            call.is_direct = False  # it has read a tensor's data, which no description holds
        if report := self._uncompiled.get(call):
            self._runner.supervisor.note_progress()
            self._count_and_send(report._replace(state=call.state, is_conclusive=bool(error)))

    def superseded(self, call: KernelCall) -> None:
        if report := self._uncompiled.pop(call, None):
            self._quota_used[_quota_of(call, report.specialization)] -= 1
            self._send(report._replace(specialization=None, state="done"))

    def compiled(self, call: KernelCall, compile: Compile) -> None:
        if call not in self._arguments:
            return
        captured = self._arguments[call]
        try:
            found = captured and captured.specialization(
                call, compile.is_direct, call.compiles, compile.describe_options()
            )
        except (TargetError, values.Undescribable):
            found = None  # as for another vendor's GPU
        earlier = self._uncompiled.pop(call, None)
        if report := self._report(call, found, earlier, is_conclusive=True):
            self._compiled[call] = report
        elif found:
            self._unreported[call] = found

    def marked(self, call: KernelCall, marks: Marks) -> None:
        if self._runner.most_calls and marks.sizes:
            self._report_if_extreme(call, marks)
        report = self._compiled.get(call)
        if not report or not (found := report.specialization):
            return
        first_launch = found.marks if found.marks.sizes or found.marks.integers else marks
        merged = found.marks._replace(
            sizes=first_launch.sizes,
            integers=first_launch.integers,
            random_trip_counts=found.marks.random_trip_counts or marks.random_trip_counts,
            untunable_scalar=found.marks.untunable_scalar or marks.untunable_scalar,
        )
        if merged != found.marks:
            self._compiled[call] = report._replace(specialization=found._replace(marks=merged))
            self._send(self._compiled[call])

    def launched(self, call: KernelCall, interface: str) -> None:
        if (report := self._compiled.get(call)) and not report.interface:
            self._compiled[call] = report._replace(interface=interface)
            self._send(self._compiled[call])

    def faulted(self, call: KernelCall, finding: Finding) -> None:
        """Adds a fault to its call's report, once for each line. No quota holds one back."""
        reports = self._compiled if call in self._compiled else self._uncompiled
        report = reports.get(call)
        found = report.specialization if report else self._unreported.get(call)
        identity = (call.file, call.kernel, finding.code, finding.position)
        if not found or found.marks.may_be_wrong or identity in self._faults:
            return
        self._faults.add(identity)
        if report is None:
            self._identities.add(repr(identity))
            report = ObservedCall(len(self._identities), call.file, call.kernel, None, "done", True)
            reports = self._compiled
        marks = found.marks._replace(faults=[*found.marks.faults, finding])
        reports[call] = report._replace(specialization=found._replace(marks=marks))
        self._send(reports[call])

    def _report_if_extreme(self, call: KernelCall, launch: Marks) -> None:
        """Reports a launch that is smaller or larger than all before it of its specialization."""
        report, supervisor = self._compiled.get(call), self._runner.supervisor
        found = report.specialization if report else self._unreported.get(call)
        if not found or found.marks.may_be_wrong or supervisor.may_fail or supervisor.is_uncertain:
            return
        bare = found._replace(marks=Marks(replay=found.marks.replay))
        key = repr((call.file, call.kernel, call.inner, _identity(bare)))
        marks = found.marks._replace(sizes=launch.sizes, integers=launch.integers, faults=[])
        latest = ObservedCall(0, call.file, call.kernel, found._replace(marks=marks), "done", True)
        if key not in self._extremes:
            if report:  # which carries the first launch. Otherwise the call is over the quota.
                self._extremes[key] = {"smallest": latest, "largest": latest}
            return
        for end, is_beyond in (("smallest", operator.lt), ("largest", operator.gt)):
            held = self._extremes[key][end]
            if held.specialization and is_beyond(marks.volume, held.specialization.marks.volume):
                self._identities.add(f"{end} launch of {key}")
                self._extremes[key][end] = latest._replace(
                    number=held.number or len(self._identities)
                )
                self._send(self._extremes[key][end])

    def _report(
        self,
        call: KernelCall,
        found: Specialization | None,
        earlier: ObservedCall | None,
        is_conclusive: bool = False,
    ) -> ObservedCall | None:
        """Sends a report that replaces `earlier`, or a new one. Returns None if none is due."""
        identity = repr((call.file, call.kernel, call.inner, call.state, _identity(found)))
        if earlier is None:
            quota = _quota_of(call, found)
            if identity in self._identities or self._quota_used[quota] >= self._quota_size(found):
                return None
            self._quota_used[quota] += 1
            self._runner.supervisor.note_progress()
            self._runner.send_state()
        self._identities.add(identity)
        number = earlier.number if earlier else len(self._identities)
        state = "done" if earlier else call.state
        report = ObservedCall(number, call.file, call.kernel, found, state, is_conclusive)
        self._count_and_send(report)
        return report

    def _count_and_send(self, report: ObservedCall) -> None:
        found = report.specialization
        if report.is_conclusive and found and not found.marks.may_be_wrong:
            self._runner.conclusive_calls[report.kernel] += 1
        self._send(report)

    def _quota_size(self, found: Specialization | None) -> int:
        if self._runner.most_calls and not (found and found.marks.may_be_wrong):
            return self._runner.most_calls
        if self._runner.goal is None:
            return MAX_PER_KERNEL
        return 2 * cases.ENOUGH if found and found.marks.is_alternative else cases.ENOUGH


def _quota_of(call: KernelCall, found: Specialization | None) -> tuple[object, ...]:
    """Returns the quota that a call counts against. Unsure calls must not crowd out sure ones."""
    kind = found and (found.marks.is_uncertain, found.marks.guess, found.marks.is_alternative)
    return call.file, call.kernel, call.inner, kind


def _identity(specialization: Specialization | None) -> object:
    """Returns a value that is equal for two calls that give one kernel, wherever they are made."""
    if specialization is None:
        return None
    if point := specialization.marks.replay:
        return point.arguments, point.compile_index, specialization.marks.may_be_wrong
    return specialization.kwargs, specialization.args, specialization.options, specialization.marks
