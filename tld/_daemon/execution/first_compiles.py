"""The first compile that needs a precompiled header makes it, and the others must wait for that.

They wait in the daemon, so that their slots go to other work.
"""

import asyncio
import contextlib
from collections.abc import Iterator

from tld import _device_compiler
from tld._daemon.base.lru import Lru
from tld._protocol import fingerprints
from tld._protocol.jobs import Compile, EmitPtx

_REMEMBERED = 64
_MOST_SPARES = 4


class FirstCompiles:
    def __init__(self) -> None:
        self._made: Lru[str, asyncio.Event] = Lru(_REMEMBERED)
        self._spares: set[str] = set()

    def claim_spare(self, job: object) -> bool:
        """Whether to run this job only for its header, which an edit may soon need."""
        key = header_key(job)
        if key in self._spares or len(self._spares) >= _MOST_SPARES:
            return False
        self._spares.add(key)
        return True

    def under_way(self, job: object) -> asyncio.Event | None:
        """Set when the job that is making this job's header has ended."""
        made = self._made.get(header_key(job))
        return made if made and not made.is_set() else None

    @contextlib.contextmanager
    def running(self, job: object) -> Iterator[None]:
        made = asyncio.Event()
        if (key := header_key(job)) and not self._made.get(key):
            self._made.put(key, made)
        try:
            yield
        finally:
            made.set()


def header_key(job: object) -> str:
    """Empty for a job that needs no header."""
    if not isinstance(job, EmitPtx | Compile) or (isinstance(job, Compile) and job.binary):
        return ""
    head = _device_compiler.precompiled_part(job.device)
    return fingerprints.key_of(head.source, head.target, head.flags) if head else ""
