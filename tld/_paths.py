"""Classifies and normalizes paths, in the same way for the daemon, its workers and clients."""

import os
import re
from collections.abc import Iterable

_INSTALLED = re.compile(r".*/(?:site|dist)-packages(?:/|$)")
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/")
_MOST_LINKS = 40  # Linux follows no more in one path


def installation_of(path: str) -> str:
    """Returns the `site-packages` folder that holds `path`, or an empty string if none does."""
    match = _INSTALLED.match(path)
    return match[0] if match else ""


def is_installed(path: str) -> bool:
    return bool(installation_of(path))


def is_virtual(path: str) -> bool:
    """Returns whether Linux makes a file up, so that its status says nothing of its contents."""
    return f"{path}/".startswith(_OF_THE_SYSTEM) and not is_within(path, "/dev/shm")


def is_within(path: str, folder: str) -> bool:
    """Returns whether `path` is `folder` or lies below it."""
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def enclosing(path: str, folders: Iterable[str]) -> str | None:
    """Returns the innermost of these folders that is or holds `path`."""
    return max((folder for folder in folders if is_within(path, folder)), key=len, default=None)


def absolute(path: str) -> str:
    """Makes a path absolute and normal, and keeps its symbolic links, as Python's import does.

    Only a link before a `..` is resolved, since `link/..` is the folder above the link's target.
    """
    result = "/" if os.path.isabs(path) else os.getcwd()
    for name in path.split("/"):
        if name == "..":
            result = os.path.dirname(os.path.realpath(result) if os.path.islink(result) else result)
        elif name not in ("", "."):
            result = os.path.join(result, name)
    return result


def deciding_entries(path: str) -> list[str]:
    """Lists the folder entries that decide which file an absolute path leads to.

    They are each symbolic link on the way, and last the file itself or the first name that is
    missing. Each is given in its real folder.
    """
    links: list[str] = []
    reached, pending = "/", path.split("/")[::-1]
    while pending and len(links) <= _MOST_LINKS:
        entry = os.path.normpath(os.path.join(reached, pending.pop()))
        try:
            target = os.readlink(entry)
        except (OSError, ValueError):
            reached = entry
            if not os.path.isdir(entry):
                break
        else:
            links.append(entry)
            pending += target.split("/")[::-1]
            reached = "/" if os.path.isabs(target) else reached
    return [*links, reached]
