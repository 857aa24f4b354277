"""Writes that happen whole or not at all."""

import contextlib
import os


def write(path: str, data: bytes, durable: bool = False) -> None:
    """`durable` is for what cannot be rebuilt, and waits for the disk."""
    folder, name = os.path.split(path)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    temporary = f"{folder}/.{name}.{os.getpid()}.tmp"
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with open(os.open(temporary, flags, 0o644), "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def is_abandoned(name: str) -> bool:
    """Whether this is the temporary file of a writer that has died."""
    *_, writer, suffix = f".{name}".split(".")
    return suffix == "tmp" and writer.isdigit() and not os.path.exists(f"/proc/{writer}")
