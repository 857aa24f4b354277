"""The file in which Z3's answers are remembered, for all kernels and across restarts.

It is a table of a fixed size. A query's SHA-256 picks a row, and the row holds the SHA-256 of the
query together with its answer. So damage, or two writers at once, can lose an answer but cannot
make a wrong one, and a new answer takes the place of whichever had its row.
"""

import contextlib
import hashlib
import os

ANSWERS = UNSATISFIABLE, UNKNOWN, SATISFIABLE = -1, 0, 1  # as Z3 numbers them

_ROWS = 1 << 19
_ROW_BYTES = 32


class AnswerFile:
    """Stores Z3's answers. If the file cannot be read or written, nothing is remembered."""

    def __init__(self, path: str, identity: str) -> None:
        """Opens the file. `identity` names the versions of the prover and of Z3."""
        self._identity = identity.encode()
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError:
            self._file = -1

    def recall(self, query: bytes) -> int | None:
        digest = self._digest(query)
        try:
            row = os.pread(self._file, _ROW_BYTES, _offset(digest))
        except OSError:
            return None
        return next((answer for answer in ANSWERS if row == _row(digest, answer)), None)

    def remember(self, query: bytes, answer: int) -> None:
        digest = self._digest(query)
        with contextlib.suppress(OSError):
            os.pwrite(self._file, _row(digest, answer), _offset(digest))

    def _digest(self, query: bytes) -> bytes:
        return hashlib.sha256(self._identity + query).digest()


def _offset(digest: bytes) -> int:
    return int.from_bytes(digest) % _ROWS * _ROW_BYTES


def _row(digest: bytes, answer: int) -> bytes:
    return hashlib.sha256(digest + str(answer).encode()).digest()
