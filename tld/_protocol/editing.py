"""What the language server and the daemon say to each other.

The server keeps one `Attend` open, and sends an `Edit` whenever buffers have changed. Results name
the texts that they are about by digest, so the server can tell which ones an edit has overtaken.
"""

from typing import NamedTuple

from tld._protocol.benching import Profile, Sass
from tld._protocol.dry_runs import DryRunReport
from tld._protocol.jobs import Facts
from tld._protocol.model import Context, Diagnostic, KernelReport, Site, Stage
from tld._protocol.wire import message

STAGES = (Stage.ELABORATE, Stage.LOWER, Stage.LINK, Stage.DRY_RUN)


class Buffer(NamedTuple):
    """An open file. Only this connection's builds see it."""

    path: str  # real
    data: bytes
    context: Context
    settings: str = "{}"  # the editor's, in JSON, laid over those on disk
    opening: int = 0  # when this changes, the editor has forgotten all that it was told
    chosen: dict[str, str] = {}  # kernel: the `label` of the specialization to show
    wants_sass: bool = False


@message
class Edit(NamedTuple):
    """Answered by `Done`."""

    buffers: list[Buffer]  # the one changed last comes last
    closed: list[str] = []


@message
class Attend(NamedTuple):
    """Answered, for each check of a file, by `Checking`, any `Verdict`s, then `Checked`."""


@message
class Outdated(NamedTuple):
    """Says at once that a new check is to come. One that was only interrupted just goes on."""

    path: str


@message
class Working(NamedTuple):
    """Says what a check is doing that takes long. It holds until the check's next message."""

    path: str
    job: str


class Extent(NamedTuple):
    name: str
    line: int  # of the `def`
    first_line: int
    end_line: int


@message
class Checking(NamedTuple):
    path: str
    digest: str
    diagnostics: list[Diagnostic]  # those of no kernel
    kernels: list[Extent]
    parses: bool = True


class Code(NamedTuple):
    """What a specialization became. It holds no positions, so most edits leave it as it is."""

    tir: str
    lowered: str = ""  # empty if lowering failed
    device_source: str = ""
    device_sites: list[int] = []
    facts: Facts = Facts()


class View(NamedTuple):
    """The specialization that the editor shows of a kernel."""

    report: KernelReport
    sites: list[Site]
    names: dict[str, str]
    arguments: dict[str, str]  # as a directive would state them
    code: Code | None  # None: as in this kernel's last view


@message
class Verdict(NamedTuple):
    """All that is known so far of one kernel."""

    path: str
    kernel: str
    digests: dict[str, str]  # of the open buffers that the check saw
    diagnostics: list[list[Diagnostic]]  # by stage
    through: Stage  # the last stage that every specialization is done with
    blocked: bool  # an error keeps a specialization from the later stages
    reports: list[KernelReport]
    view: View | None = None  # None: there is no new one
    dry_run: DryRunReport | None = None  # of the specialization that is shown, once it is there
    profile: Profile | None = None  # likewise, if `tld profile` has run on that very library
    sass: Sass | None = None  # likewise, if it is wanted
    current: int | None = None  # its index in `reports`, once that is known
    choice_is_gone: bool = False  # so it is the first, and not the one that was chosen


@message
class Checked(NamedTuple):
    path: str
    digest: str
    faults: list[Diagnostic] = []  # of the toolchain or the settings
    inputs: list[str] = []  # the user's files that the results depend on


def label(report: KernelReport) -> str:
    """Tells a kernel's specializations apart, whichever others there are."""
    arguments = ", ".join(f"{name}={value}" for name, value in report.args.items())
    return " for ".join(filter(None, (arguments or "no arguments", report.target)))


def files_of(diagnostic: Diagnostic) -> set[str]:
    edited = (fix.file for fix in diagnostic.fixes)
    return {*edited, *(place.file for place in diagnostic.places)}


def is_same_label(one: str, other: str) -> bool:
    """A specialization's target is not known until it has been elaborated."""
    shorter, longer = sorted((one, other), key=len)
    return longer == shorter or longer.startswith(f"{shorter} for ")
