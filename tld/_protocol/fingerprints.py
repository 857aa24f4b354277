"""How a worker and the daemon agree on whether an input is still what it was.

A file's fingerprint says how it was looked at, so that the daemon can look again the same way.
"""

import hashlib
import os
import stat

from tld._protocol.wire import pack

ABSENT = "absent"
PRESENT = "present"
CONTENT = "content:"
LISTING = "listing:"
STAT = "stat:"  # for installed modules and huge files, which are not worth reading


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def key_of(*parts: object) -> str:
    return digest(pack(parts))


def of_bytes(data: bytes) -> str:
    return CONTENT + digest(data)


def of_names(names: list[str]) -> str:
    return LISTING + key_of(sorted(name for name in names if name != "__pycache__"))


def of_status(status: os.stat_result) -> str:
    if stat.S_ISDIR(status.st_mode):
        return f"{STAT}{status.st_ino}"
    return f"{STAT}{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def of_path(path: str) -> str:
    try:
        return of_status(os.stat(path))
    except (OSError, ValueError):
        return ABSENT


def of_variable(value: str | None) -> str:
    """Hashed, because a variable may hold a secret and fingerprints are stored."""
    return ABSENT if value is None else key_of(value)
