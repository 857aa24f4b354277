"""The record of what user code has looked at: files, variables, its folder, the device."""

import os
import sys
import sysconfig
from typing import Any

from tld._protocol import fingerprints
from tld._protocol.jobs import Inputs, Program

_LARGE_FILE_BYTES = 16 << 20
_LIBRARY = sysconfig.get_path("stdlib") + "/"
_VOLATILE = ("/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/random", "/dev/tty")

# Kept from before `files` replaces them.
_open, _stat, _listdir = open, os.stat, os.listdir


class Ledger:
    """The first look at an input counts, since that is the one that could be out of date."""

    def __init__(self, program: Program, own_folders: list[str]) -> None:
        self.program = program
        self._inputs = Inputs({}, {}, {})
        self._pretence = ""
        self._ignored = (*_VOLATILE, *(f"{folder}/" for folder in own_folders))

    def snapshot(self) -> Inputs:
        return Inputs(*(dict(part) for part in self._inputs))

    def is_toolchain(self, path: str) -> bool:
        """Whether the toolchain's identity covers this path."""
        in_library = path.startswith(_LIBRARY) and not is_installed(path)
        return in_library or path.startswith(self._ignored) or f"{path}/" in self._ignored

    def note_file(self, path: str, fingerprint: str) -> None:
        known = self._inputs.files.get(path)
        if known in (None, fingerprints.PRESENT) and path != self.program.file:
            self._inputs.files[path] = fingerprint

    def note_status(self, path: str) -> None:
        try:
            self.note_file(path, fingerprints.of_status(_stat(path)))
        except (OSError, ValueError):
            self.note_file(path, fingerprints.ABSENT)

    def note_existence(self, path: str) -> None:
        try:
            _stat(path)
        except (OSError, ValueError):
            self.note_file(path, fingerprints.ABSENT)
        else:
            self.note_file(path, fingerprints.PRESENT)

    def note_contents(self, path: str) -> None:
        try:
            status = _stat(path)
            if status.st_size > _LARGE_FILE_BYTES or not os.path.isfile(path):
                self.note_file(path, fingerprints.of_status(status))
            else:
                with _open(path, "rb") as file:
                    self.note_file(path, fingerprints.of_bytes(file.read()))
        except (OSError, ValueError):
            self.note_status(path)

    def note_listing(self, path: str) -> None:
        try:
            self.note_file(path, fingerprints.of_names(_listdir(path)))
        except (OSError, ValueError):
            self.note_status(path)

    def note_surroundings(self, name: str) -> None:
        """`name` is `cwd`, `extra_path` or `device`: a field of the program."""
        self._inputs.surroundings[name] = fingerprints.key_of(getattr(self.program, name))

    def note_pretence(self, why: str) -> None:
        """User code has been told something that a real run might not be."""
        self._pretence = self._pretence or why

    def take_pretence(self) -> str:
        """The first reason since this was last asked."""
        why, self._pretence = self._pretence, ""
        return why

    def note_variable(self, name: str) -> None:
        self._inputs.environ[name] = fingerprints.of_variable(self.program.environ.get(name))


_current: Ledger | None = None


def ledger() -> Ledger:
    assert _current is not None, "no user code runs in this process"
    return _current


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def start(program: Program, own_folders: list[str], own_variables: dict[str, str]) -> Ledger:
    """Become the client's process as far as the environment goes, and note each variable read."""
    global _current
    _current = started = Ledger(program, own_folders)
    os.environ.clear()
    os.environ.update(program.environ | own_variables)
    environ_type: Any = type(os.environ)
    read = environ_type.__getitem__

    def noting_read(self: Any, name: Any) -> Any:
        if isinstance(name, str | bytes) and os.fsdecode(name) not in own_variables:
            started.note_variable(os.fsdecode(name))
        return read(self, name)

    environ_type.__getitem__ = noting_read
    sys.argv = [program.file]
    return started
