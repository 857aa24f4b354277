"""File access for tld's own use inside a worker, which is neither an input nor mirrored.

Every path must be absolute.
"""

import os
import posix  # the mirror replaces functions of `os` and `io`, and leaves this module's alone
from io import BufferedWriter, FileIO

from tld_compiler.user_code.sandbox.seccomp import OWN_CALL


def open_to_read(path: str) -> FileIO:
    return FileIO(posix.open(path, os.O_RDONLY, dir_fd=OWN_CALL))


def open_to_write(path: str) -> BufferedWriter:
    descriptor = posix.open(path, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=OWN_CALL)
    return BufferedWriter(FileIO(descriptor, "w"))


def status(path: str) -> os.stat_result | None:
    """Returns the status of a file, or None if there is none."""
    try:
        return posix.stat(path, dir_fd=OWN_CALL)
    except (OSError, ValueError):
        return None


def real_path(path: str) -> str:
    descriptor = posix.open(path, os.O_PATH, dir_fd=OWN_CALL)
    try:
        return posix.readlink(f"/proc/self/fd/{descriptor}", dir_fd=OWN_CALL)
    finally:
        os.close(descriptor)


def replace(source: str, destination: str) -> None:
    posix.replace(source, destination, src_dir_fd=OWN_CALL, dst_dir_fd=OWN_CALL)
