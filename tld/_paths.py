"""What kind of place a path is. The daemon, its workers and clients all go by this."""

import re

_INSTALLED = re.compile(r".*/(?:site|dist)-packages(?:/|$)")
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/")


def installation_of(path: str) -> str:
    """The `site-packages` that holds `path`, as its prefix. Empty if there is none."""
    match = _INSTALLED.match(path)
    return match[0] if match else ""


def is_installed(path: str) -> bool:
    return bool(installation_of(path))


def is_virtual(path: str) -> bool:
    """Whether the operating system makes it up, so that its status says nothing of its contents."""
    return f"{path}/".startswith(_OF_THE_SYSTEM) and not is_within(path, "/dev/shm")


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it."""
    return f"{path}/".startswith(folder.rstrip("/") + "/")
