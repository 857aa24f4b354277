"""What the daemon says to its helper processes, which hold the Redis, fsspec and Ray clients.

A helper's first message is `Ready` or `Failed`. Each request then gets one reply with its id, in
any order. The helper ends when the connection does.
"""

from typing import NamedTuple

from tld._protocol.jobs import Assignment, ToolchainInfo
from tld._protocol.model import Context
from tld._protocol.wire import message


@message
class Notice(NamedTuple):
    """For a client: a warning that is about no kernel, and fails nothing."""

    message: str


@message
class Connect(NamedTuple):
    """The daemon's first message. A URL may hold a password, so it is not on a command line."""

    url: str


@message
class Ready(NamedTuple):
    pass


@message
class Failed(NamedTuple):
    message: str


@message
class Abandon(NamedTuple):
    """Nobody waits any longer for the request with this frame's id. It gets no reply."""


# The team cache


@message
class Download(NamedTuple):
    """Answered by `Downloaded`."""

    name: str


@message
class Downloaded(NamedTuple):
    data: bytes | None  # None if there is no such entry


@message
class Upload(NamedTuple):
    """Answered by `Uploaded`."""

    name: str
    data: bytes
    replace: bool


@message
class Uploaded(NamedTuple):
    written: bool


# Ray


@message
class Dispatch(NamedTuple):
    """Run a job on a node that has this toolchain. Answered by `JobResult`."""

    toolchain: ToolchainInfo
    python: str  # the interpreter to prefer, on nodes that have it
    assignment: Assignment
    job: bytes  # a frame


class WorkerDeath(NamedTuple):
    status: int
    stack: str
    output: str


@message
class JobResult(NamedTuple):
    results: list[bytes] = []  # frames
    death: WorkerDeath | None = None
    fault: str = ""  # the toolchain or the cluster is at fault
    warnings: list[str] = []
    retries: int = 0
    cores: int = 0  # of the nodes that take jobs now


@message
class AskParallelism(NamedTuple):
    """From a program that is about to compile a sweep. Answered by `Parallelism`."""

    context: Context


@message
class Parallelism(NamedTuple):
    compiles: int  # how many to ask for at once, or 0 if this machine's cores are all there are
