"""Makes fingerprints, by which a worker and the daemon tell whether an input has changed.

A path's fingerprint lists its *aspects*, with spaces between them: one for each way in which it
was looked at. Each begins with its kind, so that the daemon can look again the same way.
"""

import hashlib
import os
import stat
import time

from tld._protocol.wire import pack

ABSENT = "absent"
PRESENT = "present"
CONTENT = "content:"
LISTING = "listing:"
STAT = "stat:"
LINK = "link:"  # with nothing after it for a path that is no symbolic link
MODIFIED = "modified:"  # a folder's time, which its `STAT` leaves out

# A file this young can change again within one tick of the file system's clock, unseen by stat.
_SETTLE_NS = 3_000_000_000


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def key_of(*parts: object) -> str:
    """Returns a digest of any values that the wire can carry."""
    return digest(pack(parts))


def of_bytes(data: bytes) -> str:
    return CONTENT + digest(data)


def of_status(status: os.stat_result) -> str:
    """Returns the `STAT` aspect for a status. A folder's leaves out its size and times."""
    if stat.S_ISDIR(status.st_mode):
        return f"{STAT}{status.st_ino}:{status.st_mode}"
    return f"{STAT}{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def of_path(path: str) -> str:
    return look(path, STAT)


def of_variable(value: str | None) -> str:
    """Returns a hash of a variable's value, which may be a secret and so must not be stored."""
    return ABSENT if value is None else key_of(value)


def is_settled(status: os.stat_result) -> bool:
    """Returns whether any further change to the file will show in its status."""
    return time.time_ns() - status.st_ctime_ns > _SETTLE_NS


def kind_of(aspect: str) -> str:
    name, colon, _ = aspect.partition(":")
    return name + colon


def look(path: str, kind: str) -> str:
    """Returns the aspect of this kind that `path` has now."""
    try:
        if kind == CONTENT:
            if not os.path.isfile(path):
                return ABSENT
            with open(path, "rb") as file:
                return CONTENT + hashlib.file_digest(file, "sha256").hexdigest()
        if kind == LISTING:
            return LISTING + key_of(sorted(set(os.listdir(path)) - {"__pycache__"}))
        if kind == LINK:
            return LINK + key_of(os.readlink(path)) if os.path.islink(path) else LINK
        if kind == MODIFIED:
            return f"{MODIFIED}{os.stat(path).st_mtime_ns}"
        if kind == STAT:
            return of_status(os.stat(path))
        return PRESENT if os.access(path, os.F_OK) else ABSENT
    except (OSError, ValueError):
        return ABSENT


def holds(path: str, fingerprint: str) -> bool:
    """Returns whether `path` still has every aspect of the fingerprint."""
    return all(look(path, kind_of(aspect)) == aspect for aspect in fingerprint.split())


def combined(*fingerprints: str) -> str:
    """Merges fingerprints of one path.

    Of two aspects of one kind the first is kept, since that is the one that may be outdated.
    """
    aspects: dict[str, str] = {}
    for aspect in " ".join(fingerprints).split():
        aspects.setdefault(kind_of(aspect), aspect)
    return " ".join(aspects.values())


def aspect_of(fingerprint: str, kind: str) -> str:
    """Returns a fingerprint's aspect of this kind, or an empty string if it has none."""
    return next((aspect for aspect in fingerprint.split() if kind_of(aspect) == kind), "")


def without_times(inputs: dict[str, str]) -> dict[str, str]:
    """Reduces each fingerprint to one aspect, if possible one that survives a copy or a `touch`."""
    kept = {}
    for path, fingerprint in inputs.items():
        aspects = {kind_of(aspect): aspect for aspect in fingerprint.split()}
        if aspects.get(LINK) == LINK:
            del aspects[LINK]
        kinds = (CONTENT, LISTING, ABSENT, STAT, LINK, PRESENT)
        if found := next((aspects[kind] for kind in kinds if kind in aspects), None):
            kept[path] = found
    return kept
