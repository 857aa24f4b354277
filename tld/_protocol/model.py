"""Defines the records that clients, the daemon and workers share.

Lines and columns count from 1.
"""

import enum
import math
from typing import Literal, NamedTuple

from tld._protocol.stored_names import stored_as

Severity = Literal["error", "warning", "info"]
ArgsFrom = Literal["cli", "directive", "settings", "recorded", "rehearsal", "defaults", "guess"]
KernelStatus = Literal["building", "built", "checked", "cached", "failed", "unspecialized"]

# Among a specialization's arguments, this names the jit function that takes them: one that a
# factory defines, or one that hides behind a wrapper.
JIT_ARGUMENT = "_jit"


class Stage(enum.IntEnum):
    """Says how far a specialization has come. Linking includes the device compile."""

    NONE = 0
    ELABORATE = 1
    LOWER = 2
    LINK = 3
    DRY_RUN = 4  # it needs only the lowering, and is never a goal


class Position(NamedTuple):
    """A place in a file. Columns count characters; 0 stands for the line's whole statement."""

    file: str
    line: int
    column: int = 0
    end_line: int = 0
    end_column: int = 0


def position_of(error: SyntaxError, file: str) -> Position:
    """Returns the place of a syntax error, at least one character wide."""
    line, column = max(error.lineno or 1, 1), max(error.offset or 1, 1)
    end = max((error.end_lineno or line, error.end_offset or 0), (line, column + 1))
    return Position(file, line, column, *end)


class Site(NamedTuple):
    """The line of a TIR statement or buffer, and the macro calls that led there."""

    file: str
    line: int
    calls: list[Position] = []  # innermost first

    @property
    def outermost(self) -> Position:
        """Returns the line in the kernel itself, which for a macro's statement is the call."""
        return self.calls[-1] if self.calls else Position(self.file, self.line)


class RelatedSite(NamedTuple):
    """A second place that helps to explain a finding."""

    message: str
    site: int = 0
    position: Position | None = None


class LineFix(NamedTuple):
    """A fix as a worker states it, with no position: `old` on the finding's line becomes `new`."""

    title: str
    old: str
    new: str


@stored_as(related="remarks")
class Finding(NamedTuple):
    """A diagnostic as a worker reports it.

    Results of lowering are shared by every text with the same TIR, so they name a `site`, a
    1-based index into `Elaborated.sites`, and not a line. With neither a site nor a position, a
    finding is about the kernel as a whole.
    """

    code: str
    message: str
    severity: Severity = "error"
    site: int = 0
    position: Position | None = None
    related: list[RelatedSite] = []
    notes: list[str] = []
    inferred: bool = False  # the compiler did not name the place itself
    fix: LineFix | None = None
    exception: str = ""  # `module:name` of what the stock compiler raises here
    quote: str = ""  # the line of C at fault, which the site's file may hold in a string


class Related(NamedTuple):
    """A `RelatedSite` on its line of the current text."""

    file: str
    line: int
    message: str


class Replacement(NamedTuple):
    """New text for some columns of one line."""

    line: int
    column: int
    end_column: int
    text: str


class Fix(NamedTuple):
    """An edit of the current text that an editor offers for a diagnostic."""

    title: str
    file: str
    replacements: list[Replacement]


class Diagnostic(NamedTuple):
    """A finding in its place in the current text."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int
    severity: Severity
    code: str
    message: str
    kernel: str | None = None
    args: dict[str, str] = {}
    related: list[Related] = []
    notes: list[str] = []
    inferred: bool = False
    args_from: ArgsFrom | None = None
    args_at: Position | None = None
    fixes: list[Fix] = []  # the best first

    @property
    def places(self) -> list[Position]:
        """Returns the diagnostic's own line, then the related ones."""
        others = (Position(related.file, related.line) for related in self.related)
        return [Position(self.file, self.line), *others]


class Device(NamedTuple):
    """The properties of a GPU that user code is told."""

    name: str
    major: int
    minor: int
    sm_count: int
    shared_per_block: int  # bytes, with the opt-in
    shared_per_sm: int
    threads_per_sm: int
    memory: int
    l2_cache: int


class Gpu(NamedTuple):
    """A real GPU, as its driver describes it."""

    device: Device
    uuid: str
    attributes: list[int | None]  # by `CUdevice_attribute`; None where the driver has none


class Gpus(NamedTuple):
    """The real GPUs that a process may use."""

    visible: list[Gpu] = []
    current: int = 0


class ProcessGroup(NamedTuple):
    """A process's place in the default group of `torch.distributed`."""

    rank: int
    size: int


class ReplayPoint(NamedTuple):
    """Identifies the kernel call at which a replay of a script stops."""

    file: str  # the file that defines the kernel
    test: str  # pytest's id of the case that makes the call, if one does
    arguments: str  # a digest of the call's arguments
    compile_index: int  # which compile in that call, or -1 for none


