"""Writes files so that a reader sees either the old contents or all of the new."""

import contextlib
import os
from collections.abc import Iterator
from io import BufferedWriter


def write(path: str, data: bytes, durable: bool = False) -> None:
    """Writes a file, and makes its folder if needed.

    `durable` waits for the disk, and is for data that cannot be rebuilt.
    """
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with replacing(path) as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: str, mode: int = 0o644) -> Iterator[BufferedWriter]:
    """Opens a temporary file, which takes the place of `path` if the block succeeds."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}.{os.getpid()}.tmp")
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with open(os.open(temporary, flags, mode), "wb") as file:
            yield file
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def is_abandoned(name: str) -> bool:
    """Returns whether a name is that of the temporary file of a writer that has died."""
    *_, writer, suffix = f".{name}".split(".")
    return suffix == "tmp" and writer.isdigit() and not os.path.exists(f"/proc/{writer}")
