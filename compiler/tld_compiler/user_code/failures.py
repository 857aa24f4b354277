"""Turns an exception from user code into a finding at the user's own line."""

import traceback

from tld._protocol.model import Finding, Position, RelatedSite, position_of
from tld_compiler.user_code.reads.input_log import InputLog

_MOST_CALLERS = 8


def finding_for(error: BaseException, log: InputLog) -> Finding:
    """Returns a finding on the innermost line of the user's, with its callers as related sites."""
    log.note_error(error)
    frames = [at for at, _ in _users_frames(error, log)]
    kind = type(error)
    code, message = "elaboration", f"{kind.__name__}: {error}".removesuffix(": ")
    if isinstance(error, SyntaxError) and error.filename and error.filename.startswith("/"):
        code, message = "syntax", f"{kind.__name__}: {error.msg}"
        frames.append(position_of(error, error.filename))
    elif isinstance(error, ImportError):
        code = "import"
    elif isinstance(error, MemoryError) or "std::bad_alloc" in message:
        code, message = "out-of-memory", "the kernel's Python code ran out of memory"
    callers = list(dict.fromkeys(reversed(frames[:-1])))
    return Finding(
        code,
        message,
        position=frames[-1] if frames else None,
        related=[
            RelatedSite("called from here", position=caller) for caller in callers[:_MOST_CALLERS]
        ],
        exception=f"{kind.__module__}:{kind.__qualname__}",
    )


def on_leading_import(finding: Finding, error: BaseException, log: InputLog) -> Finding:
    """Moves a failure in another module's top level to the import that led to that module."""
    frames = _users_frames(error, log)
    cause, own = finding.position, log.program.file
    importing = any(name == "<module>" and at.file != own for at, name in frames)
    if not frames or not cause or cause.file == own or not (importing or finding.code == "syntax"):
        return finding
    positions = [at for at, _ in frames]
    leading = next((at for at in reversed(positions) if at.file == own), positions[0])
    if (leading.file, leading.line) == (cause.file, cause.line):
        return finding
    others = [remark for remark in finding.related if remark.position != leading]
    return finding._replace(
        code="import",
        position=leading,
        related=[RelatedSite("the import fails here", position=cause), *others],
        fix=None,
    )


def _users_frames(error: BaseException, log: InputLog) -> list[tuple[Position, str]]:
    """Returns the position and function name of each of the user's frames, outermost first."""
    # Columns are left out, since TileLang compiles a dedented copy of a function.
    return [
        (Position(file, line or 1), frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if (file := frame.f_code.co_filename).startswith("/")
        and not log.is_toolchain(file)
        and (file.endswith(".py") or file == log.program.file)  # tvm-ffi adds frames for C++
    ]
