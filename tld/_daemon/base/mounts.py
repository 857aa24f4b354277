"""This module lists the file systems that the daemon sees."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tld import _paths

TABLE = Path("/proc/self/mountinfo")

_NETWORK_KINDS = (
    *("nfs", "lustre", "gpfs", "beegfs", "wekafs", "panfs", "ceph", "afs", "cifs", "smb"),
    *("9p", "virtiofs", "fuse."),
)


class Mount(NamedTuple):
    """Describes one line of the mount table."""

    root: str  # the part of the file system that is mounted
    point: str
    kind: str
    options: list[str]


def listed() -> list[Mount]:
    found = []
    for line in os.fsdecode(TABLE.read_bytes()).splitlines():
        before, _, after = line.partition(" - ")
        _mount_id, _parent_id, _device, root, point, *_ = before.split(" ")
        kind, _source, options, *_ = after.split(" ")
        found.append(Mount(_unescaped(root), _unescaped(point), kind, options.split(",")))
    return found


def any_on_network(paths: Iterable[str]) -> bool:
    """Tells whether any path is on a network file system.

    There, another host's changes give no event, and large scratch files are slow.
    """
    kinds = {mount.point: mount.kind for mount in listed()}
    remote = {point for point, kind in kinds.items() if kind.startswith(_NETWORK_KINDS)}
    for path in map(os.path.realpath, paths) if remote else []:
        above = (point for point in kinds if _paths.is_within(path, point))
        if max(above, key=len, default="") in remote:
            return True
    return False


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
