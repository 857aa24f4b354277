"""Implements the observer, a process that sees each system call of a worker before Linux runs it.

It writes a fingerprint of whatever is read to the access log, and refuses what would do harm. Since
it sits below Python and the C library, no bound reference or native reader gets round it.
"""

import contextlib
import errno
import os
import re
import stat
import struct
from collections.abc import Callable
from typing import NamedTuple

from tld import _paths
from tld._protocol import access_log, fingerprints
from tld._protocol.access_log import AccessKind
from tld._protocol.fingerprints import CONTENT, LINK, LISTING, MODIFIED, PRESENT, STAT
from tld_compiler.user_code.sandbox import syscalls
from tld_compiler.user_code.sandbox.seccomp import WRITE_FLAGS
from tld_compiler.user_code.sandbox.syscalls import Effect, PathArgument, Syscall

# A look at this path tells the observer that children may start.
ALLOW_CHILDREN = "/proc/self/tld/allow-children"
MIRROR = "written"  # in the worker's folder: where Python's writes go
HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/stdout", "/dev/stderr")

_LARGE_FILE_BYTES = 16 << 20
_AT_CWD, _NOFOLLOW = -100, 0x100
_NO_INPUTS = (*HARMLESS_DEVICES, "/dev/tty")
_SIGNAL_ACTION = struct.Struct("=QQ")  # the handler and the flags, with which `sigaction` begins
_SUN_PATH_OFFSET = 2  # in `struct sockaddr_un`
_SIG_IGN, _SA_RESTART = 1, 0x1000_0000
# Counters and random numbers, which differ at each read
_EVER_CHANGING = re.compile(
    r"/proc/(?:\w*stat|\w*stats|\w*info|uptime|loadavg|net/.*|sys/kernel/random/uuid)"
    r"|/sys/fs/cgroup/.*\.(?:stat|current|usage\w*)|/sys/devices/.*/(?:meminfo|\w*cur_freq)"
)
_OF_A_PROCESS = re.compile(r"/proc/(?:self|thread-self|\d+)(?:/|$)(\w*)")
# The C library asks these sockets for users' names, and could give a wrong one if it were refused.
_NAME_SERVICES = ("/var/run/nscd/", "/var/lib/sss/", "/run/systemd/userdb/")


class ObserverSettings(NamedTuple):
    """Tells an observer about its worker."""

    pid: int
    folder: str  # the worker's own
    writable: str
    unwatched: list[str]  # folders that the toolchain's identity covers
    has_landlock: bool
    cores: list[int] = []  # the client's CPU affinity


class SystemCall(NamedTuple):
    """A system call that waits for the observer's answer, with its raw arguments."""

    pid: int
    number: int
    arguments: tuple[int, ...]


def is_unwatched(path: str, folders: tuple[str, ...]) -> bool:
    """Returns whether a path lies in one of the folders, each of which ends in a slash.

    A `site-packages` inside one does not count, since the standard library may hold one.
    """
    for folder in folders:
        if f"{path}/".startswith(folder):
            rest = "/" + path[len(folder) :]
            if not _paths.is_installed(rest) and "/../" not in f"{rest}/":
                return True
    return False


