"""Defines an exception for each thing that can be at fault: request, toolchain or kernel."""

import errno
import re

from tld._protocol.model import Diagnostic

_MACHINE_ERRNOS = (
    *(errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOBUFS),
    *(errno.EAGAIN, errno.EINTR, errno.EIO, errno.ESTALE, errno.ETIMEDOUT),
)
# How C++, torch, the loader and threads say the same.
_MACHINE_WORDS = re.compile(
    "std::bad_alloc|(?:can't|cannot) allocate memory|failed to map segment|can't start new thread"
    "|no space left on device|too many open files",
    re.IGNORECASE,
)


class UsageError(ValueError):
    """A path, an address, an argument or a setting is bad."""


class ToolchainFault(RuntimeError):
    """A compiler is missing or broken, or the daemon cannot be reached."""


class CompileError(Exception):
    """A kernel does not compile.

    `diagnostics` holds one dictionary for each message, as `tld check --json` prints them.
    """

    __module__ = "tld"

    def __init__(self, diagnostics: list[Diagnostic]) -> None:
        from tld import _rendering

        super().__init__(diagnostics)
        self.diagnostics = [_rendering.as_json(diagnostic) for diagnostic in diagnostics]
        self._text = "\n" + "\n\n".join(
            _rendering.as_text(diagnostic) for diagnostic in diagnostics
        )

    def __str__(self) -> str:
        return self._text


def is_machine_failure(error: BaseException | None) -> bool:
    """Returns whether an error or a cause of it is a lack of resources or a failure of a device.

    The same work may succeed next time, so nothing that follows from such an error is stored.
    """
    pending, seen = [error], set()
    while pending:
        if (one := pending.pop()) is None or id(one) in seen:
            continue
        seen.add(id(one))
        is_of_system = isinstance(one, OSError) and one.errno in _MACHINE_ERRNOS
        words = " ".join(part for part in one.args if isinstance(part, str))
        if is_of_system or isinstance(one, MemoryError) or _MACHINE_WORDS.search(words):
            return True
        members = one.exceptions if isinstance(one, BaseExceptionGroup) else ()
        pending += [one.__cause__, one.__context__, *members]
    return False
