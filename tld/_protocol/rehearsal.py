"""Defines the `Rehearse` job, and the marks on specializations that nobody stated.

A mark is a layer of a specialization's options, so it is sent and stored with them.
"""

import ast
from typing import Literal, NamedTuple

from tld._protocol.jobs import Inputs, Program
from tld._protocol.model import Finding, Specialization
from tld._protocol.wire import message

# The arguments cannot be written down, so elaboration runs the file up to this call again.
# The value is the repr of a `ReplayPoint`. The file to run is the one that made the call.
REPLAY = "replay"
# The worker chooses the arguments. The value says which of its guesses to make.
GUESS = "guess"
# The program tries several of these, so one that fails is at fault only if all do.
ALTERNATIVE = "alternative"
# The arguments may not be the program's real ones. A failure is never the user's error.
UNCERTAIN = "doubtful"
# The dynamic sizes and integer scalars of the kernel's first launch, as the repr of a dict.
SIZES = "sizes"
# The program tunes the kernel, but has no value for the scalar parameter of this name.
UNTUNABLE = "untunable"
MARKS = (REPLAY, GUESS, ALTERNATIVE, UNCERTAIN, SIZES, UNTUNABLE)

AS_SCRIPT = ""  # takes the place of a test's name, and means the file's top level

CallState = Literal["running", "done", "failed"]


class ReplayPoint(NamedTuple):
    """Identifies the kernel call at which a replay of a script stops."""

    file: str  # the file that defines the kernel
    test: str  # pytest's id of the case that makes the call, if one does
    arguments: str  # a digest of the call's arguments
    compile_index: int  # which compile in that call, or -1 for none


def is_uncertain(specialization: Specialization) -> bool:
    """Returns whether the arguments may be wrong, in which case a failure is not the user's."""
    return any(mark(specialization, name) is not None for name in (GUESS, UNCERTAIN))


def replay_point_of(specialization: Specialization) -> ReplayPoint | None:
    """Returns the call to replay, or None if the arguments could be written down."""
    text = mark(specialization, REPLAY)
    return ReplayPoint(*ast.literal_eval(text)) if text else None


def sizes_of(specialization: Specialization) -> dict[str, int]:
    """Returns the dynamic sizes and integer scalars of the kernel's first launch, by name."""
    return dict(ast.literal_eval(mark(specialization, SIZES) or "{}"))


def mark(specialization: Specialization, name: str) -> str | None:
    """Returns the value of a mark, or None if the specialization does not have it."""
    return next((layer[name] for layer in specialization.options if name in layer), None)


class RehearsalGoal(NamedTuple):
    """Limits a rehearsal to finding calls of some kernels of one file."""

    file: str
    kernels: dict[str, list[str]]  # by test name or `AS_SCRIPT`: the kernels that it may call


class ScriptRun(NamedTuple):
    """Asks for one file to be rehearsed: its top level, its tests or both."""

    file: str
    goal: RehearsalGoal | None = None
    fatal: list[str] = []  # `file:kernel` or a test that ended an earlier attempt; it is not run

    @property
    def is_for_tests(self) -> bool:
        """Returns whether only tests run. Such runs can share one collection by pytest."""
        return self.goal is not None and AS_SCRIPT not in self.goal.kernels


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


@message
class Rehearsed(NamedTuple):
    """Reports the state of a script run. It is sent often, since user code may end the worker."""

    inputs: Inputs | None = None  # None if they are unchanged since the last report
    failures: dict[str, Finding] = {}  # the first failure outside a kernel, of each test
    test: str = AS_SCRIPT  # the test that is running
    is_over: bool = False  # what follows is about the next run
