"""What clients ask of the daemon, and its replies.

A connection opens with `Hello` in each direction. Every request is then answered by the reply that
its docstring names, or by `Refusal`. Replies carry their request's id. Requests may overlap,
and closing the connection cancels them.
"""

import enum
from typing import NamedTuple

from tld._protocol.jobs import DeviceBinary, Library, Purpose, ToolchainInfo
from tld._protocol.model import (
    CallingConvention,
    Context,
    Diagnostic,
    KernelReport,
    Specialization,
    Stage,
)
from tld._protocol.wire import message


@message
class Hello(NamedTuple):
    protocol: int
    version: str
    folder: str = ""  # of a client's package `tld`


@message
class Ping(NamedTuple):
    """Answered at once by `Pong`, whatever else is under way."""


@message
class Pong(NamedTuple):
    pass


class Fault(enum.StrEnum):
    USAGE = "usage"
    TOOLCHAIN = "toolchain"
    OUTDATED = "outdated"  # tld has been upgraded, so the daemon is leaving


@message
class Refusal(NamedTuple):
    fault: Fault
    message: str


@message
class Done(NamedTuple):
    pass


class Selection(NamedTuple):
    """Kernels as a command line names them."""

    context: Context
    places: list[str]  # paths and addresses
    kwargs: dict[str, str] = {}
    options: dict[str, str] = {}


@message
class Build(NamedTuple):
    """Answered by `Progress` as the work goes on, then `Report`."""

    selection: Selection
    goal: Stage
    settings: dict[str, str] = {}  # for this request only, with values in JSON
    guesses: bool = False  # whether arguments may be guessed
    dry_runs: bool = False
    stage: str = ""  # to be sent for each kernel, as `Inspect` prints it
    purpose: Purpose = "run"


@message
class Progress(NamedTuple):
    done: int  # kernels
    total: int
    job: str
    errors: list[Diagnostic] = []  # just found. The report may have more to say about them.


@message
class Report(NamedTuple):
    kernels: list[KernelReport]
    diagnostics: list[Diagnostic]
    texts: list[str] = []  # of each kernel, if a stage was asked for


@message
class VerifyStored(NamedTuple):
    """Verify these libraries now, or all that are not yet. Answered by `NotVerified`."""

    context: Context
    keys: list[str] | None


@message
class NotVerified(NamedTuple):
    reasons: dict[str, str]  # by key, for each library whose verification gave no result


@message
class VerifyHeld(NamedTuple):
    """Verify a library that a program holds, unless that has been done. Answered by `Verified`."""

    context: Context
    key: str
    library: Library


@message
class Verified(NamedTuple):
    library: Library | None  # the right one, or None if the kernel does not compile
    error: str = ""


@message
class Inspect(NamedTuple):
    """Answered by `Printed`."""

    selection: Selection
    stage: str


@message
class Explain(NamedTuple):
    """Answered by `Printed`."""

    selection: Selection


@message
class Printed(NamedTuple):
    text: str
    diagnostics: list[Diagnostic] = []
    note: str = ""
    data: bytes = b""  # of a stage that is no text
    kernels: list[KernelReport] = []  # every specialization, of which the text is about the first


@message
class Resolve(NamedTuple):
    """Answered by `Resolved`."""

    context: Context
    address: str


@message
class Resolved(NamedTuple):
    file: str
    name: str
    takes_arguments: bool


@message
class Fetch(NamedTuple):
    """Answered by `Fetched`."""

    context: Context
    file: str
    name: str
    specialization: Specialization


@message
class Fetched(NamedTuple):
    """Without a library, the diagnostics say what went wrong."""

    diagnostics: list[Diagnostic]
    key: str = ""
    library: Library | None = None
    calling: CallingConvention = CallingConvention(launches=False)
    packages: dict[str, str] = {}


@message
class Follow(NamedTuple):
    """Send a `Rebuilt` whenever the result of `fetch` stops being `key`.

    The first on a connection is never finished; the others are answered by `Done`.
    """

    number: int  # the client's name for it
    fetch: Fetch
    key: str


@message
class Unfollow(NamedTuple):
    """Answered by `Done`."""

    number: int


@message
class Rebuilt(NamedTuple):
    number: int
    fetched: Fetched
    revision: str  # the same for all kernels that one edit has broken


@message
class BuildRecords(NamedTuple):
    """Like `Build`, for a selection whose places are records files."""

    build: Build


@message
class WriteRecords(NamedTuple):
    """Add what has been recorded to a records file. Answered by `RecordsWritten`."""

    context: Context
    path: str | None


@message
class RecordsWritten(NamedTuple):
    path: str
    added: int
    total: int
    omitted: list[str] = []


@message
class Serve(NamedTuple):
    """Keep these paths built until the daemon stops. Answered by `Done`."""

    context: Context
    paths: list[str]


@message
class Watch(NamedTuple):
    """Keep these paths built while this connection lasts. Answered by a `Snapshot` per change."""

    context: Context
    paths: list[str]


@message
class Snapshot(NamedTuple):
    report: Report
    generation: int  # grows with each change on disk
    settled: bool


@message
class GetStatus(NamedTuple):
    """Answered by `Status`."""

    wait: bool = False


@message
class Status(NamedTuple):
    pid: int
    version: str
    uptime: float
    counters: dict[str, int]
    paths: list[str]
    jobs_running: int
    jobs_queued: int
    toolchains: list[str]
    served: Report
    fallbacks: dict[str, int] = {}  # why compiles were left to the stock compiler: how many
    failures: list[str] = []  # of work in the background, the latest last


@message
class CheckToolchain(NamedTuple):
    """Answered by `ToolchainReport`."""

    context: Context
    frontend: str


@message
class ToolchainReport(NamedTuple):
    python: str
    toolchain: ToolchainInfo
    target: str
    gpu: str | None
    device_compiler: str
    trial: DeviceBinary | None = None  # of an empty kernel
    z3_memo: bool = True  # the setting


@message
class Stop(NamedTuple):
    """Answered by `Done`. The connection closes once the daemon has cleaned up."""
