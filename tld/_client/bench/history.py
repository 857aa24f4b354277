"""Earlier times of a kernel. `bench/v1/DIGEST.json` maps builds' keys to medians, oldest first."""

import contextlib
import json
from typing import NamedTuple

from tld import _home
from tld._protocol import fingerprints
from tld._store import atomic

_KEPT = 2


class Earlier(NamedTuple):
    key: str
    median_ms: float


def exchange(subject: object, key: str, median_ms: float) -> Earlier | None:
    """Note this time, and return that of the last other build."""
    path = f"{_home.current().state}/bench/v1/{fingerprints.key_of(subject)[:32]}.json"
    others: list[Earlier] = []
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError), open(path) as file:
        others = [Earlier(k, float(ms)) for k, ms in json.load(file).items() if k != key and ms > 0]
    with contextlib.suppress(OSError):
        atomic.write(path, json.dumps(dict([*others, (key, median_ms)][-_KEPT:])).encode())
    return others[-1] if others else None
