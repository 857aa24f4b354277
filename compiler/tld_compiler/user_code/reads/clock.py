"""Notices user code that reads the clock, its process id, or the times of a file."""

import ctypes
import datetime
import os
import re
import resource
import sys
import time
import timeit
import uuid
from importlib.machinery import ExtensionFileLoader
from types import FrameType
from typing import Any

from tld import _paths
from tld_compiler.user_code.reads import value_flow
from tld_compiler.user_code.reads.callers import Listener, set_on_type, user_frame, watch
from tld_compiler.user_code.reads.input_log import input_log

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_READERS: list[tuple[Any, str]] = [
    *((time, clock + unit) for clock in _CLOCKS for unit in ("", "_ns")),
    *((datetime.datetime, name) for name in ("now", "utcnow")),
    (datetime.date, "today"),
    (timeit, "default_timer"),
    (timeit.Timer, "timeit"),
    (uuid, "uuid1"),
    (resource, "getrusage"),
    *((os, name) for name in ("times", "getloadavg", "getpid", "getppid")),
]
# These read the clock unless they are given a time, as the argument with this index.
_CONVERTERS = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_FILE_TIMES = [f"st_{which}time{unit}" for which in "amc" for unit in ("", "_ns")]
# Functions of C and C++ that give the time or random numbers, as a library's symbols spell them.
_NATIVE = (
    r"time|clock|clock_gettime|gettimeofday|timespec_get|getpid|getrandom|getentropy|arc4random\w*"
    r"|_ZNSt\w*(?:clock3now|random_device)\w*"
)


def install() -> None:
    """Wraps the functions that give such values, and checks native libraries as they load."""
    for owner, name in _READERS:
        watch(owner, name, volatile_listener(f"it calls {owner.__name__}.{name}"))
    for name, index in _CONVERTERS.items():
        watch(time, name, _unless_given(index, volatile_listener(f"it calls time.{name}")))
    for name in _FILE_TIMES:
        set_on_type(os.stat_result, name, _file_time(vars(os.stat_result)[name]))
    watch(ctypes.CDLL, "__init__", _library_loaded)
    _watch_native_names()


def volatile_listener(why: str) -> Listener:
    """Returns a listener that notes a call as a volatile read, unless its result is only shown."""

    def note(frame: FrameType, *_: Any) -> None:
        if input_log().is_in_package_import() or not value_flow.is_only_shown(frame):
            input_log().note_volatile_read(why)

    return note


def _unless_given(index: int, listener: Listener) -> Listener:
    """Returns a listener that passes on only the calls that lack the argument at `index`."""

    def note(frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(args) <= index or args[index] is None:
            listener(frame, args, kwargs)

    return note


def _file_time(field: Any) -> property:
    """Wraps a time field of `os.stat_result`, to note that user code reads it."""

    def read(status: os.stat_result) -> Any:
        if user_frame(sys._getframe(1)) and not input_log().is_in_package_import():
            input_log().reads_file_times = True
        return field.__get__(status)

    return property(read)


def _library_loaded(frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    path = args[1] if len(args) > 1 else kwargs.get("name")  # `args[0]` is the `CDLL`
    if path and "/" in os.fsdecode(path):
        _note_library(os.fsdecode(path))


def _watch_native_names() -> None:
    look_up, create = ctypes.CDLL.__getitem__, ExtensionFileLoader.create_module

    def function(library: ctypes.CDLL, name: Any) -> Any:
        if re.fullmatch(_NATIVE, str(name)):
            input_log().note_volatile_read(f"it calls `{name}` of a native library")
        return look_up(library, name)

    def create_module(loader: ExtensionFileLoader, spec: Any) -> Any:
        _note_library(loader.path)
        return create(loader, spec)

    ctypes.CDLL.__getitem__ = function  # type: ignore[method-assign]
    set_on_type(ExtensionFileLoader, "create_module", create_module)


def _note_library(path: str) -> None:
    """Notes a volatile read if a native library of the user's links to a clock or random source.

    Native code reads the clock without a system call, so being able to counts as doing it.
    """
    path = os.path.abspath(path)
    if _paths.is_installed(path) or input_log().is_toolchain(path) or not os.path.isfile(path):
        return
    with open(path, "rb") as library:
        if symbol := re.search(rf"\0({_NATIVE})\0".encode(), library.read()):
            input_log().note_volatile_read(f"it loads {path}, which uses `{symbol[1].decode()}`")
