"""Keeps user code from harming anything outside the worker's scratch folder, by accident.

`files` redirects the usual ways of writing. The others are refused: by Landlock where the kernel
has it, which also stops native code, and by an audit hook in any case.
"""

import contextlib
import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tld_compiler.user.inputs import Ledger

HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/stdout", "/dev/stderr")
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

_CHILDREN = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "os.forkpty"}
_NETWORK = {"socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo"}
_SIGNALS = {"os.kill", "os.killpg"}
# Event: for each path among its arguments, its index and that of the folder it is relative to.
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
    "sqlite3.connect": [(0, None)],
    "open": [(0, None)],
}
_WATCHED = frozenset({*_CHILDREN, *_NETWORK, *_SIGNALS, *_CHANGES})

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0x1FF << 4

_libc = ctypes.CDLL(None, use_errno=True)
_children_allowed = False


def landlock_version() -> int:
    """0 where the kernel lacks it."""
    return max(0, int(_libc.syscall(_CREATE_RULESET, None, 0, 1)))


def confine(ledger: Ledger, scratch: str) -> None:
    scratch = os.path.realpath(scratch)
    _landlock(scratch)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event not in _WATCHED or (event == "open" and not args[2] & WRITE_FLAGS):
            return
        refused: object
        if event in _CHANGES:
            paths = (
                _real(args[at], args[folder] if folder else -1) for at, folder in _CHANGES[event]
            )
            outside = [
                p for p in paths if p and not p.startswith((f"{scratch}/", *HARMLESS_DEVICES))
            ]
            refused = outside and f"change {outside[0]}"
        elif event in _NETWORK:
            refused = "use the network"
        elif event in _SIGNALS:
            refused = args[1] and args[0] != os.getpid() and "signal another process"
        else:
            refused = not (_children_allowed or _is_compilers_own()) and "start a process"
        if refused:
            ledger.note_pretence(f"it tries to {refused}, which tld refuses")
            raise PermissionError(errno.EACCES, f"tld does not let a kernel file {refused}")

    sys.addaudithook(audit)


@contextlib.contextmanager
def children_allowed() -> Iterator[None]:
    """For a compile callback, whose job is to run a compiler."""
    global _children_allowed
    _children_allowed = True
    try:
        yield
    finally:
        _children_allowed = False


def _real(path: Any, folder: int | None) -> str:
    if isinstance(path, int):  # it was checked when it was opened
        return ""
    text = os.fsdecode(path)
    if text in HARMLESS_DEVICES:
        return text
    base = "/proc/self/cwd" if folder is None or folder < 0 else f"/proc/self/fd/{folder}"
    return os.path.realpath(os.path.join(base, text))


def _is_compilers_own() -> bool:
    """Whether it is tld, the compiler or the standard library's probing that wants a child."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module in ("platform", "ctypes.util") or package in ("tld_compiler", "tilelang", "tvm"):
            return True
        if package not in sys.stdlib_module_names:
            return False
        frame = frame.f_back
    return False


def _landlock(scratch: str) -> None:
    if not (version := landlock_version()):
        return
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    handled = on_files | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0)
    ruleset = _libc.syscall(_CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    if ruleset < 0:
        return
    for path, allowed in ((scratch, handled), (os.devnull, on_files)):
        beneath = os.open(path, os.O_PATH)
        _libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, beneath), 0)
        os.close(beneath)
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _libc.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
