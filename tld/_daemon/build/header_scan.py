"""This module finds a kernel's headers without a preprocessor, which a serving machine may lack.

A build record holds what this search found, and fits only where the search finds the same. The
search is thus a part of the archive's format. Keys never rest on it: they use the preprocessor's
list, in `stages/header_list.py`.
"""

import os
import re
from collections.abc import Mapping

from tld import _device_compiler
from tld._daemon.base import machine
from tld._daemon.base.files import Files
from tld._protocol import fingerprints

_INCLUDE = re.compile(
    rb"(?:^[ \t]*#[ \t]*include(?:_next)?|__has_include[ \t]*\()"
    rb'[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|(\w))',
    re.MULTILINE,
)
_HEADER_SUFFIXES = (".h", ".hpp", ".cuh", ".inc", ".inl")


class HeaderSearch:
    """Follows every `#include` in a source, whatever condition it is under."""

    def __init__(self, own_folders: list[str], files: Files) -> None:
        self.portable: list[str] = []  # the flags and the headers, with no paths
        self.found: set[str] = set()  # the headers' paths
        self.tried: list[str] = []  # every path that was looked at, whether or not it exists
        self._folders: list[str] = []
        self._own_folders = own_folders
        self._files = files

    def run(
        self, source: str, given: list[str], environ: Mapping[str, str], cwd: str
    ) -> "HeaderSearch":
        """Searches from a source and its `given` flags, and returns itself with the results."""
        flags = _device_compiler.resolve(given, environ, cwd, self._own_folders, self._read)
        self.portable += flags.for_key(machine.processor)
        self._folders = list(flags.folders)
        known = (*self._own_folders, *self._folders)
        self._folders += [
            folder for folder in dict.fromkeys(flags.other_folders()) if folder not in known
        ]
        for path in flags.other_pre_includes():
            self._include(path, None)
        for name in flags.pre_includes:
            self._include(name, cwd)
            self.portable.append("pre-include")
        self._follow(os.fsencode(source), None)
        return self

    def _follow(self, text: bytes, folder: str | None) -> None:
        likely = b"\n".join(line for line in text.split(b"\n") if b"include" in line)
        for quoted, angled, computed in _INCLUDE.findall(likely):
            if computed:
                self._add_every_header(folder)
            else:
                self._include(os.fsdecode(quoted or angled), folder if quoted else None)

    def _include(self, name: str, beside: str | None) -> None:
        """Adds each header that `name` may mean. `beside` is the including file's folder."""
        folders = [beside] if beside else []
        if os.path.isabs(name):
            folders = ["/"]
        elif self._folders and not any(os.path.isfile(f"{f}/{name}") for f in self._own_folders):
            folders += self._folders
        for folder in folders:
            self._add_header(os.path.normpath(os.path.join(folder, name)), name)

    def _add_header(self, path: str, name: str) -> None:
        if (text := self._read(path)) is not None:
            self.portable.append(f"{os.path.basename(name)} {fingerprints.of_bytes(text)}")
            if path not in self.found:
                self.found.add(path)
                self._follow(text, os.path.dirname(path))

    def _add_every_header(self, beside: str | None) -> None:
        """Adds all headers in the include folders, since `#include MACRO` could mean any."""
        for top in filter(None, [beside, *self._folders]):
            for folder, subfolders, names in os.walk(top):
                subfolders.sort()
                for name in sorted(names):
                    path = os.path.join(folder, name)
                    if name.endswith(_HEADER_SUFFIXES) and path not in self.found:
                        self._add_header(path, name)

    def _read(self, path: str) -> bytes | None:
        self.tried.append(path)
        return self._files.read(path, {})
