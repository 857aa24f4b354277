"""This module sends warnings that concern no kernel to the log and to the waiting client."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from tld._daemon.base.lru import Lru
from tld._protocol.remote import Notice

_REPEAT_SECONDS = 600

_log = logging.getLogger(__name__)
_logged: Lru[str, float] = Lru(256)
_listeners: ContextVar[dict[Callable[[Notice], object], set[str]]] = ContextVar("listeners")


@contextlib.contextmanager
def sent_to(send: Callable[[Notice], object]) -> Iterator[None]:
    """Sends each warning once, whether it arises in this task or in one that this task starts."""
    listeners: dict[Callable[[Notice], object], set[str]] = {send: set()}
    token = _listeners.set(listeners)
    try:
        yield
    finally:
        listeners.clear()  # tasks that outlive the request still see this dictionary
        _listeners.reset(token)


def warn(message: str) -> None:
    """Logs a warning unless it was logged lately, and sends it to the current request's client."""
    last = _logged.get(message)
    if last is None or time.monotonic() - last > _REPEAT_SECONDS:
        _logged.put(message, time.monotonic())
        _log.warning("%s", message)
    for send, told in _listeners.get({}).items():
        if message not in told:
            told.add(message)
            send(Notice(message))
