"""Refuses at Python's level what the other layers refuse below it, through an audit hook.

Here the error can say why, and it works on every machine.
"""

import contextlib
import errno
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from tld import _paths
from tld_compiler.user_code.sandbox.observer import ALLOW_CHILDREN, HARMLESS_DEVICES
from tld_compiler.user_code.sandbox.seccomp import OWN_CALL, WRITE_FLAGS

_CHILDREN = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "os.forkpty"}
_VERSION_QUERY = re.compile(r"([\w./+-]*/)?(nvcc|ptxas) (--version|-V)")
_NETWORK = {"socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo"}
_SIGNALS = {"os.kill", "os.killpg"}
# By audit event: the index of each path among its arguments, and the index of that path's `dir_fd`
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.utime": [(0, 3)],
    "os.truncate": [(0, None)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "open": [(0, None)],
}
_WATCHED = frozenset({*_CHILDREN, *_NETWORK, *_SIGNALS, *_CHANGES})

_children_allowed = False


def install(scratch: str, on_refusal: Callable[[str], None]) -> None:
    """Adds the hook, for good. `on_refusal` gets the reason for each refusal."""
    scratch = os.path.realpath(scratch)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in _WATCHED and (action := _forbidden_action(event, args, scratch)):
            on_refusal(f"it tries to {action}, which tld refuses")
            raise PermissionError(errno.EACCES, f"tld does not let a kernel file {action}")

    sys.addaudithook(audit)


@contextlib.contextmanager
def children_allowed() -> Iterator[None]:
    """Lets a block start processes. It is for a compile callback, which must run a compiler."""
    global _children_allowed
    _children_allowed = True
    try:
        yield
    finally:
        _children_allowed = False


def _forbidden_action(event: str, args: tuple[Any, ...], scratch: str) -> str:
    """Returns what an event does that is forbidden, such as "use the network", or ""."""
    if event in _NETWORK:
        return "use the network"
    if event in _SIGNALS:
        pid, signal = args
        return "signal another process" if signal and pid != os.getpid() else ""
    if event in _CHILDREN:
        if not (_children_allowed or _asks_for_version(event, args) or _is_compilers_own()):
            return "start a process"
        if event != "os.fork":
            with contextlib.suppress(OSError):
                os.readlink(ALLOW_CHILDREN)
        return ""
    if event == "open":
        _, _, flags = args
        if not flags & WRITE_FLAGS:
            return ""
    for at, folder in _CHANGES[event]:
        path = _real(args[at], args[folder] if folder else None)
        if path and path not in HARMLESS_DEVICES and not _paths.is_within(path, scratch):
            return f"change {path}"
    return ""


def _asks_for_version(event: str, args: tuple[Any, ...]) -> bool:
    """Returns whether a process is only `nvcc --version`, by which libraries choose their code."""
    if event not in ("subprocess.Popen", "os.posix_spawn"):
        return False
    _, argv, *_ = args
    words = list(map(os.fsdecode, argv))
    match words:
        case ["/bin/sh", "-c", command, *_]:
            words = command.split()
    return bool(_VERSION_QUERY.fullmatch(" ".join(words)))


def _real(path: Any, folder: int | None) -> str:
    """Returns the real path that an event's argument names, or "" for an open descriptor."""
    if isinstance(path, int):  # it was checked when it was opened
        return ""
    text = os.fsdecode(path)
    if text in HARMLESS_DEVICES:
        return text
    is_relative_to_cwd = folder is None or folder < 0 or folder == OWN_CALL
    base = "/proc/self/cwd" if is_relative_to_cwd else f"/proc/self/fd/{folder}"
    return os.path.realpath(os.path.join(base, text))


def _is_compilers_own() -> bool:
    """Returns whether tld, the compiler or the standard library's probing wants the child."""
    frame: FrameType | None = sys._getframe(3)  # the caller of the audited function
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module in ("platform", "ctypes.util") or package in ("tld_compiler", "tilelang", "tvm"):
            return True
        if package not in sys.stdlib_module_names:
            return False
        frame = frame.f_back
    return False
