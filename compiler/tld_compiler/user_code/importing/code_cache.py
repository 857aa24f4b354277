"""Caches compiled modules on disk, for all the workers of one server.

A library has hundreds of modules, and each job imports them anew. Unlike a `.pyc`, an entry is
keyed by the source's contents.
"""

import contextlib
import marshal
import os
from collections.abc import Callable
from typing import TypeVar

from tld._protocol import fingerprints
from tld_compiler.user_code.sandbox import unobserved

Code = TypeVar("Code")


class CodeCache:
    """Stores any value that `marshal` can hold. A failure to read or write is only a miss."""

    def __init__(self, scratch: str) -> None:
        self._folder = f"{scratch}/code"
        with contextlib.suppress(OSError):
            os.mkdir(self._folder)

    def get(self, kind: str, path: str, source: bytes, make: Callable[[], Code]) -> Code:
        """Returns the entry for this kind, path and source, and calls `make` if there is none."""
        entry = f"{self._folder}/{fingerprints.key_of(kind, path, source)}"
        with (
            contextlib.suppress(OSError, EOFError, ValueError),
            unobserved.open_to_read(entry) as file,
        ):
            known: Code = marshal.loads(file.read())
            return known
        code, draft = make(), f"{entry}.{os.getpid()}"
        with contextlib.suppress(OSError):
            with unobserved.open_to_write(draft) as file:
                file.write(marshal.dumps(code))  # type: ignore[arg-type]
            unobserved.replace(draft, entry)
        return code
