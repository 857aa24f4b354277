"""The `Rehearse` job, and the marks on specializations that nobody stated.

A mark is a layer of a specialization's options, so it travels and is remembered with them.
"""

import ast
from typing import Literal, NamedTuple

from tld._protocol.jobs import Inputs, Program
from tld._protocol.model import Finding, Specialization
from tld._protocol.wire import message

# The arguments cannot be written down, so elaboration runs the file up to this call again.
# The value is the repr of a `Cue`, and the file to run is that of the specialization's origin.
REPLAY = "replay"
# The worker chooses the arguments. The value says which of its guesses to make.
GUESS = "guess"
# The program tries several of these, so one that fails is at fault only if all do.
ALTERNATIVE = "alternative"
# The arguments may not be the program's real ones. A failure is never the user's error.
DOUBTFUL = "doubtful"
# The dynamic sizes and integer scalars of the kernel's first launch, as the repr of a dict.
SIZES = "sizes"
# The program tunes the kernel, but has no value for the scalar parameter of this name.
UNTUNABLE = "untunable"
MARKS = (REPLAY, GUESS, ALTERNATIVE, DOUBTFUL, SIZES, UNTUNABLE)

AS_SCRIPT = ""  # stands where a test's name does, for the file's top level

CallState = Literal["running", "done", "failed"]


class Cue(NamedTuple):
    """Which call a replay waits for."""

    file: str  # the kernel's
    test: str  # pytest's id of the case that makes the call, if one does
    arguments: str  # a digest
    compile_index: int  # which compile in that call, or -1 for none


def is_doubtful(specialization: Specialization) -> bool:
    """Whether the arguments may be wrong, so that a failure is not the user's."""
    return any(mark(specialization, name) is not None for name in (GUESS, DOUBTFUL))


def cue_of(specialization: Specialization) -> Cue | None:
    text = mark(specialization, REPLAY)
    return Cue(*ast.literal_eval(text)) if text else None


def sizes_of(specialization: Specialization) -> dict[str, int]:
    return dict(ast.literal_eval(mark(specialization, SIZES) or "{}"))


def mark(specialization: Specialization, name: str) -> str | None:
    return next((layer[name] for layer in specialization.options if name in layer), None)


class Aims(NamedTuple):
    """What a rehearsal is for, if not for all that the file calls."""

    file: str
    kernels: dict[str, list[str]]  # a test's name, or `AS_SCRIPT`: those that it may reach


class Errand(NamedTuple):
    """One file to run."""

    file: str
    aims: Aims | None = None
    fatal: list[str] = []  # `file:kernel` or a test that ended an earlier attempt; it is not run

    @property
    def is_for_tests(self) -> bool:
        """Such errands can share one collection by pytest, and so one import of a library."""
        return self.aims is not None and AS_SCRIPT not in self.aims.kernels


@message
class Rehearse(NamedTuple):
    """Each errand is answered by a `Seen` as each call begins and goes on, and by `Rehearsed`."""

    program: Program  # of the first errand
    errands: list[Errand]


@message
class RehearsalStarted(NamedTuple):
    """The job's first answer. If it comes again, the job has been started again."""


@message
class Seen(NamedTuple):
    """A call of a kernel. It replaces an earlier one with the same number."""

    number: int
    file: str
    kernel: str
    specialization: Specialization | None  # None if the call cannot be repeated
    state: CallState
    is_conclusive: bool = False  # it was compiled, or failed by itself


@message
class Rehearsed(NamedTuple):
    """Sent whenever there is news, because the user's code may end the worker at any time."""

    inputs: Inputs | None = None  # None if they are as they were
    stumbles: dict[str, Finding] = {}  # the first failure outside a kernel, of each test
    test: str = AS_SCRIPT  # the one that is running
    is_over: bool = False  # what follows is about the next errand
