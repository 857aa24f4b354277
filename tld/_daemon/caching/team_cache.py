"""The team's cache lies behind the local store. It can speed a build up, and never fails one.

After one failure it is not used for a while. A probe in the background finds out whether it is
back, so no request pays for a second time-out.
"""

import asyncio
import logging
import math
import os
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

from tld._daemon.base import notices
from tld._daemon.base.background import Background
from tld._daemon.base.child_process import Helper, HelperFailed
from tld._daemon.base.lru import Lru
from tld._daemon.base.scheduler import SingleFlight, Urgency
from tld._daemon.base.scope import Scope
from tld._protocol.remote import Download, Downloaded, Upload, Uploaded
from tld._remote import signing, storage
from tld._store import entries

COUNTERS = ("remote_hits", "remote_misses", "remote_uploads", "remote_refused", "remote_errors")

_TIMEOUT_SECONDS = 2.0
_BACKOFF_TIMEOUTS = 10  # in time-outs: the pause after a failure, and the limit on a start
_SLOWEST_UPLOAD = 256 << 10  # bytes a second
# Variables that tell one login from another. Clients that agree in them share a helper.
_LOGIN = ("AWS_", "FSSPEC_", "GOOGLE_", "AZURE_", "REDIS", "SSL_CERT_", "HOME")

Record = TypeVar("Record")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Login:
    """Says which team cache a client uses, and how. Clients with equal logins share a helper."""

    url: str = field(repr=False)
    secret: str = field(repr=False)
    credentials: frozenset[tuple[str, str]] = field(repr=False)
    read_only: bool
    timeout: float


def login_for(scope: Scope) -> Login | None:
    """Returns the client's login, or None if it has no team cache or one that cannot be used."""
    environ, settings = scope.context.environ, scope.settings
    if url := environ.get("TLD_REMOTE_CACHE"):
        base = scope.context.cwd
    elif url := settings.remote_cache:
        base = settings.root
    else:
        return None
    if "://" not in url:
        url = f"file://{os.path.join(base, os.path.expanduser(url))}"
    try:
        if not (secret := environ.get("TLD_REMOTE_SECRET")):
            raise ValueError("TLD_REMOTE_SECRET is not set, so its entries cannot be checked")
        read_only = _flag(environ.get("TLD_REMOTE_READ_ONLY"), settings.remote_read_only)
        timeout = _seconds(environ.get("TLD_REMOTE_TIMEOUT"))
    except ValueError as error:
        notices.warn(f"the remote cache {storage.public_name(url)} is not used: {error}")
        return None
    credentials = frozenset(
        (name, value)
        for name, value in environ.items()
        if name.startswith(_LOGIN) or name.upper().endswith("_PROXY")
    )
    return Login(url, secret, credentials, read_only, timeout)


