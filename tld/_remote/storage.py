"""Defines what a back end of the team cache must do, and chooses one by its URL."""

import sys
from typing import Protocol

DOWNLOADS = 16  # at once
UPLOADS = 8
MAX_ENTRY_BYTES = 128 << 20


class Storage(Protocol):
    """Defines a back end, which is called from several threads and may raise anything."""

    def read(self, name: str) -> bytes | None:
        """Returns an entry, or None if there is no such entry."""

    def has(self, name: str) -> bool: ...

    def write(self, name: str, data: bytes) -> None:
        """Stores an entry so that readers see all of it or none of it."""


class Unusable(Exception):
    """Says why a URL cannot be used, in a message that holds nothing secret."""


def connect(url: str) -> Storage:
    """Returns the back end for a URL."""
    is_redis = url.startswith(("redis://", "rediss://"))
    try:
        if is_redis:
            from tld._remote.redis_storage import RedisStorage

            return RedisStorage(url)
        from tld._remote.fsspec_storage import FsspecStorage

        return FsspecStorage(url)
    except ImportError:
        if not is_redis and not url.startswith(("s3://", "file://")):
            raise Unusable(f"{sys.executable} lacks fsspec's package for such URLs") from None
        extra = "redis" if is_redis else "s3"
        raise Unusable(f"install tld's `{extra}` extra for {sys.executable}") from None
    except ValueError:
        raise Unusable(
            "its URL is not valid; use redis://HOST:PORT, s3://BUCKET/PREFIX or a folder"
        ) from None


def public_name(url: str) -> str:
    """Returns the URL without a login or options, even where a password is not properly escaped."""
    scheme, _, rest = url.partition("://")
    login, _, place = rest.rpartition("@")
    return f"{scheme}://{'…' if '?' in login else place.partition('?')[0]}"
