"""This module defines the messages between the language server and the daemon.

The server keeps one `Subscribe` open, and sends an `Edit` whenever buffers have changed. Results
name the texts that they are about by digest, so the server can tell which are out of date.
"""

from typing import NamedTuple

from tld._protocol.benching import Profile, Sass
from tld._protocol.dry_runs import DryRunReport
from tld._protocol.jobs import Facts
from tld._protocol.model import Context, Diagnostic, KernelReport, Site, Stage
from tld._protocol.wire import message

STAGES = (Stage.ELABORATE, Stage.LOWER, Stage.LINK, Stage.DRY_RUN)


class Buffer(NamedTuple):
    """Holds an open file's text, which only this connection's builds see."""

    path: str  # with symbolic links resolved
    data: bytes
    context: Context
    settings: str = "{}"  # the editor's, in JSON, laid over those on disk
    opening: int = 0  # when this changes, the editor has forgotten all that it was told
    chosen: dict[str, str] = {}  # kernel: the `label` of the specialization to show
    wants_sass: bool = False


@message
class Edit(NamedTuple):
    """Tells the daemon of changed and closed buffers. The reply is `Done`."""

    buffers: list[Buffer]  # the one changed last comes last
    closed: list[str] = []


@message
class Subscribe(NamedTuple):
    """Asks for the result of each check: `Checking`, any `KernelUpdate`s, then `Checked`."""


@message
class Outdated(NamedTuple):
    """Says that a file's results are out of date, and that a new check is to come.

    It is not sent for a check that was only interrupted, since that check goes on later.
    """

    path: str


@message
class Working(NamedTuple):
    """Names a slow job of a file's check. The news holds until the check's next message."""

    path: str
    job: str


class Extent(NamedTuple):
    """Gives a kernel's name and lines."""

    name: str
    line: int  # of the `def`
    first_line: int
    end_line: int


@message
class Checking(NamedTuple):
    """Opens a check, with what is known of the file before any kernel has been run."""

    path: str
    digest: str
    diagnostics: list[Diagnostic]  # of the file as a whole, such as a syntax error
    kernels: list[Extent]
    parses: bool = True


class Code(NamedTuple):
    """Holds a specialization's code at each stage. It has no positions, so most edits keep it."""

    tir: str
    lowered: str = ""  # empty if lowering failed
    device_source: str = ""
    device_sites: list[int] = []
    facts: Facts = Facts()


class View(NamedTuple):
    """Describes the specialization that the editor shows of a kernel."""

    report: KernelReport
    sites: list[Site]
    names: dict[str, str]
    arguments: dict[str, str]  # as a directive would state them
    code: Code | None  # None: as in this kernel's last view


@message
class KernelUpdate(NamedTuple):
    """Gives all that a check has found so far of one kernel, and replaces any earlier update."""

    path: str
    kernel: str
    digests: dict[str, str]  # of the open buffers that the check saw
    diagnostics: list[list[Diagnostic]]  # a list for each of `STAGES`
    through: Stage  # the last stage that every specialization is done with
    blocked: bool  # an error keeps a specialization from the later stages
    reports: list[KernelReport]
    view: View | None = None  # None: there is no new one
    dry_run: DryRunReport | None = None  # of the specialization that is shown, once it is there
    profile: Profile | None = None  # likewise, if `tld profile` has run on that very library
    sass: Sass | None = None  # likewise, if it is wanted
    current: int | None = None  # the index in `reports` of the one shown, once that is known
    choice_is_gone: bool = False  # the chosen specialization is no more, so the first is shown


@message
class Checked(NamedTuple):
    """Ends a check. The file's results are now complete."""

    path: str
    digest: str
    faults: list[Diagnostic] = []  # of the toolchain or the settings
    inputs: list[str] = []  # the user's files that the results depend on


def label(report: KernelReport) -> str:
    """Returns a name for a specialization that does not depend on the kernel's others."""
    arguments = ", ".join(f"{name}={value}" for name, value in report.args.items())
    return " for ".join(filter(None, (arguments or "no arguments", report.target)))


def files_of(diagnostic: Diagnostic) -> set[str]:
    """Returns the files that a diagnostic points at, or that its fixes would edit."""
    edited = (fix.file for fix in diagnostic.fixes)
    return {*edited, *(place.file for place in diagnostic.places)}


def is_same_label(one: str, other: str) -> bool:
    """Compares two labels, one of which may lack the target that only elaboration reveals."""
    shorter, longer = sorted((one, other), key=len)
    return longer == shorter or longer.startswith(f"{shorter} for ")
