"""Stores the earlier times of a kernel.

`bench/v1/DIGEST.json` maps the keys of builds to their medians, oldest first.
"""

import contextlib
import json
from typing import NamedTuple

from tld import _home
from tld._protocol import fingerprints
from tld._store import atomic

_KEPT = 2


class EarlierTime(NamedTuple):
    """Holds the median time of another build of the same kernel."""

    key: str
    median_ms: float


def record(subject: object, key: str, median_ms: float) -> EarlierTime | None:
    """Stores a build's time, and returns the time of the last other build, if there is one."""
    path = f"{_home.current().state}/bench/v1/{fingerprints.key_of(subject)[:32]}.json"
    others: list[EarlierTime] = []
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError), open(path) as file:
        others = [
            EarlierTime(k, float(ms)) for k, ms in json.load(file).items() if k != key and ms > 0
        ]
    with contextlib.suppress(OSError):
        atomic.write(path, json.dumps(dict([*others, (key, median_ms)][-_KEPT:])).encode())
    return others[-1] if others else None
