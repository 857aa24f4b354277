"""The `Rehearse` job, and the marks on specializations that nobody stated.

A mark is a layer of a specialization's options, so it travels and is remembered with them.
"""

from typing import Literal, NamedTuple

from tld._protocol.jobs import Inputs, Program
from tld._protocol.model import Finding, Specialization
from tld._protocol.wire import message

# The arguments cannot be written down, so elaboration runs the file up to this call again.
# The value is a pair: which call of the kernel, and which compile in that call (-1 for none).
REPLAY = "replay"
# The worker chooses the arguments. The value says which of its guesses to make.
GUESS = "guess"
# The program tries several of these, so one that fails is at fault only if all do.
ALTERNATIVE = "alternative"
# The arguments may not be the program's real ones. A failure is never the user's error.
DOUBTFUL = "doubtful"
MARKS = (REPLAY, GUESS, ALTERNATIVE, DOUBTFUL)

CallState = Literal["running", "done", "failed"]


def mark(specialization: Specialization, name: str) -> str | None:
    return next((layer[name] for layer in specialization.options if name in layer), None)


@message
class Rehearse(NamedTuple):
    """Answered by a `Seen` as each call begins and as it goes on, and by `Rehearsed`."""

    program: Program
    fatal: list[str] = []  # `file:kernel` of those that ended an earlier attempt; they are not run


@message
class Seen(NamedTuple):
    """A call of a kernel. It replaces an earlier one with the same number."""

    number: int
    file: str
    kernel: str
    specialization: Specialization | None  # None if the call cannot be repeated
    state: CallState


@message
class Rehearsed(NamedTuple):
    """Sent whenever there is news, because the user's code may end the worker at any time."""

    inputs: Inputs
    stumble: Finding | None = None  # the first failure outside a kernel
