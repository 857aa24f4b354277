"""Lists every diagnostic code. A test compares the list in docs/diagnostics.md with this one."""

from typing import NamedTuple

from tld._protocol.model import Severity


class DiagnosticCode(NamedTuple):
    """One row of the table of diagnostics."""

    severity: Severity  # the usual one
    summary: str
    help: str


def _error(summary: str, help: str) -> DiagnosticCode:
    return DiagnosticCode("error", summary, help)


def _warning(summary: str, help: str) -> DiagnosticCode:
    return DiagnosticCode("warning", summary, help)


def _info(summary: str, help: str) -> DiagnosticCode:
    return DiagnosticCode("info", summary, help)


CODES = {
    "syntax": _error("The file, or a module that it imports, does not parse", "Mend the line"),
    "import": _error("An import failed", "Install the module, or set `python`"),
    "elaboration": _error("The kernel's Python raised an exception", "Mend the line"),
    "expired-name": _error(
        "A value outlives the run-time block that bound it", "Use `T.alloc_var`"
    ),
    "missing-return": _error("The result of a macro with no `return` is used", "Return the value"),
    "undefined-kernel": _error(
        "Importing the file does not define the kernel", "Move it out of its condition"
    ),
    "bad-directive": _error("A `# tld:` comment cannot be read", "Write `# tld: name=value`"),
    "bad-argument": _error("The arguments do not fit the signature", "Mend the directive"),
    "bad-option": _error(
        "A build option is not valid", "Mend the target, `out_idx`, config or flag"
    ),
    "pretence": _error("The TIR may rest on made-up data", "Pass an argument, or use `tld run`"),
    "semantic": _error("TileLang's checks reject a loop or an access", "Follow the message"),
    "layout": _error("Layout inference failed", "Take a fix that is offered"),
    "lowering": _error("Another pass or the code generator failed", "`tld inspect --stage passes`"),
    "unreadable": _error("A kernel file cannot be read, or is over 8 MiB", "`exclude` it"),
    "missing-compiler": _error("The file needs apache-tvm", "Install the `tvm` extra"),
    "unbound-gpu-code": _error("TVMScript uses GPU memory on the host", "Bind the loop to threads"),
    "device-compile": _error("The device compiler rejects the code", "`tld inspect --stage cuda`"),
    "launch": _error("The kernel failed when `tld bench` ran it", "Try other sizes with `--input`"),
    "sanitizer": _error("compute-sanitizer saw a fault on the GPU", "Follow the message"),
    "crash": _error("The job died of a signal, or exited", "Rewrite the line that is named"),
    "timeout": _error("The job ran for too long", "Mend the loop, or raise `timeout`"),
    "out-of-memory": _error("The kernel's Python ran out of memory", "Allocate less at import"),
    "shared-memory-limit": _error("Too much shared memory", "Use fewer stages or smaller tiles"),
    "thread-limit": _error("Over 1,024 threads in a block, or 64 along z", "Use fewer threads"),
    "grid-limit": _error("Over 2³¹ − 1 blocks along x, or 65,535 along y or z", "Put it on x"),
    "cluster-limit": _error(
        "A cluster has over 16 blocks, or does not divide the grid", "Resize one of them"
    ),
    "settings": _error("The settings are not valid", "Mend the key that is named"),
    "toolchain": _error("A compiler or the daemon is missing or broken", "`tld doctor`"),
    "stale-record": _error("The records file names a kernel that is gone", "Delete the entry"),
    "no-compile": _error("The kernel is not built, and may not be", "Record it, and `tld build`"),
    "autotune": _error("The autotuner has no value for a scalar input", "Pass `supply_prog`"),
    "launch-arguments": _error("A call passes what the kernel does not take", "Mend the call"),
    "gradient-count": _error(
        "A `backward` returns too few or too many gradients", "Return one for each argument"
    ),
    "data-race": _warning(
        "Threads or blocks touch an element in no order", "Sync, or use an atomic"
    ),
    "deadlock": _warning("A barrier or an mbarrier can never complete", "Mend its count or place"),
    "invalid-operand": _warning(
        "An instruction gets an operand that PTX does not allow", "Follow the message"
    ),
    "unwritten-output": _warning("Some or all of an output is never written", "Use `T.ceildiv`"),
    "unread-input": _warning(
        "Every block or trip reads the same part of an input", "Add the offset"
    ),
    "padded-reduction": _warning("A max or a min takes in a tile's zero padding", "Mask the tail"),
    "whole-buffer-atomic": _warning(
        "An atomic on a whole buffer drops threads' values", "Name an element"
    ),
    "shifted-warp-index": _warning(
        "Warp specialization has shifted a warp's index", "Use `T.get_thread_binding`"
    ),
    "random-trip-count": _warning("The autotuner times random loop lengths", "Pass `supply_prog`"),
    "copy-extents": _warning("The two sides of a `T.copy` differ in size", "Slice both alike"),
    "index-overflow": _warning("An index does not fit in int32", "Use `T.int64`"),
    "tma-pitch": _warning("TMA will refuse a tensor's row pitch", "Pad the rows to 16 bytes"),
    "thread-extents": _warning("TVMScript binds one axis with two extents", "Guard the shorter"),
    "out-of-bounds": _warning("An index or a region leaves its buffer", "Guard it, or resize"),
    "uninitialized": _warning("A buffer is read before anything writes it", "`T.clear` it first"),
    "rebound-name": _warning("A Python number is rebound at run time", "Use `T.alloc_var`"),
    "zero-extent": _warning("A buffer, a grid or a loop has size 0", "Use `T.ceildiv` for `//`"),
    "not-vectorized": _warning("A `T.vectorized` loop runs serially", "Make accesses contiguous"),
    "register-spill": _warning(
        "Registers spill to local memory", "Use smaller tiles, more threads"
    ),
    "suspicious-statement": _warning("TileLang drops a statement or a value", "Remove or use it"),
    "device-warning": _warning("The device compiler warns of your own C++", "Follow the message"),
    "module-error": _warning("A top-level statement raises", "Mend it, or nothing can be built"),
    "no-kernel-reached": _warning(
        "A named script or test fails before any kernel", "Mend the line"
    ),
    "dry-run-failed": _warning("The dry run did not finish", "Check again, or `tld logs`"),
    "calls-left-out": _warning("A limit leaves some of a kernel's calls unchecked", "Raise it"),
    "runtime-call": _warning("A TVMScript library calls a foreign function", "Register it"),
    "unspecialized": _info("No source gives the kernel arguments", "Add a directive"),
    "not-covered": _info("The dry run gave up part of the way", "Follow the message"),
    "uncoalesced": _info("A warp's request touches too many sectors", "Access neighbours together"),
    "bank-conflict": _info("A shared access is served in several passes", "Pad or swizzle"),
    "slow-gemm": _info("A gemm misses the target's best instruction", "Follow the message"),
    "compiler-note": _info("One of TileLang's passes printed a warning", "Follow the message"),
    "default-schedule": _info("TVMScript with no bindings gets dlight's schedule", "Bind threads"),
    "untrusted": _info("The editor does not run code from this folder", "`tld trust`"),
}

# The codes that say that a check has left out much of a kernel. `--strict` fails on each.
PARTLY_CHECKED = ("calls-left-out", "dry-run-failed", "not-covered")
