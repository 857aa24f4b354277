"""The format of an entry in the team cache:

    magic (8) | signature (32) | the entry as the local store keeps it

The signature is an HMAC-SHA-256, under the team's secret, of the entry's name and contents. So a
genuine entry that is copied to another name is refused too.
"""

import hmac
import os

from tld._store.entries import Damaged

FORMAT = 1
MAGIC = b"TLDTEAM%d" % FORMAT
_HEADER_BYTES = len(MAGIC) + 32


def name_of(kind: str, key: str) -> str:
    return f"v{FORMAT}/{kind}/{key}"


def signed(secret: str, kind: str, key: str, entry: bytes) -> bytes:
    return _header(secret, kind, key, entry) + entry


def verified(secret: str, kind: str, key: str, data: bytes) -> bytes:
    """Raises Damaged. Nothing of an entry is parsed before this has passed it."""
    entry = data[_HEADER_BYTES:]
    if not hmac.compare_digest(data[:_HEADER_BYTES], _header(secret, kind, key, entry)):
        raise Damaged("it was altered, or signed with another TLD_REMOTE_SECRET")
    return entry


def _header(secret: str, kind: str, key: str, entry: bytes) -> bytes:
    text = f"{name_of(kind, key)}\n".encode() + entry
    return MAGIC + hmac.digest(os.fsencode(secret), text, "sha256")
