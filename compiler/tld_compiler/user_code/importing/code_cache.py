"""Compiled modules, shared among the forks of one server.

A library has hundreds of modules, and each job imports them anew. Unlike a `.pyc`, an entry goes by
the source's contents.
"""

import contextlib
import marshal
import os
from collections.abc import Callable
from typing import TypeVar

from tld._protocol import fingerprints
from tld_compiler.user_code.sandbox.seccomp import OWN_CALL

Code = TypeVar("Code")

_open, _os_open, _mkdir, _replace = open, os.open, os.mkdir, os.replace


class CodeCache:
    def __init__(self, scratch: str) -> None:
        self._folder = f"{scratch}/code"
        with contextlib.suppress(OSError):
            _mkdir(self._folder)

    def get(self, kind: str, path: str, source: bytes, make: Callable[[], Code]) -> Code:
        entry = f"{self._folder}/{fingerprints.key_of(kind, path, source)}"
        with (
            contextlib.suppress(OSError, EOFError, ValueError),
            _open(_os_open(entry, os.O_RDONLY, dir_fd=OWN_CALL), "rb") as file,
        ):
            known: Code = marshal.loads(file.read())
            return known
        code, draft = make(), f"{entry}.{os.getpid()}"
        with contextlib.suppress(OSError):
            with _open(
                _os_open(draft, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=OWN_CALL), "wb"
            ) as file:
                file.write(marshal.dumps(code))  # type: ignore[arg-type]
            _replace(draft, entry, src_dir_fd=OWN_CALL, dst_dir_fd=OWN_CALL)
        return code
