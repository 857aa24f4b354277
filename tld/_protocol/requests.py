"""Defines the requests that clients send to the daemon, and its replies.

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
    """Opens a connection, and states the sender's versions."""

    protocol: int
    version: str
    folder: str = ""  # of a client's package `tld`


@message
class Ping(NamedTuple):
    """Tests that the daemon is alive. Answered at once by `Pong`, whatever else is under way."""


@message
class Pong(NamedTuple):
    """Answers a `Ping`."""


class Fault(enum.StrEnum):
    """The reason for a `Refusal`."""

    USAGE = "usage"
    TOOLCHAIN = "toolchain"
    OUTDATED = "outdated"  # tld has been upgraded, so the daemon is leaving


@message
class Refusal(NamedTuple):
    """Answers any request that cannot be carried out."""

    fault: Fault
    message: str


@message
class Done(NamedTuple):
    """Answers a request that has no result."""


class Selection(NamedTuple):
    """The kernels, arguments and options that a command line names."""

    context: Context
    places: list[str]  # paths and addresses
    kwargs: dict[str, str] = {}
    options: dict[str, str] = {}


@message
class Build(NamedTuple):
    """Asks for kernels to be built or checked. Answered by any `Progress`, then `Report`."""

    selection: Selection
    goal: Stage
    settings: dict[str, str] = {}  # for this request only, with values in JSON
    guesses: bool = False  # whether arguments may be guessed
    dry_runs: bool = False
    stage: str = ""  # a stage whose text the report is to hold for each kernel
    purpose: Purpose = "run"
    takes_all_calls: bool = False  # of the tests and scripts; otherwise a few of each kernel do
    may_skip_link: bool = False  # lowering is the goal where there is no device compiler
    # By the folder of a project's copy: the original, whose recorded calls hold for the copy too
    originals: dict[str, str] = {}


@message
class Progress(NamedTuple):
    """Says how far a build has come."""

    done: int  # specializations
    total: int  # those that have been found so far
    job: str
    errors: list[Diagnostic] = []  # just found. The report may have more to say about them.


@message
class Report(NamedTuple):
    """The result of a build."""

    kernels: list[KernelReport]
    diagnostics: list[Diagnostic]
    texts: list[str] = []  # of each kernel, if a stage was asked for


@message
class VerifyStored(NamedTuple):
    """Asks for stored libraries to be verified now. Answered by `NotVerified`."""

    context: Context
    keys: list[str] | None  # None for all that are unverified


@message
class NotVerified(NamedTuple):
    """Lists the libraries that could not be verified."""

    reasons: dict[str, str]  # by key, for each library whose verification gave no result


@message
class VerifyHeld(NamedTuple):
    """Asks for the verification of a library that a program holds. Answered by `Verified`."""

    context: Context
    key: str
    library: Library


@message
class Verified(NamedTuple):
    """The result of verifying one library."""

    library: Library | None  # the right one, or None if the kernel does not compile
    error: str = ""


@message
class Inspect(NamedTuple):
    """Asks for a kernel's text at one stage. Answered by `Printed`."""

    selection: Selection
    stage: str


@message
class Explain(NamedTuple):
    """Asks why a kernel was last rebuilt. Answered by `Printed`."""

    selection: Selection


@message
class Printed(NamedTuple):
    """The output of `tld inspect` or `tld explain`."""

    text: str
    diagnostics: list[Diagnostic] = []
    note: str = ""
    data: bytes = b""  # of a stage that is no text
    kernels: list[KernelReport] = []  # every specialization, of which the text is about the first


@message
class Resolve(NamedTuple):
    """Asks which kernel an address names. Answered by `Resolved`."""

    context: Context
    address: str


@message
class Resolved(NamedTuple):
    """The kernel that an address names."""

    file: str
    name: str
    takes_arguments: bool


@message
class Fetch(NamedTuple):
    """Asks for the library of one specialization. Answered by `Fetched`."""

    context: Context
    file: str
    name: str
    specialization: Specialization


@message
class Fetched(NamedTuple):
    """The library of one specialization, or else the diagnostics that say what went wrong."""

    diagnostics: list[Diagnostic]
    key: str = ""
    library: Library | None = None
    calling: CallingConvention = CallingConvention(launches=False)
    packages: dict[str, str] = {}
    sizes_file: str = ""  # where to note the sizes of the first launch, if the call was recorded


@message
class Follow(NamedTuple):
    """Asks for a `Rebuilt` whenever the result of `fetch` stops being `key`.

    The first `Follow` on a connection stays open and carries every `Rebuilt`. Later ones are
    answered by `Done`.
    """

    number: int  # chosen by the client, and repeated in each `Rebuilt`
    fetch: Fetch
    key: str


@message
class Unfollow(NamedTuple):
    """Ends a `Follow`. Answered by `Done`."""

    number: int


@message
class Rebuilt(NamedTuple):
    """The new result of a kernel that a client follows."""

    number: int
    fetched: Fetched
    revision: str  # the same for all kernels that one edit has broken


@message
class BuildRecords(NamedTuple):
    """Asks for a `Build` whose places are records files. Answered as `Build` is."""

    build: Build


@message
class WriteRecords(NamedTuple):
    """Asks for the recorded calls to be added to a records file. Answered by `RecordsWritten`."""

    context: Context
    path: str | None


@message
class RecordsWritten(NamedTuple):
    """Says what a records file holds after `WriteRecords`."""

    path: str
    added: int
    total: int
    omitted: list[str] = []


@message
class Serve(NamedTuple):
    """Asks for these paths to be kept built until the daemon stops. Answered by `Done`."""

    context: Context
    paths: list[str]


@message
class Watch(NamedTuple):
    """Asks for these paths to be kept built while this connection lasts.

    Answered by a `Snapshot` for each change.
    """

    context: Context
    paths: list[str]


@message
class Snapshot(NamedTuple):
    """The state of every watched kernel at one moment."""

    report: Report
    generation: int  # grows with each change on disk
    settled: bool  # nothing is being built


@message
class GetStatus(NamedTuple):
    """Asks what the daemon is doing. Answered by `Status`."""

    wait: bool = False  # until the changes on disk are built and uploaded


@message
class Status(NamedTuple):
    """The daemon's state, as `tld status` shows it."""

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
    """Asks for a frontend's toolchain to be started and tried. Answered by `ToolchainReport`."""

    context: Context
    frontend: str


@message
class ToolchainReport(NamedTuple):
    """The state of one toolchain, as `tld doctor` shows it."""

    python: str
    toolchain: ToolchainInfo
    target: str
    gpu: str | None
    device_compiler: str
    trial: DeviceBinary | None = None  # of an empty kernel
    z3_memo: bool = True  # the setting


@message
class Stop(NamedTuple):
    """Stops the daemon. Answered by `Done`; the connection closes once it has cleaned up."""
