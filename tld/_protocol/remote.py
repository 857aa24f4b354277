"""Defines the messages of the helper processes, which hold the Redis, fsspec and Ray clients.

A helper's first message is `Ready` or `Failed`. Each request then gets one reply with its id, in
any order. The helper ends when the connection does.
"""

from typing import NamedTuple

from tld._protocol.jobs import Assignment, ToolchainInfo
from tld._protocol.model import Context
from tld._protocol.wire import message


@message
class Notice(NamedTuple):
    """Gives a client a warning that is about no kernel and fails nothing."""

    message: str


@message
class Connect(NamedTuple):
    """Tells a new helper where to connect.

    The URL may hold a password, so it is not passed on the command line.
    """

    url: str


@message
class Ready(NamedTuple):
    """Says that the helper has connected."""


@message
class Failed(NamedTuple):
    """Says why the helper could not connect, or could not answer a request."""

    message: str


@message
class Abandon(NamedTuple):
    """Cancels the request that has this frame's id. That request then gets no reply."""


# The team cache


@message
class Download(NamedTuple):
    """Asks for an entry of the team cache. Answered by `Downloaded`."""

    name: str


@message
class Downloaded(NamedTuple):
    """An entry of the team cache."""

    data: bytes | None  # None if there is no such entry


@message
class Upload(NamedTuple):
    """Asks for an entry to be written to the team cache. Answered by `Uploaded`."""

    name: str
    data: bytes
    replace: bool


@message
class Uploaded(NamedTuple):
    """Says whether the entry was written."""

    written: bool


# Ray


@message
class Dispatch(NamedTuple):
    """Asks for a job to be run on a Ray node that has this toolchain. Answered by `JobResult`."""

    toolchain: ToolchainInfo
    python: str  # the interpreter to prefer, on nodes that have it
    assignment: Assignment
    job: bytes  # a frame


class WorkerDeath(NamedTuple):
    """Describes a worker that died on a Ray node."""

    status: int
    stack: str
    output: str


@message
class JobResult(NamedTuple):
    """The results of a job that ran on Ray, or why there are none."""

    results: list[bytes] = []  # frames
    death: WorkerDeath | None = None
    fault: str = ""  # the toolchain or the cluster is at fault
    warnings: list[str] = []
    retries: int = 0
    cores: int = 0  # of the nodes that take jobs now


@message
class AskParallelism(NamedTuple):
    """Asks how many compiles of a sweep to request at once. Answered by `Parallelism`."""

    context: Context


@message
class Parallelism(NamedTuple):
    """The number of compiles that the executor can keep busy."""

    compiles: int  # how many to ask for at once, or 0 if this machine's cores are all there are