class TeamCache:
    """Downloads and uploads signed entries, through a helper process."""

    def __init__(
        self, login: Login, environ: dict[str, str], uploads: Background, counters: Counter[str]
    ) -> None:
        self._login = login
        self._uploads = uploads
        self._counters = counters
        self._title = f"the remote cache {storage.public_name(login.url)}"
        self._backoff_seconds = _BACKOFF_TIMEOUTS * login.timeout
        self._helper = Helper(
            "tld._remote", login.url, environ, start_seconds=self._backoff_seconds
        )
        self._downloads = SingleFlight()
        self._download_slots = asyncio.Semaphore(storage.DOWNLOADS)
        self._upload_slots = asyncio.Semaphore(storage.UPLOADS)
        self._shared: Lru[tuple[str, str], bool] = Lru(20_000)  # entries known to be there
        self._down_warning = ""  # set while the remote is not used
        self._upload_warning = ""  # why uploads were last paused
        self._retry_at = self._upload_at = 0.0
        self._probe: asyncio.Task[None] | None = None
        counters.update(dict.fromkeys(COUNTERS, 0))

    async def fetch(self, kind: str, key: str, expected: type[Record]) -> Record | None:
        """Downloads a record. Returns None if it is absent or refused, or if the remote is down."""
        return await self._downloads.join(
            f"{kind}/{key}", Urgency.CLIENT, lambda _: self._download(kind, key, expected)
        )

    def share(self, kind: str, key: str, record: object, replace: bool) -> None:
        """Uploads a record in the background. Without `replace`, an existing entry stays."""
        if self._login.read_only or (not replace and self._shared.get((kind, key))):
            return
        if self._takes_uploads():
            self._shared.put((kind, key), True)
            self._uploads.start(self._upload(kind, key, record, replace))

    async def close(self) -> None:
        if self._probe:
            self._probe.cancel()
        await self._helper.close()

    async def _download(self, kind: str, key: str, expected: type[Record]) -> Record | None:
        request = Download(signing.name_of(kind, key))
        async with self._download_slots:
            if not self._is_up():
                return None
            try:
                (data,) = await self._helper.ask(request, Downloaded, self._login.timeout)
            except (HelperFailed, TimeoutError) as error:
                self._went_down(error)
                return None
        if data is None:
            self._counters["remote_misses"] += 1
            return None
        try:
            entry = signing.verified(self._login.secret, kind, key, data)
            record = entries.decode(kind, key, entry, expected)
        except entries.Damaged as error:
            self._counters["remote_refused"] += 1
            _log.info("refused %s: %s", request.name, error)
            notices.warn(f"refused an entry of {self._title}, and will rebuild it: {error}")
            return None
        self._counters["remote_hits"] += 1
        self._shared.put((kind, key), True)
        return record

    async def _upload(self, kind: str, key: str, record: object, replace: bool) -> None:
        async with self._upload_slots:
            if not self._takes_uploads():
                self._shared.drop((kind, key))
                return
            data = signing.signed(self._login.secret, kind, key, entries.encode(kind, key, record))
            if len(data) > storage.MAX_ENTRY_BYTES:
                return
            request = Upload(signing.name_of(kind, key), data, replace)
            seconds = self._login.timeout + len(data) / _SLOWEST_UPLOAD
            try:
                reply = await self._helper.ask(request, Uploaded, seconds)
                self._counters["remote_uploads"] += reply.written
            except (HelperFailed, TimeoutError) as error:
                self._shared.drop((kind, key))
                # Reading goes on: the remote may only be full, or the login may not write.
                if self._takes_uploads():
                    self._counters["remote_errors"] += 1
                    self._upload_warning = f"cannot upload to {self._title}: {self._reason(error)}"
                    self._upload_at = time.monotonic() + self._backoff_seconds
                    notices.warn(self._upload_warning)

    def _takes_uploads(self) -> bool:
        if not self._is_up():
            return False
        if time.monotonic() < self._upload_at:
            notices.warn(self._upload_warning)
            return False
        return True

    def _is_up(self) -> bool:
        if self._down_warning:
            notices.warn(self._down_warning)
            if time.monotonic() > self._retry_at:
                self._retry_at = math.inf
                self._probe = asyncio.create_task(self._probe_remote())
        return not self._down_warning

    def _went_down(self, error: Exception) -> None:
        if not self._down_warning:
            self._counters["remote_errors"] += 1
            self._down_warning = f"building without {self._title}: {self._reason(error)}"
            self._retry_at = time.monotonic() + self._backoff_seconds
            self._helper.dismiss()  # its threads may be stuck for good
        notices.warn(self._down_warning)

    async def _probe_remote(self) -> None:
        request = Download(signing.name_of("probe", "absent"))
        try:
            await self._helper.ask(request, Downloaded, self._login.timeout)
        except (HelperFailed, TimeoutError):
            self._retry_at = time.monotonic() + self._backoff_seconds
            self._helper.dismiss()
        else:
            _log.info("%s is back", self._title)
            self._down_warning = ""
            self._shared = Lru(20_000)  # it may have come back empty

    def _reason(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no answer in {self._login.timeout:g} s"
        return str(error)


def _flag(text: str | None, default: bool) -> bool:
    if not text:
        return default
    if text.lower() not in ("0", "1", "false", "true"):
        raise ValueError(f"TLD_REMOTE_READ_ONLY must be 1 or 0, not {text!r}")
    return text.lower() in ("1", "true")


def _seconds(text: str | None) -> float:
    try:
        seconds = float(text or _TIMEOUT_SECONDS)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise ValueError(f"TLD_REMOTE_TIMEOUT must be a number of seconds above 0, not {text!r}")
    return seconds