class Observer:
    """Decides on each system call. A handler returns an `errno` to refuse its call, or None."""

    def __init__(self, settings: ObserverSettings) -> None:
        self._settings = settings
        self._unwatched = tuple(f"{folder}/" for folder in settings.unwatched)
        self._mirror = f"{settings.folder}/{MIRROR}"
        self._access_log = os.open(
            f"{settings.folder}/{access_log.FILE_NAME}", os.O_WRONLY | os.O_APPEND
        )
        self._noted: set[tuple[int, str, tuple[str, ...]]] = set()
        self._children_allowed = False
        self._has_chosen_cores = False
        self._handlers: dict[Effect, Callable[[SystemCall, Syscall], int | None]] = {
            Effect.OPEN: self._open,
            Effect.STAT: self._stat,
            Effect.LSTAT: self._stat,
            Effect.ACCESS: self._access,
            Effect.LIST: self._list,
            Effect.ASK_CWD: lambda *_: self._write(AccessKind.SURROUNDING, "cwd"),
            Effect.ASK_MACHINE: lambda *_: self._write(AccessKind.SURROUNDING, "machine"),
            Effect.ASK_CORES: self._ask_cores,
            Effect.CHOOSE_CORES: self._choose_cores,
            Effect.CHANGE: self._change,
            Effect.CHANGE_STATUS: self._change,
            Effect.EXECUTE: self._execute,
            Effect.SIGNAL: self._signal,
            Effect.HANDLE_SIGNAL: self._handle_signal,
            Effect.SOCKET: lambda *_: self._refuse("use the network"),
            Effect.SEND: lambda *_: self._refuse("use the network"),
            Effect.CONNECT: self._connect,
        }

    def answer(self, call: SystemCall) -> int | None:
        """Returns the error that the call fails with, or None to let it go on."""
        syscall = syscalls.WATCHED.get(call.number)
        if syscall is None:
            self._write(AccessKind.UNKEYED, f"it makes system call {call.number}")
            return None
        try:
            return self._handlers[syscall.effect](call, syscall)
        except (OSError, OverflowError, struct.error):  # a child's memory may be closed to us
            self._write(AccessKind.UNKEYED, f"the arguments of its `{syscall.name}` cannot be read")
            is_change = syscall.effect in (Effect.CHANGE, Effect.CHANGE_STATUS, Effect.CONNECT)
            is_change |= syscall.effect == Effect.OPEN and bool(_flags(call, syscall) & WRITE_FLAGS)
            is_checked = self._settings.has_landlock and syscall.effect in (
                Effect.OPEN,
                Effect.CHANGE,
            )
            return errno.EACCES if is_change and not is_checked else None

    def _open(self, call: SystemCall, syscall: Syscall) -> int | None:
        path, flags = self._path(call, syscall.paths[0]), _flags(call, syscall)
        if not flags & WRITE_FLAGS:
            self._note_read(call, path, CONTENT, *([LINK] if flags & os.O_NOFOLLOW else []))
            return None
        if path in HARMLESS_DEVICES or self._is_writable(os.path.realpath(path)):
            return None
        if path.startswith("/dev/shm/sem."):
            return errno.EACCES  # a lock between processes, which tqdm and others do without
        if flags & os.O_RDWR and not flags & os.O_TRUNC:
            return self._refuse(f"change {path}", subject=path)
        return self._refuse(f"change {path}")

    def _stat(self, call: SystemCall, syscall: Syscall) -> None:
        path = self._path(call, syscall.paths[0])
        if path == ALLOW_CHILDREN:
            self._children_allowed = True
        elif syscall.effect == Effect.STAT and not _flags(call, syscall) & _NOFOLLOW:
            self._note_read(call, path, STAT, MODIFIED)
        # Resolving a scratch file's path passes the daemon's folder, which goes when that stops.
        elif not _paths.is_virtual(path) and path != os.path.dirname(self._settings.writable):
            self._note_read(call, path, LINK)

    def _access(self, call: SystemCall, syscall: Syscall) -> None:
        kind = PRESENT if _flags(call, syscall) == os.F_OK else STAT
        self._note_read(call, self._path(call, syscall.paths[0]), kind)

    def _list(self, call: SystemCall, syscall: Syscall) -> None:
        self._note_read(call, self._path(call, syscall.paths[0]), LISTING, MODIFIED)

    def _ask_cores(self, call: SystemCall, syscall: Syscall) -> None:
        """Moves the worker to the client's cores. Workers that never ask stay spread out."""
        self._write(AccessKind.SURROUNDING, "machine")
        cores = self._settings.cores
        if cores and not self._has_chosen_cores:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(call.pid, cores)
            if os.sched_getaffinity(call.pid) != set(cores):
                why = "it asks for its CPU affinity, and the daemon may not use the client's cores"
                self._write(AccessKind.PRETENCE, why, why)

    def _choose_cores(self, call: SystemCall, syscall: Syscall) -> None:
        self._has_chosen_cores = True

    def _change(self, call: SystemCall, syscall: Syscall) -> int | None:
        changes_contents = syscall.name in ("creat", "truncate")
        follows_links = changes_contents or syscall.effect == Effect.CHANGE_STATUS
        for argument in syscall.paths:
            path = self._path(call, argument)
            folder, name = os.path.split(path)
            real = os.path.realpath(path) if follows_links else f"{os.path.realpath(folder)}/{name}"
            if syscall.name.startswith("mkdir") and os.path.lexists(path):
                self._note_read(call, path, PRESENT)
                return errno.EEXIST
            if not self._is_writable(real):
                return self._refuse(f"change {path}")
        return None

    def _execute(self, call: SystemCall, syscall: Syscall) -> int | None:
        if not self._children_allowed:
            return self._refuse("start a process")
        self._note_read(call, self._path(call, syscall.paths[0]), STAT)
        self._write(AccessKind.SURROUNDING, "environ")
        return None

    def _signal(self, call: SystemCall, syscall: Syscall) -> int | None:
        target, number = _signed(call.arguments[0]), call.arguments[1]
        with contextlib.suppress(ProcessLookupError):
            if number and target and os.getpgid(abs(target)) != os.getpgid(call.pid):
                return self._refuse("signal another process")
        return None

    def _handle_signal(self, call: SystemCall, syscall: Syscall) -> None:
        """Adds `SA_RESTART` to a new handler.

        A call that waits for the observer can be interrupted. It would then fail with EINTR, which
        no caller of `stat` or `getcwd` expects.
        """
        if address := call.arguments[1]:
            with open(f"/proc/{call.pid}/mem", "r+b", buffering=0) as memory:
                action = os.pread(memory.fileno(), _SIGNAL_ACTION.size, address)
                handler, flags = _SIGNAL_ACTION.unpack(action)
                if handler > _SIG_IGN and not flags & _SA_RESTART:
                    action = _SIGNAL_ACTION.pack(handler, flags | _SA_RESTART)
                    os.pwrite(memory.fileno(), action, address)

    def _connect(self, call: SystemCall, syscall: Syscall) -> int | None:
        """Refuses all but the name services. Only Unix sockets get this far."""
        path = _string_at(call.pid, call.arguments[1] + _SUN_PATH_OFFSET)
        if syscall.name != "connect" or not path.startswith("/"):
            return self._refuse("use the network")
        if not os.path.exists(path):
            return errno.ENOENT
        if not path.startswith(_NAME_SERVICES):
            return self._refuse("use the network")
        self._write(AccessKind.SURROUNDING, "machine")
        return None

    def _note_read(self, call: SystemCall, path: str, *kinds: str) -> None:
        """Logs a read of these kinds, as a fingerprint, a volatile read or pretence."""
        if not path or path in _NO_INPUTS or is_unwatched(path, self._unwatched):
            return
        if of_process := _OF_A_PROCESS.match(path):
            self._note_own_process(path, of_process[1])
            return
        if CONTENT in kinds and (why := _why_volatile(path)):
            self._write(AccessKind.UNKEYED, f"it reads {path}, {why}")
            if _paths.is_virtual(path):
                return
        if CONTENT in kinds:  # takes back a refused read-write open, which SQLite retries like this
            self._write(AccessKind.PRETENCE, path)
        if self._is_mirrored(path, kinds):
            why = f"it looks at {path} after a write to it, which tld has kept from the disk"
            self._write(AccessKind.PRETENCE, why, why)
        if (call.pid, path, kinds) not in self._noted:
            self._noted.add((call.pid, path, kinds))
            self._write(AccessKind.FILE, path, " ".join(self._fingerprints(path, kinds)))

    def _note_own_process(self, path: str, part: str) -> None:
        if part in ("environ", "cmdline"):
            self._write(
                AccessKind.PRETENCE, part, f"it reads {path}, which is that of tld's worker"
            )
        elif part not in ("exe", "maps", "fd"):  # the loader and backtraces read these
            self._write(AccessKind.UNKEYED, f"it reads {path}")

    def _fingerprints(self, path: str, kinds: tuple[str, ...]) -> list[str]:
        """Returns the fingerprints that vouch for these kinds of read of a path."""
        found = [fingerprints.look(path, kind) for kind in kinds if kind in (LINK, PRESENT)]
        if kinds == (PRESENT,) or (kinds == (LINK,) and found != [LINK]):
            return found
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return [*found, fingerprints.ABSENT]
        if _paths.is_virtual(path):
            found.append(PRESENT)
        else:
            found.append(fingerprints.of_status(status))
        if stat.S_ISDIR(status.st_mode):
            wanted = [LISTING] if _paths.is_virtual(path) else [LISTING, MODIFIED]
            found += [fingerprints.look(path, kind) for kind in wanted if kind in kinds]
        elif CONTENT in kinds:
            found += self._contents(path, status)
        return found

    def _contents(self, path: str, status: os.stat_result) -> list[str]:
        """Returns a fingerprint of the contents, or none where the far cheaper status will do."""
        is_settled = fingerprints.is_settled(status) and not _paths.is_virtual(path)
        is_hashable = stat.S_ISREG(status.st_mode) and status.st_size <= _LARGE_FILE_BYTES
        if is_hashable and not (is_settled and _paths.is_installed(path)):
            return [fingerprints.look(path, CONTENT)]
        return []

    def _is_mirrored(self, path: str, kinds: tuple[str, ...]) -> bool:
        """Returns whether this read misses a write that went to the mirror.

        Python's own reads of a written file go to the mirror, and never come here.
        """
        if not os.path.exists(self._mirror):
            return False
        written = self._mirror + os.path.normpath(path)
        if LISTING in kinds and os.path.isdir(written):
            return not set(os.listdir(written)) <= set(os.listdir(path))
        return os.path.isfile(written) and kinds != (LINK,)

    def _is_writable(self, real: str) -> bool:
        return _paths.is_within(os.path.normpath(real), self._settings.writable)

    def _path(self, call: SystemCall, argument: PathArgument) -> str:
        """Returns a path argument made absolute, with its links and `..` as they were spelled."""
        address = 0 if argument.path is None else call.arguments[argument.path]
        path = _string_at(call.pid, address) if address else ""
        if path.startswith("/"):
            return path
        descriptor = (
            _AT_CWD if argument.folder is None else _signed(call.arguments[argument.folder])
        )
        if descriptor != _AT_CWD:
            folder = os.readlink(f"/proc/{call.pid}/fd/{descriptor}")
        elif path:
            self._write(AccessKind.SURROUNDING, "cwd")
            folder = os.readlink(f"/proc/{call.pid}/cwd")
        else:
            return ""
        return folder if path in ("", ".") else os.path.join(folder, path.removeprefix("./"))

    def _refuse(self, action: str, subject: str = "") -> int:
        """Logs a refusal as pretence, and returns its error. A read of `subject` takes it back."""
        self._write(
            AccessKind.PRETENCE, subject or action, f"it tries to {action}, which tld refuses"
        )
        return errno.EACCES

    def _write(self, entry: AccessKind, name: str, value: str = "") -> None:
        try:
            access_log.append(self._access_log, entry, name, value)
        except OSError:
            os._exit(1)  # the worker notices, and trusts nothing that it has seen


def _why_volatile(path: str) -> str:
    """Returns why no fingerprint can vouch for a file's contents, or "" if one can."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    if _EVER_CHANGING.fullmatch(path):
        return "which is always changing"
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return "which is a device or a pipe"
    if status.st_size > _LARGE_FILE_BYTES and not fingerprints.is_settled(status):
        return "which is large and still changing"
    return ""


def _flags(call: SystemCall, syscall: Syscall) -> int:
    return 0 if syscall.flags is None else call.arguments[syscall.flags] & 0xFFFF_FFFF


def _signed(argument: int) -> int:
    """Returns the C `int` that a register holds."""
    return ((argument & 0xFFFF_FFFF) ^ 0x8000_0000) - 0x8000_0000


def _string_at(pid: int, address: int) -> str:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, 4096, address).partition(b"\0")[0])
    finally:
        os.close(memory)
