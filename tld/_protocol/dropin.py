"""Requests from a program that runs under `tld.install()`, and so elaborates its own kernels."""

from typing import NamedTuple

from tld._protocol.jobs import CompilerWarning, Library, Unit
from tld._protocol.model import Context, Diagnostic, Position, Site, Specialization
from tld._protocol.wire import message


class KernelFunction(NamedTuple):
    """The user's function that gave a kernel, as far as it is known."""

    file: str
    name: str
    line: int
    args: dict[str, str] = {}  # reprs
    specialization: Specialization | None = None  # what gives this kernel again
    call: Position | None = None


@message
class Provide(NamedTuple):
    """Answered by `Provided`, or by `Declined` or `Forbidden`."""

    context: Context
    maker: KernelFunction
    unit: Unit
    sites: list[Site]
    libraries: str = ""  # TileLang's native ones, unless the interpreter is sure to find them
    registries: str = ""  # their digest, if the program could change them before tld was installed


@message
class Provided(NamedTuple):
    """Without a library, the diagnostics say what went wrong."""

    diagnostics: list[Diagnostic]
    key: str = ""
    library: Library | None = None
    host_source: str = ""
    said: list[CompilerWarning] = []
    ready: bool = False


@message
class AskForStock(NamedTuple):
    """The program means to compile a kernel by itself. Answered by `Declined` or `Forbidden`."""

    context: Context
    maker: KernelFunction
    reason: str


@message
class Declined(NamedTuple):
    """The stock compiler is to do the work."""

    reason: str


@message
class Forbidden(NamedTuple):
    """The kernel is not built, and the settings allow no compile."""

    diagnostics: list[Diagnostic]


@message
class WarmUp(NamedTuple):
    """A program is starting, and may soon need its compiler. Answered by `Done`."""

    context: Context
