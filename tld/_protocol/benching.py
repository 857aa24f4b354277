"""What `tld bench` asks of the daemon. The timing itself is done in the client."""

from typing import NamedTuple

from tld._protocol.model import Diagnostic, KernelReport
from tld._protocol.requests import Fetched, Selection
from tld._protocol.wire import message


@message
class Gather(NamedTuple):
    """Build every specialization of one kernel. Answered by a `Contender` each, then `Gathered`."""

    selection: Selection


@message
class Contender(NamedTuple):
    report: KernelReport
    line: int  # of the kernel's `def`
    fetched: Fetched


@message
class Gathered(NamedTuple):
    diagnostics: list[Diagnostic]
