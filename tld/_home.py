"""Locates tld's own files, under `TLD_HOME` or else in the XDG directories."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import tld
from tld._errors import ToolchainFault

_LONGEST_SOCKET_PATH = 100


class Home(NamedTuple):
    """The three folders in which tld keeps things."""

    run: str  # sockets and locks
    cache: str  # the store and scratch files, which may be deleted at any time
    state: str  # logs, recorded specializations and the trust list

    @property
    def socket(self) -> str:
        return f"{self.run}/daemon-{tld.__version__}.sock"

    @property
    def log(self) -> str:
        return f"{self.state}/logs/daemon-{tld.__version__}-{_host()}.log"

    @property
    def store(self) -> str:
        return f"{self.cache}/store"

    @property
    def header_indexes(self) -> str:
        return f"{self.cache}/headers"

    @property
    def scratch(self) -> str:
        return f"{self.cache}/scratch/{_host()}"

    def create(self) -> None:
        """Makes the folders private, since what is in them gets loaded and run."""
        for folder in (self.cache, self.state, self.run):
            try:
                os.makedirs(folder, mode=0o700, exist_ok=True)
                status = os.stat(folder)
                if status.st_uid == os.getuid() and status.st_mode & 0o077:
                    os.chmod(folder, 0o700)
            except OSError as error:
                if folder == self.run:
                    raise ToolchainFault(f"cannot use {folder}: {error.strerror}") from None
                continue  # a read-only store still serves what it holds
            # Root's folders are trusted: an image is often filled by root and run by another user.
            if status.st_uid not in (os.getuid(), 0):
                raise ToolchainFault(f"{folder} belongs to another user; set TLD_HOME")


def current() -> Home:
    """Returns the home that the environment names.

    Hosts may share one, but never a socket, a lock, a log or scratch files.
    """
    if root := os.environ.get("TLD_HOME"):
        root = os.path.abspath(os.path.expanduser(root))
        return Home(f"{root}/run/{_host()}", root, root)
    import platformdirs

    state = platformdirs.user_state_dir("tld")
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    # A batch job inherits the variable from a login on another host, or under another user.
    is_usable = os.path.isdir(runtime) and os.stat(runtime).st_uid == os.getuid()
    run = f"{runtime}/tld" if is_usable else f"{state}/run/{_host()}"
    return Home(run, platformdirs.user_cache_dir("tld"), state)


def _host() -> str:
    return os.uname().nodename


@contextlib.contextmanager
def socket_address(path: str) -> Iterator[str]:
    """Yields a name for `path` that fits in a socket address, however deep its folder is."""
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH:
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
