"""Imports user modules from the very bytes that are hashed, and notes where a search looked.

Python's own finder lists whole folders, which would make every new file in one an input.
"""

import importlib.machinery
import importlib.util
import io
import linecache
import os
import stat
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from types import ModuleType

from tld import _paths
from tld._protocol import fingerprints
from tld_compiler.user_code.reads.input_log import InputLog
from tld_compiler.user_code.sandbox import unobserved

RunModule = Callable[[ModuleType, bytes, str], None]  # a module, its source and its path

_SUFFIXES = [
    *importlib.machinery.EXTENSION_SUFFIXES,
    *importlib.machinery.SOURCE_SUFFIXES,
    *importlib.machinery.BYTECODE_SUFFIXES,
]


def show_as_source(path: str, source: bytes) -> None:
    """Makes `linecache` give this source for the path, since TileLang rereads functions there."""
    try:
        lines = io.StringIO(importlib.util.decode_source(source)).readlines()
    except (SyntaxError, ValueError):
        return  # compiling it will say what is wrong
    if lines and not lines[-1].endswith("\n"):
        lines[-1] += "\n"
    linecache.cache[path] = (len(source), None, lines, path)


class Importer:
    """A meta path finder that hands the source of each of the user's modules to `run`.

    The toolchain and other installed packages are left to Python's own loader.
    """

    def __init__(self, log: InputLog, run: RunModule) -> None:
        self._log = log
        self._run = run

    def install(self) -> None:
        """Gives this process the client's module path, and takes over its imports."""
        program = self._log.program
        folders = [*program.search_path, *program.leading_path, *sys.path, *program.trailing_path]
        sys.path[:] = dict.fromkeys(folders)
        sys.path_hooks.insert(0, self._finder_for)
        sys.path_importer_cache.clear()
        sys.dont_write_bytecode = True
        sys.meta_path.insert(0, self)

    def program_spec(self) -> ModuleSpec:
        """Returns the spec of the program's own file, wherever that lies."""
        program = self._log.program
        loader = _ExactLoader(program.module, program.file, self._log, self._run)
        spec = importlib.util.spec_from_file_location(program.module, program.file, loader=loader)
        assert spec is not None
        return spec

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == self._log.program.module:
            return self.program_spec()
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, specs), None)
        if path is None and (spec is None or spec.origin not in ("built-in", "frozen")):
            self._log.imports.add(name)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            origin, overlays = os.path.abspath(spec.origin), self._log.program.overlays
            is_unsaved = bool(overlays) and unobserved.real_path(origin) in overlays
            is_users = self._log.is_users_module(name, origin)
            if is_users or (is_unsaved and not self._log.is_toolchain(origin)):
                spec.loader = _ExactLoader(name, origin, self._log, self._run)
        return spec

    def _finder_for(self, entry: str) -> FileFinder:
        if not os.path.isabs(entry) and entry.startswith("__editable__"):
            raise ImportError("another hook's placeholder")
        folder = above = os.path.abspath(entry)
        while (mode := _mode(above)) == 0:
            above = os.path.dirname(above)
        if not stat.S_ISDIR(mode):
            raise ImportError("an archive")
        return _FolderFinder(folder, self._log)


class _FolderFinder(FileFinder):
    """Tries each file name that a module may have, in Python's order, and notes each try."""

    def __init__(self, folder: str, log: InputLog) -> None:
        super().__init__(folder)
        self._log = log

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        if not _mode(self.path):
            self._log.note_file(self.path, fingerprints.ABSENT)
            return None
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        is_folder = stat.S_ISDIR(_mode(stem))
        stems = [f"{stem}/__init__", stem] if is_folder else [stem]
        tried, found = [stem], None
        for candidate in (start + suffix for start in stems for suffix in _SUFFIXES):
            if stat.S_ISREG(_mode(candidate)):
                found = candidate
                break
            tried.append(candidate)
        if found is None or not _paths.is_installed(found):  # an upgrade changes `found` itself
            for path in tried:
                self._log.note_file(path, _existence(path))
        if found:
            self._log.note_file(found, fingerprints.PRESENT)
            return importlib.util.spec_from_file_location(fullname, found)
        if not is_folder:
            return None
        namespace = ModuleSpec(fullname, None)
        namespace.submodule_search_locations = [stem]
        return namespace


class _ExactLoader(SourceFileLoader):
    """Loads a module from its source or unsaved buffer.

    It never uses a `.pyc`, which would hide an edit of the same size within one second.
    """

    def __init__(self, name: str, path: str, log: InputLog, run: RunModule) -> None:
        super().__init__(name, path)
        self._log = log
        self._run = run

    def exec_module(self, module: ModuleType) -> None:
        program = self._log.program
        if self.path == program.file:
            source = program.source
        else:
            source = self._read()
            self._log.note_file(self.path, fingerprints.of_bytes(source))
        show_as_source(self.path, source)
        self._run(module, source, self.path)

    def _read(self) -> bytes:
        overlays = self._log.program.overlays
        if overlays and (real := unobserved.real_path(self.path)) in overlays:
            return overlays[real]
        with unobserved.open_to_read(self.path) as file:
            return file.read()


def _mode(path: str) -> int:
    """Returns the `st_mode` of a file, or 0 if there is none."""
    status = unobserved.status(path)
    return status.st_mode if status else 0


def _existence(path: str) -> str:
    """Returns a fingerprint that ignores the contents of a folder."""
    if (status := unobserved.status(path)) is None:
        return fingerprints.ABSENT
    return fingerprints.PRESENT if stat.S_ISDIR(status.st_mode) else fingerprints.of_status(status)
