"""Follows a library that this program has loaded before it was verified.

The store lists the library until its verification is done. A kernel looks at that entry as it is
called, so it needs no connection, and neither a fork nor a daemon's restart can lose the result.
"""

import contextlib
import os
import sys
import threading
import time
import warnings

from tld._client import connection, runtime
from tld._errors import ToolchainFault, UsageError
from tld._protocol.jobs import Library
from tld._protocol.requests import NotVerified, Verified, VerifyHeld, VerifyStored
from tld._store.store import LIBRARY, UNVERIFIED, Store

_POLL_SECONDS = 0.001  # between two checks of the store
_RETRY_SECONDS = 60  # before asking a daemon that is never idle, or is not running

_unverified_code: dict[str, runtime.CodeIdentity] = {}  # what this program has loaded, by key


class PendingLibrary:
    """Tracks a loaded library whose verification may not be done yet."""

    def __init__(self, key: str, library: Library) -> None:
        assert library.unverified is not None
        self._key = key
        self._library = library
        self._store = Store(library.unverified.store)
        self._listing = self._store.path(UNVERIFIED, key)
        self._result: Verified | None = None
        self._next_poll = self._next_attempt = 0.0
        self._next_request = time.monotonic() + _RETRY_SECONDS

    def before_launch(self) -> Library | None:
        """Returns the library to launch from now on, or None while there is no result.

        A CUDA graph keeps the code that it captures, so a capture waits for the result.
        """
        if self._result is None:
            is_due = is_capturing() or not self._is_listed()
            if not is_due or time.monotonic() < self._next_attempt:
                return None
            try:
                self._result = self._fetch_result()
            except (ToolchainFault, UsageError) as error:
                self._next_attempt = time.monotonic() + _RETRY_SECONDS
                _warn(f"`{self._library.signature.name}` runs a build that is unverified: {error}")
                return None
        return self.wait()

    def wait(self) -> Library:
        """Returns the verified library. Raises ToolchainFault if there can be none."""
        self._result = self._result or self._fetch_result()
        if self._result.library is None:
            raise ToolchainFault(self._result.error)
        return self._result.library

    def _is_listed(self) -> bool:
        """Says whether the store lists the library as unverified, and prompts a slow daemon."""
        if (now := time.monotonic()) < self._next_poll:
            return True
        if not os.access(self._listing, os.F_OK):
            return False
        self._next_poll = now + _POLL_SECONDS
        if now > self._next_request:
            self._next_request = now + _RETRY_SECONDS
            threading.Thread(target=_request_verification, args=[self._key], daemon=True).start()
        return True

    def _fetch_result(self) -> Verified:
        stored = self._store.record(LIBRARY, self._key, Library)
        if stored and stored.verification != "pending":
            return Verified(stored)
        request = VerifyHeld(connection.current_context(), self._key, self._library)
        return connection.ask(request, Verified, private_fallback=True)


def note_loaded(key: str, library: Library) -> None:
    """Warns if this program has run other code under this key. Call it once `library` is in use."""
    identity = runtime.code_identity(library)
    earlier = _unverified_code.pop(key, identity)
    if library.unverified:
        _unverified_code[key] = identity
    if earlier != identity:
        _warn(
            f"`{library.signature.name}` has run a fast build whose code differs from stock's, "
            "so its earlier results may be wrong; from now on it runs stock's code"
        )


def is_capturing() -> bool:
    """Says whether this thread's stream is capturing a CUDA graph."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _request_verification(key: str) -> None:
    """Asks the daemon, which is started if need be, to verify a library now."""
    with (
        contextlib.suppress(ToolchainFault, UsageError, OSError),
        contextlib.closing(connection.connect()) as daemon,
    ):
        daemon.ask(VerifyStored(connection.current_context(), [key]), NotVerified)


def _warn(message: str) -> None:
    # With no registry, so that a second kernel of the same name is warned of too.
    warnings.warn_explicit(message, RuntimeWarning, __file__, 1, module="tld", registry=None)
