"""Defines the jobs that the daemon hands to workers, and their results.

A worker takes one job, sends its results as they become ready, then `Finished`. Results double as
the store's records. Only `Elaborate`, `Rehearse` and `ListHeaders` refer to the user's machine; the
other jobs carry all they need, and can run anywhere with the same toolchain.
"""

from typing import Literal, NamedTuple

from tld._protocol.model import (
    CallingConvention,
    Device,
    Finding,
    Gpus,
    Launch,
    ProcessGroup,
    RelatedSite,
    Severity,
    Signature,
    Site,
    Specialization,
)
from tld._protocol.stored_names import stored_as
from tld._protocol.wire import message

EVERY_MODULE = "*"
# How a library from cut headers or a fast lowering compares with stock's. Empty for any other.
Verification = Literal["", "pending", "same", "replaced"]
# What a library is wanted for. It decides whether an unverified one will do: always for a check,
# for running only if it has no C of the user's, and never for a file.
Purpose = Literal["check", "run", "file"]

# Toolchain servers


class Guards(NamedTuple):
    """The means of confining user code that the operating system offers a worker."""

    observer: bool = False  # see each system call, and refuse it
    landlock: bool = False  # refuse writes by their path
    seccomp: bool = False  # refuse system calls by their kind


@message
@stored_as(file_fingerprints="witnesses")
class ToolchainInfo(NamedTuple):
    """Describes a server's toolchain, in its first message.

    Identities hold versions and content hashes, never paths.
    """

    frontend: str
    version: str
    python_identity: str  # all that is imported before user code runs
    compiler_identity: str
    device_identity: str
    host_identity: str
    file_fingerprints: dict[str, str]  # by path. The identities hold while none changes.
    search_path: list[str]
    include_dirs: list[str]  # covered by `device_identity`
    packages: dict[str, str]  # package: folder, for `Signature.runtime`
    tools: dict[str, str]  # for people: what was found, and where
    problems: dict[str, str]  # tool: why it cannot be used.
    guards: Guards = Guards()
    registries: str = ""  # a digest of the compiler's own, before any user code
    tested_versions: list[str] = []
    z3_memo_problem: str = ""
    # The variables that were read by importing the compiler, each with its fingerprint afterwards
    import_variables: dict[str, str] = {}


@message
class Unavailable(NamedTuple):
    """Reports a failure of the toolchain, for which no kernel is to blame."""

    message: str


@message
class Prepare(NamedTuple):
    """Tells a new worker which kind of job to prepare for. Answered by `Started`."""

    kind: str  # the name of a job's type


@message
class Started(NamedTuple):
    """Says that a worker has been forked."""

    pid: int


@message
class Exited(NamedTuple):
    """Says that a worker has ended."""

    pid: int
    status: int  # an exit status, or minus a signal


@message
class Assignment(NamedTuple):
    """Sets the limits of the job that follows it."""

    timeout: float
    memory_bytes: int
    z3_memo: bool = True  # the setting
    is_idle: bool = False  # nobody waits for the job, so it gives way to other programs


@message
class Log(NamedTuple):
    """A line from a server or a worker for the daemon's log."""

    message: str


@message
class Finished(NamedTuple):
    """Ends a job's results."""


# Elaboration


class Program(NamedTuple):
    """A user's file, with the paths, environment and GPUs that it is to see when it runs."""

    file: str
    module: str
    source: bytes
    kernel_lines: dict[str, int]  # every kernel in the file: the line of its `def`
    search_path: list[str]
    leading_path: list[str]  # the client's additions, searched before the interpreter's own
    trailing_path: list[str]  # and those searched after
    overlays: dict[str, bytes]  # unsaved buffers, by path
    cwd: str
    environ: dict[str, str]
    default_target: str
    device: Device
    machine: str = ""  # stands for its name, cores and memory
    may_skip_statements: bool = False  # the import runs only what the kernels need
    unconfined: bool = False  # the setting
    has_gpu: bool = True  # False for a CPU target on a machine without one
    gpus: Gpus = Gpus()  # none unless `device` is the client's own
    stated_gpu_count: int = 0  # the setting, for a machine without them
    process_group: ProcessGroup | None = None
    cores: list[int] = []
    optimize: int = 0


class Task(NamedTuple):
    """One specialization to elaborate."""

    kernel: str
    specialization: Specialization


@message
class Elaborate(NamedTuple):
    """Asks for the TIR of a file's kernels.

    Answered by `Imported`, then one `Elaborated` for each task, in order.
    """

    program: Program
    tasks: list[Task]


