"""Decides, for rewritten code, which failures to skip and when to give up on slow code.

Budgets count work and not time, so the speed of the machine changes no result. An operation of
torch counts wherever it is, and a trip of a loop only in scripts and tests. Nothing counts while a
module is imported or a kernel's own Python runs.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from tld._protocol.model import Finding
from tld._protocol.rehearsal import AS_SCRIPT
from tld_compiler import pretend_gpu
from tld_compiler.serving import process
from tld_compiler.user_code.rehearsal.stub import Stub

_OPERATION = 100  # the cost of one of torch's operations, where a trip of a loop costs 1
# The work that each of these may do without calling a new kernel
_FOR_LOOP_BUDGET = 500 * _OPERATION
_WHILE_LOOP_BUDGET = 2_000 * _OPERATION
_STATEMENT_BUDGET = 5_000 * _OPERATION
# A statement that has done less than this itself is not the slow one. It is spared, up to a limit.
_OWN_WORK, _SPARED_BUDGET = 1_000 * _OPERATION, 20_000 * _OPERATION
# The work that a script or a test case may do after it has first called one of its kernels
_CASE_BUDGET = 100_000 * _OPERATION


class StopRehearsal(BaseException):
    """Ends the script or the test that is running."""


class AbandonStatement(BaseException):
    """Ends a statement of a script or a test, along with any library code that it has called."""


class Tracker(Protocol):
    """The part of `calls.CallTracker` that the supervisor and rewritten code use."""

    @property
    def is_building(self) -> bool: ...

    def note_fault(self, finding: Finding) -> None: ...

    def kernel_body(
        self, file: str, qualname: str, args: list[Any], kwargs: dict[str, Any]
    ) -> contextlib.AbstractContextManager[Any]: ...


class Supervisor:
    """Holds the state of the script or test case that is running."""

    tracker: Tracker  # is set before any user code runs
    # Rewritten code gets these from here, since the user's own names may hide any others.
    Failure = BaseException
    stub = Stub

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        self.on_failure = on_failure
        self.imports_running = 0
        self.failed_check: type[BaseException] | None = None  # what `pytest.fail` raises
        self._catching_blocks: list[bool] = []  # for each that is running: whether it must fail
        self.begin_case(AS_SCRIPT, is_uncertain=False)

    def begin_case(self, case: str, is_uncertain: bool) -> None:
        """Starts the script or a test case, with fresh budgets and a fresh time limit."""
        process.restart_clock()
        self.case = case
        self.is_uncertain = is_uncertain  # a real run might not have come this way
        self.has_compiled = False
        self._kernels: set[tuple[str, str]] = set()  # that the case has called
        self._work = 0
        self._work_at_new_kernel = 0  # when the last of those was added
        self._work_at_statement = 0  # when a statement of a script or a test last began
        self._work_at_progress = 0  # when a new kernel was last called
        self._work_at_reset = 0  # then, or when a statement was last abandoned

    @property
    def may_fail(self) -> bool:
        """Whether the user's code is inside a block that catches failures."""
        return bool(self._catching_blocks)

    @property
    def must_fail(self) -> bool:
        """Whether the user's code is inside a block such as `pytest.raises`."""
        return any(self._catching_blocks)

    def note_progress(self) -> None:
        """Renews the budgets of loops and statements, since a new kernel has been called."""
        self._work_at_progress = self._work_at_reset = self._work

    def note_kernel(self, file: str, kernel: str) -> None:
        """Renews all budgets if the case calls a kernel for the first time, wanted or not."""
        if (file, kernel) not in self._kernels:
            self._kernels.add((file, kernel))
            self._work_at_new_kernel = self._work
            self.note_progress()

    def note_fault(self, finding: Finding) -> None:
        """Reports a mistake in a call, unless it is expected or a real run might not make it."""
        if not (self.may_fail or self.is_uncertain):
            self.tracker.note_fault(finding)

    def count_operation(self) -> None:
        """Counts one of torch's operations, and abandons a statement that is over budget."""
        if self._is_counting():
            self._work += _OPERATION
            is_slow = self._work - self._work_at_statement > _OWN_WORK
            self._check_budget(
                _STATEMENT_BUDGET if is_slow else _SPARED_BUDGET, self._work_at_reset
            )

    # Rewritten code calls the public methods below.

    def begin_statement(self) -> None:
        self._work_at_statement = self._work

    def should_skip_failure(self, is_check: bool, in_library: bool) -> bool:
        """Returns whether to go on after the exception that is being handled.

        `is_check` is true if the statement that failed is an `assert` or a `raise`.
        """
        error = sys.exception()
        assert error is not None
        # Scripts give a verdict on their results with `sys.exit(1)`, and tests with `pytest.fail`.
        is_verdict = type(error) is self.failed_check or (
            isinstance(error, SystemExit) and bool(error.code) and self.has_compiled
        )
        if isinstance(error, AbandonStatement) and not in_library:
            self._work_at_reset = self._work
        elif (
            self.may_fail
            or self.tracker.is_building
            or not (isinstance(error, Exception) or is_verdict)
        ):
            return False
        pretend_gpu.forget_unwritten()  # the statement may have been about to write them
        # After a compile, a test's check is about made-up results. Any other is about arguments.
        if (is_check or is_verdict) and (in_library or not self.has_compiled):
            self.is_uncertain = True
        self.on_failure(error)
        return True

    @contextlib.contextmanager
    def catching(self, must_fail: bool = False) -> Iterator[None]:
        """Brackets a block whose failures the user's code catches, so that none is skipped."""
        self._catching_blocks.append(must_fail)
        try:
            yield
        finally:
            self._catching_blocks.pop()

    def count_for_loop(self, items: Iterable[Any]) -> Iterable[Any]:
        """Returns the items of a `for` loop, which is abandoned if it runs out of budget."""
        return self._counted(items) if self._is_counting() else items

    def count_while_trip(self) -> bool:
        """Counts a trip of a `while` loop. Returns True, so as to precede the loop's own test."""
        if self._is_counting():
            self._work += 1
            self._check_budget(_WHILE_LOOP_BUDGET, since=self._work_at_reset)
        return True

    def after_failed_update(self, variables: dict[str, Any], name: str) -> Any:
        """Returns what `x` holds after `x = f(x)` fails. A tensor is kept, for its shape."""
        value = variables.get(name)
        if isinstance(value, Stub) or not hasattr(value, "stride"):
            return Stub(name)
        self.is_uncertain = True
        return value

    @staticmethod
    def after_unfinished_loop(variables: dict[str, Any], name: str) -> Any:
        """Returns what a loop's variable holds once it is left. A partial result is dropped."""
        value = variables.get(name)
        is_data = isinstance(value, int | float | str | list | tuple | dict | set)
        return Stub(name) if is_data or name not in variables else value

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        work_at_start = work_at_last_trip = self._work
        for item in items:
            if self._work_at_progress <= work_at_last_trip:  # the last trip called no new kernel
                since = max(work_at_start, self._work_at_progress)
                self._check_budget(_FOR_LOOP_BUDGET, since)
            work_at_last_trip = self._work
            self._work += 1
            yield item

    def _is_counting(self) -> bool:
        return not (self.imports_running or self.tracker.is_building)

    def _check_budget(self, budget: int, since: int) -> None:
        if self._work - self._work_at_new_kernel > _CASE_BUDGET:
            raise StopRehearsal("it does more work than a rehearsal has room for")
        if self._work - since > budget:
            raise AbandonStatement("it does much work and calls no new kernel, so tld has left it")
