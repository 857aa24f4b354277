"""Which handler answers which request.

Each module of `handlers` marks its own with `@handles(RequestType)`.
"""

import importlib
import pkgutil
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, TypeVar

from tld._daemon import handlers
from tld._errors import UsageError

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[object]])
_handlers: dict[type, Callable[..., Awaitable[object]]] = {}


def handles(request_type: type) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _handlers[request_type] = handler
        return handler

    return register


@cache
def load() -> None:
    for module in pkgutil.iter_modules(handlers.__path__):
        importlib.import_module(f"{handlers.__name__}.{module.name}")


def handler_for(request: Any) -> Callable[..., Awaitable[object]]:
    if type(request) not in _handlers:
        raise UsageError(f"{type(request).__name__} is not a request")
    return _handlers[type(request)]
