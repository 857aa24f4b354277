"""Records the libraries that failed their verification, for `tld status` and exports."""

from typing import NamedTuple

from tld._store.store import Store

REJECTION = "rejection"


class Rejection(NamedTuple):
    """Says why a library was replaced or withdrawn. It is stored under the library's key."""

    message: str
    time: float
    is_withdrawn: bool  # the kernel does not compile, so no other library took its place


def latest(store: Store, count: int) -> list[Rejection]:
    """Returns the most recent rejections, the latest last."""
    stored = (store.record(REJECTION, key, Rejection) for key in store.keys(REJECTION))
    return sorted(filter(None, stored), key=lambda rejection: rejection.time)[-count:]
