"""Defines the `Rehearse` job and its answers."""

from typing import Literal, NamedTuple

from tld._protocol.jobs import Inputs, Program
from tld._protocol.model import Finding, Specialization
from tld._protocol.wire import message

AS_SCRIPT = ""  # takes the place of a test's name, and means the file's top level

CallState = Literal["running", "done", "failed"]


class RehearsalGoal(NamedTuple):
    """Limits a rehearsal to finding calls of some kernels of one file."""

    file: str
    kernels: dict[str, list[str]]  # by test name or `AS_SCRIPT`: the kernels that it may call


class ScriptRun(NamedTuple):
    """Asks for one file to be rehearsed: its top level, its tests or both."""

    file: str
    goal: RehearsalGoal | None = None
    fatal: list[str] = []  # `file:kernel` or a test that ended an earlier attempt; it is not run
    # If set, every case runs, and up to this many calls of each kernel are reported. There is then
    # no goal. Otherwise a few cases and calls are taken.
    most_calls: int = 0
    skips_top_level: bool = False  # for a run that has no goal to say so

    @property
    def is_for_tests(self) -> bool:
        """Returns whether only tests run. Such runs can share one collection by pytest."""
        return AS_SCRIPT not in self.goal.kernels if self.goal else self.skips_top_level


@message
class Rehearse(NamedTuple):
    """Asks a worker to rehearse files, in order.

    The worker sends an `ObservedCall` as each kernel call begins or changes, and `Rehearsed` in
    between.
    """

    program: Program  # of the first run
    runs: list[ScriptRun]


@message
class RehearsalStarted(NamedTuple):
    """Opens the job's answers. A second one means that the job has been restarted."""


@message
class ObservedCall(NamedTuple):
    """Reports a call of a kernel, and replaces any earlier report with the same number."""

    number: int
    file: str
    kernel: str
    specialization: Specialization | None  # None if the call cannot be repeated
    state: CallState
    is_conclusive: bool = False  # it was compiled, or failed by itself
    interface: str = (
        ""  # if it was launched: the `Elaborated.interface` that it was checked against
    )


@message
class Rehearsed(NamedTuple):
    """Reports the state of a script run. It is sent often, since user code may end the worker."""

    inputs: Inputs | None = None  # None if they are unchanged since the last report
    failures: dict[str, Finding] = {}  # the first failure outside a kernel, of each test
    test: str = AS_SCRIPT  # the test that is running
    is_over: bool = False  # what follows is about the next run
    cut_short: dict[str, Finding] = {}  # where each test was stopped that did too much work
