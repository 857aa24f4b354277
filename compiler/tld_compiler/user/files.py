"""The file system as user code sees it.

The process stays in its scratch folder, yet relative paths resolve against the client's. Reads go
to the real files and are noted as inputs. Writes go to a mirror in the scratch folder, where later
reads find them.
"""

import builtins
import io
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

from tld_compiler.user.confinement import HARMLESS_DEVICES, WRITE_FLAGS
from tld_compiler.user.inputs import Ledger

_MAX_COPY_BYTES = 64 << 20
# These look at source files for tracebacks and imports, which are accounted for elsewhere.
_MACHINERY = ("importlib", "_frozen_importlib", "linecache", "tokenize", "inspect", "tld_compiler")

_open, _stat, _mkdir = open, os.stat, os.mkdir


class FileView:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._scratch = os.getcwd()
        self._mirror = os.path.join(self._scratch, "written")
        self._cwd = ledger.program.cwd

    def install(self) -> None:
        ledger = self._ledger
        builtins.open = io.open = self._opening(io.open, _mode_flags)
        os.open = self._opening(os.open, lambda flags, *_, **__: flags)
        os.stat = self._reading(os.stat, ledger.note_existence)
        os.lstat = self._reading(os.lstat, lambda path: None)
        os.listdir = self._reading(os.listdir, ledger.note_listing)
        os.scandir = self._reading(os.scandir, ledger.note_listing)
        os.mkdir = self._make_folder
        os.remove = os.unlink = self._removing(os.unlink)
        os.rmdir = self._removing(os.rmdir)
        os.rename = os.replace = self._renaming(os.replace)
        os.getcwd = self._get_cwd
        os.chdir = self._change_cwd

    def for_writing(self, path: str) -> str:
        """Where a write to the absolute `path` really goes."""
        if path.startswith(f"{self._scratch}/") or path in HARMLESS_DEVICES:
            return path
        folder = self._mirror
        for part in ["", *path.split("/")[1:-1]]:
            folder = os.path.join(folder, part)
            if not _exists(folder):
                _mkdir(folder)
        return self._mirror + path

    def absolute(self, path: Any) -> str:
        text = os.fsdecode(path)
        if not os.path.isabs(text):
            text = os.path.join(self._get_cwd(), text)
        return os.path.normpath(text)

    def _for_reading(self, path: Any, note: Callable[[str], None]) -> Any:
        if _from_machinery():
            return path
        absolute = self.absolute(path)
        written = self._mirror + absolute
        if _exists(written) and not (_is_folder(written) and _exists(absolute)):
            return written
        if not self._ledger.is_toolchain(absolute):
            note(absolute)
        return path if os.path.isabs(path) else absolute

    def _reading(self, real: Any, note: Callable[[str], None]) -> Any:
        def view(path: Any = ".", *args: Any, **kwargs: Any) -> Any:
            if _is_path(path) and kwargs.get("dir_fd") is None:
                path = self._for_reading(path, note)
            return real(path, *args, **kwargs)

        return view

    def _opening(self, real: Any, flags_of: Callable[..., int]) -> Any:
        def view(file: Any, *args: Any, **kwargs: Any) -> Any:
            if _is_path(file) and kwargs.get("dir_fd") is None:
                flags = flags_of(*args, **kwargs)
                if flags & os.O_TRUNC:
                    file = self.for_writing(self.absolute(file))
                elif flags & WRITE_FLAGS:
                    file = self._copied(self.absolute(file))
                else:
                    file = self._for_reading(file, self._ledger.note_contents)
            return real(file, *args, **kwargs)

        return view

    def _removing(self, real: Any) -> Any:
        """What was written here is removed. A real file stays."""

        def view(path: Any, *, dir_fd: int | None = None) -> None:
            if dir_fd is not None:
                real(path, dir_fd=dir_fd)
            elif _exists(written := self.for_writing(absolute := self.absolute(path))):
                real(written)
            else:
                _stat(absolute)

        return view

    def _renaming(self, real: Any) -> Any:
        def view(src: Any, dst: Any, **folders: Any) -> None:
            if not folders:
                src, dst = self._copied(self.absolute(src)), self.for_writing(self.absolute(dst))
            real(src, dst, **folders)

        return view

    def _copied(self, path: str) -> str:
        """Where a write goes that starts from the file's real contents."""
        written = self.for_writing(path)
        if not _exists(written):
            self._ledger.note_contents(path)
            if _exists(path) and not _is_folder(path) and 0 < _stat(path).st_size < _MAX_COPY_BYTES:
                with _open(path, "rb") as original, _open(written, "wb") as copy:
                    shutil.copyfileobj(original, copy)
        return written

    def _make_folder(self, path: Any, *args: Any, **kwargs: Any) -> None:
        _mkdir(self.for_writing(self.absolute(path)), *args, **kwargs)

    def _get_cwd(self) -> str:
        self._ledger.note_surroundings("cwd")
        return self._cwd

    def _change_cwd(self, path: Any) -> None:
        self._cwd = self.absolute(path)


def _mode_flags(mode: str = "r", *_: Any, **__: Any) -> int:
    if "w" in mode:
        return os.O_WRONLY | os.O_TRUNC
    return os.O_RDONLY if set(mode).isdisjoint("ax+") else os.O_RDWR


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK)


def _is_folder(path: str) -> bool:
    return _exists(f"{path}/.")


def _from_machinery() -> bool:
    frame = sys._getframe(3)
    while frame.f_back and frame.f_globals.get("__name__") in ("genericpath", "posixpath"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(_MACHINERY)
