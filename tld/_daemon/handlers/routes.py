"""This module passes each request to its handler.

Each module of `handlers` marks its own with `@handles(RequestType)`.
"""

import importlib
import pkgutil
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tld._daemon import handlers
from tld._daemon.app import Daemon
from tld._daemon.rpc.peer import Exchange
from tld._errors import UsageError

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[object]])
_handlers: dict[type, Callable[..., Awaitable[object]]] = {}


def handles(request_type: type) -> Callable[[Handler], Handler]:
    """Returns a decorator that registers a function as the handler of one type of request."""

    def register(handler: Handler) -> Handler:
        _handlers[request_type] = handler
        return handler

    return register


def answering(daemon: Daemon) -> Callable[[object, Exchange], Awaitable[object]]:
    """Imports every handler, and returns the function that answers any request for this daemon."""
    for module in pkgutil.iter_modules(handlers.__path__):
        importlib.import_module(f"{handlers.__name__}.{module.name}")

    async def answer(request: object, exchange: Exchange) -> object:
        if type(request) not in _handlers:
            raise UsageError(f"{type(request).__name__} is not a request")
        return await _handlers[type(request)](daemon, request, exchange)

    return answer
