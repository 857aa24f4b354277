"""This module parses kernel files with the grammar of the interpreter that will run them."""

import os
import sys

from tld._daemon.base import interpreter
from tld._daemon.base.files import Files
from tld._daemon.base.lru import Lru
from tld._daemon.base.scheduler import SingleFlight
from tld._daemon.base.scope import Scope
from tld._errors import UsageError
from tld._source.discovery import MAX_FILE_BYTES, SourceFile, read_source
from tld._source.interpreter_queries import Parse

_QUICK_BYTES = 256 << 10  # parsing more than this here would hold up every other client


class UnreadableFile(UsageError):
    """A file is gone, may not be read, or is too large."""


class SourceFiles:
    """Reads and parses kernel files, and remembers the result for each text."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._parsed: Lru[str, SourceFile] = Lru(24 << 20)
        self._flights = SingleFlight()

    async def read(self, scope: Scope, path: str) -> SourceFile:
        """Returns a parsed file and notes it as an input, or raises UnreadableFile."""
        data, fingerprint = self._files.read_with_fingerprint(path, scope.overlays)
        scope.note_inputs({path: fingerprint})
        if data is None:
            raise UnreadableFile(f"cannot read {path}")
        if len(data) > MAX_FILE_BYTES:
            raise UnreadableFile(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        key = f"{path} {fingerprint} {scope.context.python} {scope.settings.python}"
        source = self._parsed.get(key)
        if source is None:
            source = await self._flights.join(
                key, scope.urgency, lambda _: parse(scope, path, data)
            )
            self._parsed.put(key, source, 2 * len(data) + 4096)
        return source

    async def read_if_there(self, scope: Scope, path: str) -> SourceFile | None:
        try:
            return await self.read(scope, path)
        except UsageError:
            return None


async def parse(scope: Scope, path: str, data: bytes) -> SourceFile:
    """Parses a file here if it can, and otherwise in a process of the client's interpreter.

    Syntax that only an older interpreter rejects is found later, when the file is imported.
    """
    source = read_source(path, data) if len(data) <= _QUICK_BYTES else None
    if source and source.parses:
        return source
    python = scope.python("tvm" if b"tvm" in data and b"tilelang" not in data else "tilelang")
    if not os.path.isfile(python):  # a serving image may lack the one that the settings name
        python = sys.executable
    if source and os.path.samefile(python, sys.executable):
        return source
    return await interpreter.ask(python, scope, Parse(path, data), SourceFile)
