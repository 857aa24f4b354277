"""Signs and checks the entries of the team cache, which have this format:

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
    """Returns the name under which a back end stores an entry."""
    return f"v{FORMAT}/{kind}/{key}"


def signed(secret: str, kind: str, key: str, entry: bytes) -> bytes:
    """Returns a store entry with the team cache's header before it."""
    return _header(secret, kind, key, entry) + entry


def verified(secret: str, kind: str, key: str, data: bytes) -> bytes:
    """Returns the store entry inside `data`. Raises Damaged if the signature is wrong.

    Nothing of an entry may be parsed before this has passed it.
    """
    entry = data[_HEADER_BYTES:]
    if not hmac.compare_digest(data[:_HEADER_BYTES], _header(secret, kind, key, entry)):
        raise Damaged("it was altered, or signed with another TLD_REMOTE_SECRET")
    return entry


def _header(secret: str, kind: str, key: str, entry: bytes) -> bytes:
    text = f"{name_of(kind, key)}\n".encode() + entry
    return MAGIC + hmac.digest(os.fsencode(secret), text, "sha256")
