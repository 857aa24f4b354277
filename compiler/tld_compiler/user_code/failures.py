"""Turns an exception from user code into a finding at the user's own line."""

import traceback

from tld._protocol.model import Finding, Position, RelatedSite, position_of
from tld_compiler.user_code.reads.input_log import InputLog


def finding_for(error: BaseException, log: InputLog) -> Finding:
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
        related=[RelatedSite("called from here", position=caller) for caller in callers[:8]],
        exception=f"{kind.__module__}:{kind.__qualname__}",
    )


def on_leading_import(finding: Finding, error: BaseException, log: InputLog) -> Finding:
    """If another module failed while it was imported, move the finding to the first import."""
    frames = _users_frames(error, log)
    cause, own = finding.position, log.program.file
    importing = any(name == "<module>" and at.file != own for at, name in frames)
    if not frames or not cause or cause.file == own or not (importing or finding.code == "syntax"):
        return finding
    leading = next((at for at, _ in reversed(frames) if at.file == own), frames[0][0])
    if leading[:2] == cause[:2]:
        return finding
    others = [remark for remark in finding.related if remark.position != leading]
    return finding._replace(
        code="import",
        position=leading,
        related=[RelatedSite("the import fails here", position=cause), *others],
        fix=None,
    )


def _users_frames(error: BaseException, log: InputLog) -> list[tuple[Position, str]]:
    """Outermost first, each with its function's name."""
    # Whole lines: TileLang compiles a dedented copy of a function, with other columns.
    return [
        (Position(file, line or 1), frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if (file := frame.f_code.co_filename).startswith("/")
        and not log.is_toolchain(file)
        and (file.endswith(".py") or file == log.program.file)  # tvm-ffi adds frames for C++
    ]