class Marks(NamedTuple):
    """Says what tld knows of arguments that it found by a rehearsal or a guess."""

    # Set if the arguments cannot be written down. Elaboration then runs the file up to this call.
    replay: ReplayPoint | None = None
    guess: int | None = None  # which of its guesses the worker makes for the missing arguments
    # The program tries several such calls, so one that fails is at fault only if all do.
    is_alternative: bool = False
    is_uncertain: bool = False  # the arguments may not be those of a real run
    sizes: dict[str, int] = {}  # the dynamic sizes and integer scalars of the first launch
    integers: dict[str, list[int]] = {}  # the same launch's small integer tensors, flattened
    untunable_scalar: str = ""  # a parameter for which the program's autotuner has no value
    random_trip_counts: str = ""  # an input that sets a loop's length, and that the tuner makes up
    faults: list[Finding] = []  # mistakes in how the program launches the kernel

    @property
    def may_be_wrong(self) -> bool:
        """Says whether the arguments may be wrong, in which case a failure is not the user's."""
        return self.guess is not None or self.is_uncertain

    @property
    def volume(self) -> int:
        """Orders the launches of a kernel from small to large."""
        return math.prod(max(size, 1) for size in self.sizes.values())


@stored_as(args_at="origin")
class Specialization(NamedTuple):
    """Arguments and build options for a kernel, each a Python expression.

    `options` is a stack of layers that may set `target`, `out_idx`, `pass_configs` and
    `compile_flags`. A later layer replaces the first two and adds to the last two.
    """

    args_from: ArgsFrom
    kwargs: dict[str, str] = {}
    args: list[str] = []
    options: list[dict[str, str]] = []
    args_at: Position | None = None  # the directive or the call that gave the arguments
    # Where a recorded call ran. These stand in for the default target and the GPU of this machine.
    default_target: str = ""
    device: Device | None = None
    marks: Marks = Marks()


class Context(NamedTuple):
    """The client's interpreter, folder, environment and GPUs.

    These decide a build; the daemon's own never do.
    """

    python: str
    cwd: str
    environ: dict[str, str]
    search_path: list[str] = []
    device: Device | None = None  # the GPU that is about to run the kernel
    gpus: Gpus = Gpus()  # none if the client has not started CUDA
    process_group: ProcessGroup | None = None
    cores: list[int] = []  # its CPU affinity
    optimize: int = 0  # `python -O`


class Dimension(NamedTuple):
    """An extent or stride of a tensor argument that an eager kernel is specialized on."""

    parameter: str
    axis: int
    is_stride: bool
    name: str = ""  # of the `T.const`


class CallingConvention(NamedTuple):
    """Says how the user's own function is called, and what a call does."""

    launches: bool  # a call runs the kernel, rather than returning it
    parameters: list[str] = []
    runtime: list[str] = []  # the parameters that are passed on to the launch
    runtime_defaults: dict[str, str] = {}
    constants: list[Dimension] = []
    returns_jit: str = ""  # the name of a jit function that it returns, which takes `parameters`
    does_more: bool = False  # it compiles the kernel, and returns something else


class Parameter(NamedTuple):
    """One parameter of a compiled kernel."""

    name: str
    dtype: str
    shape: list[str] | None  # None for a scalar; an extent is a number or a symbolic expression
    torch_dtype: str = ""
    strides: list[str] = []  # none for a contiguous tensor
    may_be_written: bool = True


class Signature(NamedTuple):
    """Says how to load and call a library."""

    name: str
    entry: str
    device_type: str  # cuda or cpu
    parameters: list[Parameter]
    outputs: list[int] = []
    host_mapped: bool = False
    runtime: list[str] = []  # shared objects to load first, as `package/path/in/it`
    allocates_outputs: bool = True  # and takes an anchor tensor in their place


class Launch(NamedTuple):
    """One device function. Registers and spills are known only after the device compiler."""

    name: str
    grid: list[str]
    block: list[str]
    shared_bytes: int
    site: int = 0
    registers: int | None = None
    spill_bytes: int | None = None
    static_shared_bytes: int = 0  # the part of `shared_bytes` that is not dynamic
    cluster: list[int] = []  # its blocks along each axis; empty for a launch without clusters


class KernelReport(NamedTuple):
    """The state of one specialization, as far as it was built."""

    file: str
    name: str
    status: KernelStatus
    args: dict[str, str] = {}
    args_from: ArgsFrom | None = None
    target: str | None = None
    key: str | None = None
    library: str | None = None
    seconds: float = 0.0
    launches: list[Launch] = []
    reason: str | None = None  # why the kernel is not checked
    error: str | None = None  # the first error, if the build has failed
    instructions: list[str] = []  # the kinds that lowering chose, such as WGMMA
    code: str | None = None  # a digest of the machine code, once it is built
    covered: str | None = None  # what its dry run ran, in words, if it had one
    not_covered: list[str] = []
    call: str = ""  # a digest of the arguments as they were given, without the defaults
    tensors: str = ""  # a digest of its parameters' shapes and dtypes, once it is lowered
    is_partial: bool = False  # a limit has left calls of the kernel, or much of this one, unchecked
