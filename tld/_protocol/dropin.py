"""Defines the requests of a program under `tld.install()`, which makes its own TIR."""

from typing import NamedTuple

from tld._protocol.jobs import CompilerWarning, Library, Unit
from tld._protocol.model import Context, Diagnostic, Position, Site, Specialization
from tld._protocol.wire import message


class KernelFunction(NamedTuple):
    """The user's function that made a kernel, as far as it is known."""

    file: str
    name: str
    line: int
    args: dict[str, str] = {}  # reprs
    specialization: Specialization | None = None  # the arguments that reproduce the kernel
    call: Position | None = None


@message
class Provide(NamedTuple):
    """Asks for the library of some TIR. Answered by `Provided`, `Declined` or `Forbidden`."""

    context: Context
    function: KernelFunction
    unit: Unit
    sites: list[Site]
    libraries: str = ""  # where TileLang's native libraries are, if not in the usual place
    registries: str = ""  # their digest, if the program could change them before tld was installed


@message
class Provided(NamedTuple):
    """The library for a program's TIR, or else the diagnostics that say what went wrong."""

    diagnostics: list[Diagnostic]
    key: str = ""
    library: Library | None = None
    host_source: str = ""
    compiler_warnings: list[CompilerWarning] = []
    ready: bool = False
    sizes_file: str = ""  # see `Fetched`


@message
class AskForStock(NamedTuple):
    """Asks leave to compile a kernel with stock. Answered by `Declined` or `Forbidden`."""

    context: Context
    function: KernelFunction
    reason: str


@message
class Declined(NamedTuple):
    """Tells the program to compile the kernel with the stock compiler."""

    reason: str


@message
class Forbidden(NamedTuple):
    """Says that the kernel is not built, and that the settings allow no compile."""

    diagnostics: list[Diagnostic]


@message
class WarmUp(NamedTuple):
    """Asks the daemon to start the compiler for a program that is starting. Answered by `Done`."""

    context: Context
