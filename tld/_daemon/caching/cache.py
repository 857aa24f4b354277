"""The cache is the daemon's view of the store: typed, partly in memory, and limited in size.

Results that do not depend on this machine are also looked up in the team's cache, and shared there.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, TypeVar

from tld._daemon.base.background import Background
from tld._daemon.base.lru import Lru
from tld._daemon.base.scheduler import Urgency
from tld._daemon.base.scope import Scope
from tld._daemon.caching.team_cache import Login, TeamCache, login_for
from tld._protocol import fingerprints
from tld._protocol.jobs import Library, Lowered
from tld._settings import Settings
from tld._store import entries, size_limit
from tld._store.store import Store

HOT_BYTES = 64 << 20
_TOUCH_SECONDS = 60
_LAST_UPLOAD_SECONDS = 10
_MAX_LOGINS = 16

Record = TypeVar("Record")
_log = logging.getLogger(__name__)


@dataclass
class _Hot:
    record: Any
    on_disk: str | None  # the file's stat signature, or None if it could not be written
    touched: float


class Cache:
    """Stores records by kind and key. Only `find` and `publish` also reach the team's cache."""

    def __init__(self, store: Store, background: Background, counters: Counter[str]) -> None:
        self.store = store
        self._background = background
        self._counters = counters
        self._hot: Lru[tuple[str, str], _Hot] = Lru(HOT_BYTES)
        self._settings: Settings | None = None  # of the last workspace that used the store
        self._limit = 0  # as it was last read
        self._size: int | None = None  # unknown until the first write has the store measured
        self._has_grown = False  # since its size was last held against the limit
        self._pruning = False
        self._warned = False
        self._teams: dict[Login, TeamCache] = {}
        self._uploads = Background(background)

    async def find(
        self, scope: Scope, kind: str, key: str, expected: type[Record]
    ) -> Record | None:
        """Looks a record up in the store, and then in the team's cache."""
        self.keep_within_limit(scope.settings)
        record, team = self.get(kind, key, expected), self._team(scope)
        if team is None:
            return record
        is_keystroke = scope.in_editor and scope.urgency == Urgency.EDIT  # it waits for no network
        if record is not None:
            # It may have been built in an editor, or while the team's cache was down or unset.
            if not scope.in_editor and _is_final(record):
                team.share(kind, key, record, replace=False)
        elif not is_keystroke:
            record = await team.fetch(kind, key, expected)
            if record is not None:
                self.put(kind, key, record)
                self.keep_within_limit(scope.settings)
        return record

    def publish(self, scope: Scope, kind: str, key: str, record: object) -> None:
        """Stores a record, and shares it with the team if it is final and comes from saved text."""
        self.put(kind, key, record)
        self.keep_within_limit(scope.settings)
        # What comes of unsaved text stays on this machine.
        if not scope.in_editor and _is_final(record) and (team := self._team(scope)):
            team.share(kind, key, record, replace=True)

    def shares(self, scope: Scope) -> bool:
        """Tells whether what this scope builds is uploaded to a team's cache."""
        login = login_for(scope)
        return not scope.in_editor and login is not None and not login.read_only

    def remove(self, kind: str, key: str) -> None:
        self._hot.drop((kind, key))
        self.store.remove(kind, key)

    async def uploaded(self) -> None:
        """Waits for the uploads that have been started, but not for later ones."""
        await self._uploads.catch_up()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.uploaded(), _LAST_UPLOAD_SECONDS)
        await asyncio.gather(*(team.close() for team in self._teams.values()))

    def get(self, kind: str, key: str, expected: type[Record]) -> Record | None:
        """Returns a record from memory or from the store. A damaged entry is deleted.

        The copy in memory counts only while its file is untouched, so clearing the store clears it
        too.
        """
        path, hot = self.store.path(kind, key), self._hot.get((kind, key))
        if hot and hot.on_disk in (None, fingerprints.of_path(path)):
            if hot.on_disk is None:
                self.put(kind, key, hot.record)  # the disk may work again
            elif time.monotonic() - hot.touched > _TOUCH_SECONDS:
                self.store.touch(kind, key)
                hot.on_disk, hot.touched = fingerprints.of_path(path), time.monotonic()
            found: Record = hot.record
            return found
        self._hot.drop((kind, key))
        data = self.store.read(kind, key)
        if data is None:
            return None
        try:
            record = entries.decode(kind, key, data, expected)
        except entries.Damaged as error:
            _log.warning("%s is damaged and will be rebuilt: %s", path, error)
            self.store.remove(kind, key)
            return None
        self.store.touch(kind, key)
        self._keep_hot(kind, key, record, len(data), fingerprints.of_path(path))
        return record

    def put(self, kind: str, key: str, record: object) -> None:
        """Writes a record to the store, or keeps it only in memory if that fails."""
        data = entries.encode(kind, key, record)
        try:
            self.store.write(kind, key, data)
        except OSError as error:
            if not self._warned:
                _log.warning("cannot write to the store, so results stay in memory only: %s", error)
            self._warned = True
            self._keep_hot(kind, key, record, len(data), None)
            return
        self._warned = False
        self._keep_hot(
            kind, key, record, len(data), fingerprints.of_path(self.store.path(kind, key))
        )
        self._has_grown = True
        if self._size is not None:
            self._size += len(data)

    def keep_within_limit(self, settings: Settings) -> None:
        """Starts to prune the store if it is over the size that these settings allow.

        Nothing else prunes, so no entry is evicted before some settings have been read.
        """
        if settings != self._settings:
            self._settings, self._limit = settings, size_limit.limit_for(self.store, settings)
            if settings.cache_size and settings.file:
                size_limit.remember(self.store, settings.file)
        is_over = self._size is None or self._size > self._limit
        if self._has_grown and is_over and not self._pruning:
            self._pruning, self._has_grown = True, False
            self._background.start(self._prune())

    def path_on_disk(self, kind: str, key: str) -> str | None:
        path = self.store.path(kind, key)
        return None if fingerprints.of_path(path) == fingerprints.ABSENT else path

    def _team(self, scope: Scope) -> TeamCache | None:
        if (login := login_for(scope)) is None:
            return None
        if login not in self._teams:
            if len(self._teams) >= _MAX_LOGINS:  # its helper leaves by itself, once it is idle
                del self._teams[next(iter(self._teams))]
            environ = scope.context.environ
            self._teams[login] = TeamCache(login, environ, self._uploads, self._counters)
        return self._teams[login]

    def _keep_hot(
        self, kind: str, key: str, record: object, size: int, on_disk: str | None
    ) -> None:
        # Decoded, a record takes about twice its bytes on disk.
        self._hot.put((kind, key), _Hot(record, on_disk, time.monotonic()), 2 * size + 1024)

    async def _prune(self) -> None:
        assert self._settings is not None
        try:
            self._limit = size_limit.limit_for(self.store, self._settings)
            while self._size is None or self._size > self._limit:
                self._size = 0  # from here it counts what is written meanwhile
                left, evicted = await asyncio.to_thread(self.store.prune, self._limit, 0.9)
                is_quiet = self._size == 0
                self._size += left
                if is_quiet and not evicted:
                    break
        finally:
            self._pruning = False


def _is_final(record: object) -> bool:
    """Tells whether a record will stay as it is, which is not so while it awaits verification."""
    if isinstance(record, Lowered):
        return not record.is_unverified
    return not (isinstance(record, Library) and record.verification == "pending")
