"""This module gives each daemon a scratch folder, and deletes those of daemons that have died."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

from filelock import FileLock, Timeout

from tld._daemon.base import mounts
from tld._home import Home


@contextlib.contextmanager
def scratch_folder(home: Home) -> Iterator[str]:
    """Makes a folder on a local disk, and keeps it locked until it is deleted at the end."""
    local = f"{tempfile.gettempdir()}/tld-scratch-{os.getuid()}"
    parent = local if mounts.any_on_network([home.cache]) else home.scratch
    with contextlib.ExitStack() as stack:
        try:
            os.makedirs(parent, mode=0o700, exist_ok=True)
            if os.lstat(parent).st_uid != os.getuid():
                raise PermissionError(parent)
            with FileLock(f"{parent}/lock"):
                folder = tempfile.mkdtemp(dir=parent)
                lock = FileLock(f"{folder}/lock").acquire()
            _sweep(parent)
            stack.callback(_sweep, parent)  # a dead daemon's workers may have been writing
        except OSError:
            folder = tempfile.mkdtemp(prefix="tld-")
            lock = FileLock(f"{folder}/lock").acquire()
        stack.enter_context(lock)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def _sweep(parent: str) -> None:
    """Deletes the scratch folders that no running daemon has locked."""
    with contextlib.suppress(OSError), os.scandir(parent) as entries, FileLock(f"{parent}/lock"):
        for entry in entries:
            if entry.is_dir():
                with contextlib.suppress(Timeout), FileLock(f"{entry.path}/lock", timeout=0):
                    shutil.rmtree(entry.path, ignore_errors=True)
