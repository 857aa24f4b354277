"""Finds the user's headers that a kernel includes, so that they are in its key and go with its job.

Every `#include` is followed, whatever condition it is under: too many inputs cost a rebuild at
worst, too few a stale kernel.
"""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from tld._daemon import machine
from tld._daemon.files import Files
from tld._daemon.scope import Scope
from tld._errors import UsageError
from tld._protocol import fingerprints

_INCLUDE = re.compile(
    rb"(?:^[ \t]*#[ \t]*include(?:_next)?|__has_include[ \t]*\()"
    rb'[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|(\w))',
    re.MULTILINE,
)
_SPELLINGS = {
    "-I": ("-I", "--include-path", "-isystem", "--system-include"),
    "--pre-include=": ("-include", "--pre-include"),
    "--options-file=": ("-optf", "--options-file"),
    "-D": ("-D", "--define-macro"),
    "-U": ("-U", "--undefine-macro"),
}
_FOLDER_FLAG = "(?:-I|-isystem|-iquote|-idirafter)"
_FOLDER_LIST = re.compile(rf"(?:^|[\0=,]){_FOLDER_FLAG}[\0,]?(/[^\0]*)")
# Handed through to the preprocessor as they are, so only an absolute path can work.
_FORCED = re.compile(r"(?:^|[\0=,])-(?:include|imacros)[\0,=]?(/[^\0,]*)")
_HEADER_SUFFIXES = (".h", ".hpp", ".cuh", ".inc", ".inl")


@dataclass
class Includes:
    flags: list[str] = field(default_factory=list)
    portable: list[str] = field(default_factory=list)  # the same and the headers, with no paths
    headers: dict[str, bytes] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints, of failed look-ups too


def gather(
    source: str, flags: list[str], own_folders: list[str], scope: Scope, files: Files
) -> Includes:
    """`own_folders` are the toolchain's, which are searched first and are in its identity."""
    environ, cwd = scope.context.environ, scope.context.cwd
    variables = (environ.get(name, "") for name in ("CPATH", "CPLUS_INCLUDE_PATH"))
    tokens = [
        *_split(environ, "NVCC_PREPEND_FLAGS"),
        *flags,
        *_split(environ, "NVCC_APPEND_FLAGS"),
        *(f"-I{folder}" for value in variables for folder in value.split(":") if folder),
    ]
    search = _Search(own_folders, scope, files)
    found, forced = search.found, []
    for flag in search.expand(tokens, cwd):
        if flag.startswith("-I"):
            folder = os.path.normpath(os.path.join(cwd, flag[2:]))
            if folder not in own_folders:
                search.folders.append(folder)
                found.flags.append(f"-I{folder}")
        elif flag.startswith("--pre-include="):
            forced.append(flag.partition("=")[2])
        else:
            found.flags.append(flag)
            found.portable.append(flag)
            if flag.endswith("=native"):
                found.portable.append(machine.processor())
    listed = dict.fromkeys(_listed_folders(found.flags))
    search.folders += [each for each in listed if each not in (*own_folders, *search.folders)]
    for path in _FORCED.findall("\0".join(found.flags)):
        search.include(path, None)
    for name in forced:
        found.flags.append(f"--pre-include={search.include(name, cwd) or name}")
        found.portable.append("pre-include")
    search.follow(os.fsencode(source), None)
    return found


class _Search:
    def __init__(self, own_folders: list[str], scope: Scope, files: Files) -> None:
        self.found = Includes()
        self.folders: list[str] = []
        self._own_folders = own_folders
        self._overlays = scope.overlays
        self._files = files

    def expand(self, tokens: list[str], cwd: str) -> Iterator[str]:
        """Flags in one spelling each, with files of options read in."""
        for flag in _joined(tokens):
            if not flag.startswith("--options-file="):
                yield flag
                continue
            path = os.path.join(cwd, flag.partition("=")[2])
            if path not in self.found.inputs:
                text = self._read(path)
                yield from [flag] if text is None else self.expand(os.fsdecode(text).split(), cwd)

    def follow(self, text: bytes, folder: str | None) -> None:
        likely = b"\n".join(line for line in text.split(b"\n") if b"include" in line)
        for quoted, angled, computed in _INCLUDE.findall(likely):
            if computed:
                self._take_everything(folder)
            else:
                self.include(os.fsdecode(quoted or angled), folder if quoted else None)

    def include(self, name: str, beside: str | None) -> str | None:
        """Take in each header that `name` may mean, and return the one that it does."""
        folders = [beside] if beside else []
        if os.path.isabs(name):
            folders = ["/"]
        elif self.folders and not any(os.path.isfile(f"{own}/{name}") for own in self._own_folders):
            folders += self.folders
        paths = [os.path.normpath(os.path.join(folder, name)) for folder in folders]
        return next(iter([path for path in paths if self._take(path, name)]), None)

    def _take(self, path: str, name: str) -> bool:
        text = self._read(path)
        if text is None:
            return False
        self.found.portable.append(f"{os.path.basename(name)} {self.found.inputs[path]}")
        if path not in self.found.headers:
            self.found.headers[path] = text
            self.follow(text, os.path.dirname(path))
        return True

    def _take_everything(self, beside: str | None) -> None:
        """`#include MACRO` could mean any header."""
        for top in filter(None, [beside, *self.folders]):
            for folder, subfolders, names in os.walk(top):
                subfolders.sort()
                self.found.inputs[folder] = fingerprints.of_names(subfolders + names)
                for name in sorted(names):
                    path = os.path.join(folder, name)
                    if name.endswith(_HEADER_SUFFIXES) and path not in self.found.headers:
                        self._take(path, name)

    def _read(self, path: str) -> bytes | None:
        text = self._files.read(path, self._overlays)
        self.found.inputs[path] = (
            fingerprints.of_path(path) if text is None else fingerprints.of_bytes(text)
        )
        return text


def _listed_folders(flags: list[str]) -> Iterator[str]:
    """Also those that a compiler reads in place, as for `-I/a,/b` or `-Xcompiler=-iquote,/a`."""
    for text in _FOLDER_LIST.findall("\0".join(flags)):
        for item in text.split(","):
            if folder := re.fullmatch(f"{_FOLDER_FLAG}?(/.*)", item):
                yield os.path.normpath(folder[1])


def _joined(tokens: list[str]) -> Iterator[str]:
    remaining = iter(tokens)
    for token in remaining:
        name, equals, value = token.partition("=")
        usual = next((usual for usual, names in _SPELLINGS.items() if name in names), None)
        yield usual + (value if equals else next(remaining, "")) if usual else token


def _split(environ: dict[str, str], variable: str) -> list[str]:
    try:
        return shlex.split(environ[variable]) if environ.get(variable) else []
    except ValueError as error:
        raise UsageError(f"cannot read {variable}: {error}") from None
