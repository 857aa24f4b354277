"""Works through the script runs of a `Rehearse` job, and reports their inputs and failures."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache, partial

from tld import _paths
from tld._protocol.model import Finding, Position
from tld._protocol.rehearsal import AS_SCRIPT, RehearsalGoal, Rehearse, Rehearsed, ScriptRun
from tld_compiler import pretend_gpu
from tld_compiler.frontends.interface import Send
from tld_compiler.serving import process
from tld_compiler.user_code import failures
from tld_compiler.user_code.reads.input_log import InputLog
from tld_compiler.user_code.rehearsal.cases import Case, every_case, select_cases
from tld_compiler.user_code.rehearsal.supervisor import StopRehearsal, Supervisor

_real_path = cache(os.path.realpath)


class ScriptRunner:
    """The `RunPlan` of a `Rehearse` job.

    A job has either one run that includes the file's top level, or several runs of tests alone.
    The latter share one collection by pytest, and then each goes on in a fork of its own.
    """

    def __init__(self, log: InputLog, job: Rehearse, send: Send) -> None:
        first = job.runs[0]
        self.supervisor = Supervisor(self._note_failure)
        # What is called during a shared collection belongs to no run, so no kernel is wanted yet.
        self.goal = RehearsalGoal("", {}) if first.is_for_tests else first.goal
        self.most_calls = first.most_calls
        self.conclusive_calls: Counter[str] = Counter()  # by kernel
        self.kernel_error: BaseException | None = None  # is reported with its call, and not here
        self._log = log
        self._send = send
        self._shares_collection = first.is_for_tests
        self._unfinished = job.runs
        self._files = {run.file for run in job.runs}
        self._fatal = first.fatal
        self._test = AS_SCRIPT
        self._failures: dict[str, Finding] = {}
        self._cut_short: dict[str, Finding] = {}
        self._collection_failures: list[Finding] = []
        self._module_count = 0

    def wants_script(self) -> bool:
        return not self._shares_collection

    def test_files(self) -> list[str]:
        with_tests = (
            run for run in self._unfinished if not run.goal or run.goal.kernels.keys() - {AS_SCRIPT}
        )
        return list(dict.fromkeys(run.file for run in with_tests))

    def run_cases(self, cases: list[Case], run_case: Callable[[Case], None]) -> None:
        if not self._shares_collection:
            self._run_selected(cases, run_case)
        self._log.snapshot()  # a fork cannot tell what native code has read before it
        while self._shares_collection and self._unfinished:
            current, *later = self._unfinished
            if status := process.in_fork(partial(self._run_in_fork, current, cases, run_case)):
                process.die_as(status)
            self._unfinished = later
            self._log.skip_forks_entries()

    def wants_kernels_of(self, file: str) -> bool:
        return self.goal is None or self.goal.file == _real_path(file)

    def is_fatal(self, address: str) -> bool:
        """Returns whether the kernel at `file:kernel` has ended an earlier attempt."""
        return address in self._fatal

    def send_state(self, is_over: bool = False) -> None:
        """Sends `Rehearsed`. Its inputs are long, and so are sent only after new imports."""
        with_inputs = is_over or len(sys.modules) != self._module_count
        self._module_count = len(sys.modules)
        inputs = self._log.snapshot() if with_inputs else None
        self._send(Rehearsed(inputs, self._failures, self._test, is_over, self._cut_short))

    def finish(self) -> None:
        """Ends each run that is not over yet. There are several only if pytest stopped early."""
        for _ in self._unfinished:
            self.send_state(is_over=True)

    def _run_in_fork(
        self, run: ScriptRun, cases: list[Case], run_case: Callable[[Case], None]
    ) -> None:
        self.goal, self.most_calls, self._fatal = run.goal, run.most_calls, run.fatal
        self._log.program = self._log.program._replace(file=run.file)
        other_files = self._files - {run.file}
        own_failures = [
            failure
            for failure in self._collection_failures
            if other_files.isdisjoint(place.file for place in _positions_in(failure))
        ]
        self._failures = {AS_SCRIPT: own_failures[0]} if own_failures else {}
        file = _real_path(run.file)
        self._run_selected([case for case in cases if _real_path(case.file) == file], run_case)
        self.send_state(is_over=True)

    def _run_selected(self, cases: list[Case], run_case: Callable[[Case], None]) -> None:
        if self.most_calls:
            selected = every_case(cases, self._fatal)
        else:
            selected = select_cases(cases, self.goal, self.conclusive_calls, self._fatal)
        for case in selected:
            self._test = case.test
            self.supervisor.begin_case(case.id, case.is_uncertain)
            pretend_gpu.forget_reads()
            self.send_state()
            run_case(case)

    def _note_failure(self, error: BaseException) -> None:
        """Keeps the first failure of each test, and every failure of a shared collection."""
        self._log.note_error(error)
        if isinstance(error, StopRehearsal) and not self.supervisor.is_uncertain:
            self._cut_short[self._test] = _on_project_line(failures.finding_for(error, self._log))
        is_collecting = self._shares_collection and self._test == AS_SCRIPT
        if error is not self.kernel_error and (is_collecting or self._test not in self._failures):
            finding = _on_project_line(failures.finding_for(error, self._log))
            self._failures.setdefault(self._test, finding)
            if is_collecting:
                self._collection_failures.append(finding)


def _on_project_line(finding: Finding) -> Finding:
    """Moves a finding to its innermost line that is not in pytest or another installed package."""
    own = (place for place in _positions_in(finding) if not _paths.is_installed(place.file))
    return finding._replace(position=next(own, finding.position))


def _positions_in(finding: Finding) -> list[Position]:
    return list(filter(None, [finding.position, *(site.position for site in finding.related)]))
