"""Tells which code a call comes from, and wraps functions so that such calls are noticed."""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from types import ClassMethodDescriptorType, FrameType
from typing import Any

from tld_compiler.user_code.reads.input_log import input_log

# Takes the calling frame, and the call's positional and keyword arguments.
Listener = Callable[[FrameType, tuple[Any, ...], dict[str, Any]], None]

# These use the clock and the like for their own ends, such as a log's lines or a lock's timeout.
_SELF_CONTAINED = frozenset(
    {"logging", "threading", "tempfile", "importlib", "linecache", "shutil", "subprocess"}
    | {"selectors", "socket", "queue", "asyncio", "multiprocessing", "concurrent.futures._base"}
    | {"zipimport", "zipfile", "tarfile", "gzip", "tqdm", "loguru", "structlog", "filelock"}
)


def user_frame(frame: FrameType | None) -> FrameType | None:
    """Returns the user's frame on whose behalf `frame` runs, looking through the standard library.

    None means that the compiler, torch or tld makes the call for itself.
    """
    while frame:
        module, file = str(frame.f_globals.get("__name__")), frame.f_globals.get("__file__")
        package = module.partition(".")[0]
        if module in _SELF_CONTAINED or package in _SELF_CONTAINED:
            return None
        if not (isinstance(file, str) and input_log().is_toolchain(file)):
            return frame
        if package not in sys.stdlib_module_names:
            return None
        frame = frame.f_back
    return None


def watch(owner: Any, name: str, listener: Listener) -> None:
    """Tells `listener` of each call that user code makes of a module's or a class's function."""
    if isinstance(original := vars(owner)[name], _WatchedFunction):
        original.listeners.append(listener)
        return
    if not isinstance(owner, type):
        setattr(owner, name, _WatchedFunction(original, listener))
        return
    watched = _WatchedFunction(original, listener)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return watched.call(sys._getframe(1), args, kwargs)

    is_of_class = isinstance(original, ClassMethodDescriptorType)
    set_on_type(owner, name, classmethod(method) if is_of_class else method)


def set_on_type(cls: type, name: str, value: Any) -> None:
    """Works like `setattr`, but also on a type that is written in C."""
    (attributes,) = gc.get_referents(vars(cls))
    attributes[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


class _WatchedFunction:
    """Wraps a function for `watch`. Like a builtin, it is not bound when a class holds it."""

    def __init__(self, function: Callable[..., Any], listener: Listener) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self.listeners = [listener]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(sys._getframe(1), args, kwargs)

    def call(self, caller: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if frame := user_frame(caller):
            for listener in self.listeners:
                listener(frame, args, kwargs)
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._function.__qualname__
