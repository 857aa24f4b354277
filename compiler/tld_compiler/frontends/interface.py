"""Defines what tld needs from a kernel language. Nothing outside a frontend knows which it has."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from tld._protocol.jobs import Elaborated, Lowered, Program, Unit
from tld._protocol.model import ArgsFrom, CallingConvention, Finding, ReplayPoint
from tld._protocol.rehearsal import Rehearse
from tld_compiler.user_code.reads.input_log import InputLog

Send = Callable[[object], None]


class ToolchainError(Exception):
    """Says that a compiler or a tool is missing or broken, which is never the kernel's fault."""


class BadRequest(Exception):
    """Says that no kernel could be built with these arguments or options."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class NoKernel(Exception):
    """Says that a function which looked like a kernel is not one."""


class ReturnsJit(Exception):
    """Says that a factory has returned a jit function, which takes arguments of its own."""

    def __init__(self, calling: CallingConvention) -> None:
        self.calling = calling


@dataclass(frozen=True)
class Installation:
    """Describes where a compiler lives, and what its generated code needs."""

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
    """Holds the build options that were stated from outside the kernel, evaluated and merged."""

    target: object = None
    out_idx: list[int] | int | None = None
    pass_configs: dict[Any, Any] = field(default_factory=dict)
    compile_flags: list[str] = field(default_factory=list)


@dataclass
class Call:
    """Holds a kernel, and the arguments and options to elaborate it with."""

    name: str
    kernel: Any
    args: list[Any]
    kwargs: dict[str, Any]
    options: Options
    args_from: ArgsFrom
    program: Program
    bound: dict[str, Any] = field(default_factory=dict)  # by name, for the report of a failure


class Frontend(Protocol):
    """Defines the interface through which a toolchain server uses a kernel language."""

    def installation(self) -> Installation:
        """Describes the installed compiler."""

    def warm_up(self) -> None:
        """Does once, in the server, whatever is slow the first time, so that no worker pays."""

    def registries_digest(self) -> str:
        """Returns a digest of the compiler's registries, to compare with a program's own."""

    def enter_program(self, program: Program, wanted: Collection[str]) -> None:
        """Prepares this worker for user code, which is sure to use the kernels in `wanted`."""

    def expression_scope(self) -> dict[str, Any]:
        """Returns the names that argument expressions may use without importing them."""

    def elaborate(self, call: Call) -> Elaborated:
        """Runs a kernel's Python to get its TIR. The caller fills in the result's `inputs`.

        Raises what the user's code raises, or `BadRequest`.
        """

    def explain(self, error: BaseException, finding: Finding) -> Finding:
        """Improves on `finding`, which says only what the traceback of user code shows."""

    def lower(self, unit: Unit, send: Send) -> None:
        """Lowers a unit, and sends `Lowered`, then `Facts`, then `Listing`."""

    def try_lowering(self, unit: Unit) -> Lowered:
        """Lowers a unit only to learn whether it lowers, and with what warnings."""

    def autopsy(self, unit: Unit, death: Finding) -> Lowered:
        """Finds the statement over which a lowering crashed or hung, and puts `death` on it."""

    def trace(self, unit: Unit, send: Send) -> None:
        """Lowers a unit, and sends a `PassRun` for each pass."""


@runtime_checkable
class ArgumentFinder(Protocol):
    """Defines what a frontend adds if it can find arguments which nobody has stated."""

    def rehearse(self, log: InputLog, job: Rehearse, send: Send) -> None:
        """Runs scripts and tests, and sends the calls of kernels that they make."""

    def replay(self, log: InputLog, call: Call, point: ReplayPoint) -> Elaborated:
        """Rehearses as far as one call of the kernel, and elaborates that call."""

    def guess(self, call: Call, variant: int) -> Elaborated:
        """Elaborates a kernel with made-up values for the arguments that `call` lacks."""

    def needs(self, call: Call) -> list[str]:
        """Returns the names of the arguments that a directive must give."""

    def typos(self, call: Call) -> list[Finding]:
        """Returns the errors that the kernel has whatever its arguments are."""
