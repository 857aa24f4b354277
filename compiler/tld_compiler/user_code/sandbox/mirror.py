"""Sends Python's writes to a mirror in the worker's folder, where its later reads find them.

Native code knows nothing of the mirror. Its writes are refused, and the observer notes pretence if
it looks at a file that Python has written.

The worker's folder is also its temporary folder, so that native code has a place to write. What
Python does not find there, it reads from the client's temporary folder.
"""

import builtins
import errno
import io
import os
import shutil
import stat
import sys
from typing import Any

from tld import _paths
from tld._protocol import fingerprints
from tld_compiler.user_code.reads.input_log import InputLog
from tld_compiler.user_code.sandbox import unobserved
from tld_compiler.user_code.sandbox.observer import HARMLESS_DEVICES, MIRROR
from tld_compiler.user_code.sandbox.seccomp import OWN_CALL, WRITE_FLAGS

_MAX_COPY_BYTES = 64 << 20
# These modules only check that source files exist, and the imports have noted those files already.
_INTROSPECTION = ("linecache", "inspect")

_open, _os_open, _mkdir = open, os.open, os.mkdir
_unlink, _rmdir, _replace = os.unlink, os.rmdir, os.replace


class Mirror:
    """Replaces `open` and the file functions of `os` with ones that use the mirror."""

    def __init__(self, log: InputLog, folder: str) -> None:
        self._log = log
        self._scratch = os.path.dirname(folder)
        self._temporary_prefix = f"{folder}/"
        self._root = os.path.join(folder, MIRROR)
        self._is_used = False

    def install(self) -> None:
        builtins.open = io.open = self._open
        vars(os).update(
            open=self._os_open,
            stat=self._status_of(os.stat),
            lstat=self._status_of(os.lstat),
            listdir=self._listing_of(os.listdir),
            scandir=self._listing_of(os.scandir),
            mkdir=self._make_folder,
            remove=self._removing(_unlink),
            unlink=self._removing(_unlink),
            rmdir=self._removing(_rmdir),
            rename=self._rename,
            replace=self._rename,
        )

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not _is_path(file) or kwargs.get("opener"):
            return _open(file, mode, *args, **kwargs)
        if set(mode).isdisjoint("wax+"):
            return _open(self._for_reading(file, fingerprints.CONTENT), mode, *args, **kwargs)
        written = self._for_writing(file) if "w" in mode else self._for_updating(file)
        kwargs["opener"] = lambda path, flags: _os_open(path, flags, 0o666, dir_fd=OWN_CALL)
        return _open(written, mode, *args, **kwargs)

    def _os_open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None) -> int:
        if dir_fd is not None:
            return _os_open(path, flags, mode, dir_fd=dir_fd)
        if not flags & WRITE_FLAGS:
            return _os_open(self._for_reading(path, fingerprints.CONTENT), flags, mode)
        is_replaced = flags & os.O_TRUNC and not flags & os.O_EXCL
        written = self._for_writing(path) if is_replaced else self._for_updating(path)
        return _os_open(written, flags, mode, dir_fd=OWN_CALL)

    def _status_of(self, real: Any) -> Any:
        def status(path: Any, **kwargs: Any) -> Any:
            if _is_path(path) and kwargs.get("dir_fd") is None:
                if _is_introspection() and os.path.isabs(path):
                    kwargs["dir_fd"] = OWN_CALL
                else:
                    path = self._for_reading(path, fingerprints.STAT)
            return real(path, **kwargs)

        return status

    def _listing_of(self, real: Any) -> Any:
        def listing(path: Any = ".") -> Any:
            return real(self._for_reading(path, fingerprints.LISTING) if _is_path(path) else path)

        return listing

    def _make_folder(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        if dir_fd is not None:
            _mkdir(path, mode, dir_fd=dir_fd)
        elif os.access(path, os.F_OK):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        else:
            _mkdir(self._for_writing(path), mode, dir_fd=OWN_CALL)

    def _removing(self, real: Any) -> Any:
        def remove(path: Any, *, dir_fd: int | None = None) -> None:
            if dir_fd is not None:
                real(path, dir_fd=dir_fd)
                return
            written = self._for_writing(path)
            if was_written := unobserved.status(written):
                real(written, dir_fd=OWN_CALL)
            if not self._note_removal(path) and not was_written:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

        return remove

    def _rename(self, src: Any, dst: Any, **folders: Any) -> None:
        if folders:
            _replace(src, dst, **folders)
            return
        old, new = self._for_updating(src), self._for_writing(dst)
        unobserved.replace(old, new)
        self._note_removal(src)

    def _note_removal(self, path: Any) -> bool:
        """Notes pretence if a real file stays that the code takes to be gone. Returns if so."""
        if is_there := os.access(path, os.F_OK):
            self._log.note_pretence(f"it removes {os.fsdecode(path)}, which tld keeps")
        return is_there

    def _for_reading(self, path: Any, kind: str) -> Any:
        """Returns the mirror's copy of a path if there is one, and else the path itself."""
        log, name = self._log, os.fsdecode(path)
        if name.startswith(self._temporary_prefix) and not unobserved.status(name):
            path = os.path.join(log.temporary_folder(), name.removeprefix(self._temporary_prefix))
        if log.is_observed and not self._is_used:
            return path
        absolute = _absolute(path)
        written = self._root + absolute
        # A folder of the mirror may be there only as the parent of a written file.
        status = unobserved.status(written)
        if status and not (stat.S_ISDIR(status.st_mode) and os.access(absolute, os.F_OK)):
            return written
        if not (log.is_observed or log.is_toolchain(absolute) or _is_tlds_own_read()):
            # Without the observer no result is reused, but this tells the watcher what to watch.
            log.note_file(absolute, fingerprints.look(absolute, kind))
        return path

    def _for_writing(self, path: Any) -> str:
        """Returns where a write to `path` really goes, and makes the folders above that."""
        absolute = _absolute(path)
        if absolute in HARMLESS_DEVICES or _paths.is_within(absolute, self._scratch):
            return absolute
        self._is_used, folder = True, self._root
        for part in absolute.split("/")[:-1]:
            folder = os.path.join(folder, part)
            if not unobserved.status(folder):
                _mkdir(folder, dir_fd=OWN_CALL)
        return self._root + absolute

    def _for_updating(self, path: Any) -> str:
        """Works like `_for_writing`, but first copies the real file's contents there."""
        written = self._for_writing(path)
        if not unobserved.status(written) and os.path.isfile(path):
            with _open(path, "rb") as original, self._open(path, "wb") as copy:
                if os.fstat(original.fileno()).st_size < _MAX_COPY_BYTES:
                    shutil.copyfileobj(original, copy)
                else:
                    self._log.note_pretence(f"it changes {path}, which is too large to copy")
        return written


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _calling_module(depth: int) -> str:
    """Returns the name of the module that is calling, looking past `os.path` and this one."""
    frame = sys._getframe(depth + 1)
    while frame.f_back and frame.f_globals.get("__name__") in (
        "genericpath",
        "posixpath",
        __name__,
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _is_introspection() -> bool:
    return _calling_module(2) in _INTROSPECTION


def _is_tlds_own_read() -> bool:
    return _calling_module(2).startswith(("tld.", "tld_compiler."))