class Inputs(NamedTuple):
    """Everything that user code looked at, each with a fingerprint from `fingerprints`."""

    files: dict[str, str] = {}
    environ: dict[str, str] = {}
    surroundings: dict[str, str] = {}  # fields of the program: cwd, device, environ, machine
    imports: list[str] = []  # the top-level modules that were searched for, or `EVERY_MODULE`
    leading_path: list[str] = []  # the program's at the time
    trailing_path: list[str] = []
    unkeyed: str = ""  # why there may be other inputs, so that the result cannot be used again
    facts: dict[str, str] = {}  # by their names in `facts`
    toolchain_files: dict[str, str] = {}  # those of the compiler's packages, as of a late import
    reads_file_times: bool = False  # which no copy of the files need keep


@message
class Imported(NamedTuple):
    """Says that the import of the user's file is over, and its tasks begin."""


class Unit(NamedTuple):
    """A kernel's TIR with its options, which is the input of lowering."""

    name: str
    tir: bytes
    digest: str  # of the TIR without positions
    script: str  # the TIR, for people
    target: str
    out_idx: list[int] = []
    pass_configs: dict[str, str] = {}  # values in JSON
    device_flags: list[str] = []
    device_compiler: str = ""  # the kernel's own choice, if it makes one
    printed_digest: str = ""  # of the TIR as it prints, by which the first release's archives go
    prints_whole: bool = True  # False if other TIR may print the same


class Embedding(NamedTuple):
    """A serialized device module with a hole where the device binary goes."""

    before: bytes
    after: bytes
    size_fields: list[int]  # offsets in `before` of the 64-bit sizes that enclose the hole


class CompilerWarning(NamedTuple):
    """A warning in the compiler's own words, kept to be repeated in a program that tld serves."""

    channel: str  # a logger, a category of Python's warnings, or nothing for stderr
    message: str


@message
@stored_as(compiler_warnings="said")
class Lowered(NamedTuple):
    """The source code that lowering gave.

    Without a signature, lowering failed and the findings say why.
    """

    findings: list[Finding] = []
    signature: Signature | None = None
    device_source: str = ""
    device_sites: list[int] = []  # the site of each line of `device_source`
    host_source: str = ""
    embedding: Embedding | None = None  # None where device code is linked in, as for the CPU
    precompiled: bool = False  # the user's own callback has filled the embedding
    launches: list[Launch] = []
    instructions: list[str] = []  # the kinds that were chosen, such as WGMMA
    script: str = ""
    compiler_warnings: list[CompilerWarning] = []
    register_users: dict[
        str, list[RelatedSite]
    ] = {}  # by launch: its largest arrays, should it spill
    is_customized: bool = False  # by the user's callbacks or patches, which may have written C
    is_unverified: bool = False  # it rests on answers that stock's Z3 might not have given


@message
class Elaborated(NamedTuple):
    """The TIR of one task.

    Without a unit or an expansion, elaboration failed and the findings say why.
    """

    inputs: Inputs = Inputs()
    findings: list[Finding] = []
    args: dict[str, str] = {}  # reprs
    canonical: dict[str, str] | None = None  # keyword expressions that give this kernel again
    unit: Unit | None = None
    sites: list[Site] = []
    calling: CallingConvention = CallingConvention(launches=False)
    expansion: list[Specialization] = []  # what a sweep multiplies out to
    unfit: bool = False  # the arguments do not fit the signature
    missing: list[str] = []  # the arguments that are lacking, if `unfit`
    is_no_kernel: bool = False  # the function only looked like a kernel
    unservable: str = ""  # why the TIR may rest on pretence
    lowered: Lowered | None = None  # where only the user's own process could lower it
    names: dict[str, str] = {}  # for hover: the values of each `name` or `macro.name`
    own_target: str = ""  # the target that the kernel itself names, if it does
    import_failure: Finding | None = None  # it can be checked, but Python cannot import its file
    interface: str = ""  # for a rehearsed call: a digest of what its launches are checked against


# Lowering


@message
class Lower(NamedTuple):
    """Asks for a unit to be lowered. Answered by `Lowered`, then `Facts`, then `Listing`."""

    unit: Unit


@message
class TryLowering(NamedTuple):
    """Asks whether a unit lowers. Answered by `Lowered` alone, whose failure is not located."""

    unit: Unit


@message
class LocateCrash(NamedTuple):
    """Asks for the statement over which lowering crashed or hung. Answered by `Lowered`."""

    unit: Unit
    death: Finding


class StatementFacts(NamedTuple):
    """Describes what lowering made of one statement."""

    site: int
    tir: str
    lowered: str = ""
    instructions: list[str] = []  # WGMMA, TMA, a vector width and the like
    trip_count: str = ""
    inner: list[int] = []  # the sites of the statements in its body


