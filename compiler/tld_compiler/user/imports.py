"""Imports user modules from the very bytes that are hashed, and notes where a search found none."""

import importlib.machinery
import importlib.util
import io
import linecache
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

from tld._protocol import fingerprints
from tld_compiler.user.inputs import Ledger, is_installed

Translate = Callable[[bytes, str], CodeType]  # from a module's source and path


def _compile(source: bytes, path: str) -> CodeType:
    return compile(source, path, "exec", dont_inherit=True)


def show_as_source(path: str, source: bytes) -> None:
    """TileLang rereads a function's text through linecache, and would otherwise get the disk's."""
    lines = io.StringIO(importlib.util.decode_source(source)).readlines()
    if lines and not lines[-1].endswith("\n"):
        lines[-1] += "\n"
    linecache.cache[path] = (len(source), None, lines, path)


class _ExactLoader(SourceFileLoader):
    """Never uses a `.pyc`, which hides an edit of the same size within one second."""

    def __init__(self, name: str, path: str, ledger: Ledger, translate: Translate) -> None:
        super().__init__(name, path)
        self._translate = translate
        self._ledger = ledger

    def get_code(self, fullname: str) -> CodeType:
        source = self._ledger.program.overlays.get(os.path.realpath(self.path))
        if source is None:
            source = self.get_data(self.path)
        self._ledger.note_file(self.path, fingerprints.of_bytes(source))
        code = self._translate(source, self.path)
        show_as_source(self.path, source)
        return code


class _ProgramLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, run: Callable[[ModuleType], None]) -> None:
        super().__init__(name, path)
        self._run = run

    def exec_module(self, module: ModuleType) -> None:
        self._run(module)


class Finder:
    """Stands first on `sys.meta_path`, and lets the others do the finding."""

    def __init__(
        self,
        ledger: Ledger,
        run_program: Callable[[ModuleType], None],
        translate: Translate = _compile,
    ) -> None:
        self._ledger = ledger
        self._translate = translate
        self._run_program = run_program

    def install(self) -> None:
        program = self._ledger.program
        self._extra = [folder for folder in program.extra_path if folder not in sys.path]
        sys.path[:] = [*program.search_path, *sys.path, *self._extra]
        sys.path_importer_cache.clear()  # the server's listings may be old
        sys.dont_write_bytecode = True
        sys.meta_path.insert(0, self)

    def program_spec(self) -> ModuleSpec:
        program = self._ledger.program
        loader = _ProgramLoader(program.module, program.file, self._run_program)
        spec = importlib.util.spec_from_file_location(program.module, program.file, loader=loader)
        assert spec is not None
        return spec

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == self._ledger.program.module:
            return self.program_spec()
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, specs), None)
        origin = os.path.abspath(spec.origin) if spec and spec.has_location and spec.origin else ""
        if spec is None or spec.origin not in ("built-in", "frozen"):
            self._note_search(name.rpartition(".")[2], path, origin)
        if spec is None or not origin or self._ledger.is_toolchain(origin):
            return spec
        unsaved = os.path.realpath(origin) in self._ledger.program.overlays
        if isinstance(spec.loader, SourceFileLoader) and (unsaved or not is_installed(origin)):
            spec.loader = _ExactLoader(name, origin, self._ledger, self._translate)
        else:
            self._ledger.note_status(origin)
        return spec

    def _note_search(self, name: str, path: Sequence[str] | None, origin: str) -> None:
        """Note the places that were tried in vain: a file that appears there changes the import."""
        ledger = self._ledger
        for entry in list(sys.path if path is None else path):
            folder = os.path.abspath(entry)
            if path is None and entry in self._extra:
                ledger.note_surroundings("extra_path")
            candidates = [f"{folder}/{name}/__init__.py", f"{folder}/{name}.py"]
            if origin.startswith((f"{folder}/{name}/", f"{folder}/{name}.")):
                if origin == candidates[1] and not is_installed(origin):
                    ledger.note_existence(candidates[0])
                return
            if not ledger.is_toolchain(f"{folder}/") and not (
                origin and is_installed(f"{folder}/")
            ):
                for candidate in [*candidates, f"{folder}/{name}"]:
                    ledger.note_existence(candidate)
        if path is None and not origin:
            ledger.note_surroundings("extra_path")
