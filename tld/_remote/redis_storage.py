"""Stores entries in Redis, or in a server that speaks its protocol."""

import os
from typing import cast

import redis

_PREFIX = "tld/"


class RedisStorage:
    """Implements `Storage` for Redis. The server's own policy evicts entries."""

    def __init__(self, url: str) -> None:
        # A password in the URL wins over this one, which is where redis-cli looks.
        self._client = redis.Redis.from_url(url, password=os.environ.get("REDISCLI_AUTH"))

    def read(self, name: str) -> bytes | None:
        return cast(bytes | None, self._client.get(_PREFIX + name))

    def has(self, name: str) -> bool:
        return bool(self._client.exists(_PREFIX + name))

    def write(self, name: str, data: bytes) -> None:
        self._client.set(_PREFIX + name, data)