class BufferFacts(NamedTuple):
    """Describes one buffer's shape, size and layout."""

    site: int
    name: str
    shape: list[str]
    dtype: str
    scope: str
    size_bytes: int | None = None  # of one stage
    stages: int = 1
    layout: str = ""
    thread_map: list[list[int]] = []  # for a fragment: the thread of each element, top left corner


@message
class Facts(NamedTuple):
    """The details that an editor shows. They follow `Lowered`, so no build waits for them."""

    statements: list[StatementFacts] = []
    buffers: list[BufferFacts] = []


@message
class Trace(NamedTuple):
    """Asks for the effect of each lowering pass. Answered by a `PassRun` for each."""

    unit: Unit


@message
class PassRun(NamedTuple):
    """The time that one pass took, and what it changed."""

    name: str
    seconds: float
    diff: str


# Device compile, host compile, link


class DeviceInput(NamedTuple):
    """Everything that a device compile depends on, apart from the toolchain."""

    source: str
    target: str
    flags: list[str]  # include folders are absolute
    headers: dict[str, bytes]  # the user's, by absolute path
    compiler: str  # auto, nvrtc or nvcc
    cwd: str = ""  # the client's, if the headers must be read where they are and not from copies
    may_cut: bool = True  # False if the result must need no verification
    system_headers: dict[str, str] = {}  # the fingerprints of those that are read where they are


@message
class ListHeaders(NamedTuple):
    """Asks the preprocessor which headers a device source includes. Answered by `Included`."""

    device: DeviceInput


@message
class Included(NamedTuple):
    """The headers that a device source includes."""

    headers: list[str]  # the user's, as the preprocessor spells them
    inputs: dict[str, str]  # the list holds while these do
    outcome: str = ""  # a digest of the preprocessed text, where the headers do not determine that
    in_place: bool = False
    is_complete: bool = True
    system_headers: list[str] = []  # on the system's include path, and perhaps the user's


class CompilerMessage(NamedTuple):
    """One error or warning of the device compiler."""

    severity: Severity
    message: str
    line: int  # in the device source, 0 if unknown
    header: str = ""  # the user's header that it is in
    header_line: int = 0


class RegisterUsage(NamedTuple):
    """The registers that one device function uses, and how much it spills."""

    registers: int
    spill_bytes: int


@message
class DeviceBinary(NamedTuple):
    """The result of a device compile. Without code, the compile failed and the messages say why."""

    compiler: str
    code: bytes = b""
    messages: list[CompilerMessage] = []
    usage: dict[str, RegisterUsage] = {}
    notice: str = ""  # for the user, about the compiler and not the kernel
    cut: str = ""  # the key of the headers' cut, until whole nvcc has confirmed the code
    why_slow: str = ""  # why the headers were not cut
    digest: str = ""  # of what a GPU loads of the code


@message
class HostObject(NamedTuple):
    """The result of a host compile."""

    code: bytes


@message
class ExpectCompile(NamedTuple):
    """Tells a waiting worker what its `Compile` is likely to resemble. It is not answered."""

    earlier: DeviceInput


@message
class Compile(NamedTuple):
    """Asks for a library to be compiled and linked.

    Answered by whichever of `DeviceBinary` and `HostObject` was not given, then `Linked`.
    """

    device: DeviceInput
    host_source: str
    embedding: Embedding | None
    binary: DeviceBinary | None = None
    host_object: HostObject | None = None


@message
class Verify(NamedTuple):
    """Asks for a library to be compiled again on whole headers.

    Answered by that `DeviceBinary`, and if its code differs, by `Linked`.
    """

    compile: Compile


@message
class Linked(NamedTuple):
    """The bytes of a loadable library."""

    code: bytes


@message
class CompileDevice(NamedTuple):
    """Asks for a device compile alone. Answered by a `DeviceBinary`."""

    device: DeviceInput
    ptx: bool = False  # stop there


class Unverified(NamedTuple):
    """Everything that a daemon needs to verify a library, even one that has left the store."""

    job: Compile
    lowered: Lowered  # as much of it as findings are made from
    device_key: str
    device_identity: str
    frontend: str
    python: str
    environ: dict[str, str]  # the toolchain's variables
    store: str  # the folder in which a program looks for the result
    unit: Unit | None = None  # if its lowering is unverified
    compiler_identity: str = ""

    @property
    def is_cut(self) -> bool:
        return bool(self.job.binary and self.job.binary.cut)


class Library(NamedTuple):
    """A loadable library with its manifest."""

    code: bytes
    signature: Signature
    target: str
    device_source: str
    compiler: str
    launches: list[Launch] = []
    findings: list[Finding] = []  # the device compiler's
    verification: Verification = ""
    digest: str = ""  # of what a GPU loads of it
    unverified: Unverified | None = None  # while its verification is pending
