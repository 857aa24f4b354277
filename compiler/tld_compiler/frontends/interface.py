"""What tld needs from a kernel language. Nothing outside a frontend knows which one it has."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from tld._protocol.jobs import Elaborated, Lowered, Program, Unit
from tld._protocol.model import ArgsFrom, CallingConvention, Finding, ReplayPoint
from tld._protocol.rehearsal import Rehearse
from tld_compiler.user_code.reads.input_log import InputLog

Send = Callable[[object], None]


class ToolchainError(Exception):
    """A compiler or a tool is missing or broken. Never the kernel's fault."""


class BadRequest(Exception):
    """Arguments or options that no kernel could be built with."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class NoKernel(Exception):
    """What looked like a kernel is none."""


class ReturnsJit(Exception):
    """A program has called a factory whose result takes arguments of its own."""

    def __init__(self, calling: CallingConvention) -> None:
        self.calling = calling


@dataclass(frozen=True)
class Installation:
    """Where a compiler lives, and what its generated code needs."""

    version: str
    compiler_files: list[str]  # whose contents decide the result of lowering
    header_files: list[str]  # the compiler's own device headers, which people do edit
    preloaded: dict[str, str]  # package: version, for all that is imported before user code
    packages: dict[str, str]  # package: folder, for the runtime libraries of a client
    device_includes: list[str]
    host_includes: list[str]
    link_libraries: list[str]
    device_flags: list[str] = field(default_factory=list)
    nvrtc_prelude: str = ""
    tested_versions: tuple[str, ...] = ()
    z3_caller: str = ""  # the library whose calls of Z3 the prover may answer
    layout_library: str = ""  # the one that computes with layouts


@dataclass
class Options:
    """Build options that were stated from outside the kernel, evaluated and merged."""

    target: object = None
    out_idx: list[int] | int | None = None
    pass_configs: dict[Any, Any] = field(default_factory=dict)
    compile_flags: list[str] = field(default_factory=list)


@dataclass
class Call:
    """A kernel, and what to elaborate it with."""

    name: str
    kernel: Any
    args: list[Any]
    kwargs: dict[str, Any]
    options: Options
    args_from: ArgsFrom
    program: Program
    bound: dict[str, Any] = field(default_factory=dict)  # by name, for the report of a failure


class Frontend(Protocol):
    def installation(self) -> Installation: ...

    def warm_up(self) -> None:
        """Pay in the server, once, for whatever is slow the first time."""

    def registries_digest(self) -> str:
        """Of the compiler's registries as installed, for programs that run under `tld.install`."""

    def enter_program(self, program: Program, wanted: Collection[str]) -> None:
        """Get this worker ready for user code, which is sure to use the kernels in `wanted`."""

    def expression_scope(self) -> dict[str, Any]:
        """The names that argument expressions may use without importing them."""

    def elaborate(self, call: Call) -> Elaborated:
        """Raises what the user's code raises, or `BadRequest`. The caller fills in `inputs`."""

    def explain(self, error: BaseException, finding: Finding) -> Finding:
        """Improve on `finding`, which is what the traceback of user code alone says."""

    def lower(self, unit: Unit, send: Send) -> None:
        """Send `Lowered`, then `Facts`, then `Listing`."""

    def try_lowering(self, unit: Unit) -> Lowered:
        """For when it matters only whether the unit lowers, and with what warnings."""

    def autopsy(self, unit: Unit, death: Finding) -> Lowered: ...

    def trace(self, unit: Unit, send: Send) -> None:
        """Send a `PassRun` for each pass."""


@runtime_checkable
class ArgumentFinder(Protocol):
    """A frontend that can also find arguments which nobody has stated."""

    def rehearse(self, log: InputLog, job: Rehearse, send: Send) -> None:
        """Do the `Rehearse` job."""

    def replay(self, log: InputLog, call: Call, point: ReplayPoint) -> Elaborated:
        """Rehearse as far as one call of the kernel, and elaborate that."""

    def guess(self, call: Call, variant: int) -> Elaborated:
        """Elaborate, with made-up values for the arguments that `call` lacks."""

    def needs(self, call: Call) -> list[str]:
        """The names that a directive must give."""

    def typos(self, call: Call) -> list[Finding]:
        """The errors that the kernel has whatever its arguments are."""
