"""Gives user code the client's time zone, number of threads and place in a process group."""

import datetime
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from tld._protocol import facts, fingerprints
from tld_compiler.user_code.reads.callers import user_frame, watch
from tld_compiler.user_code.reads.input_log import input_log

_SYSTEM_ZONE = "/etc/localtime"
_ZONE_VARIABLES = ("TZ", "TZDIR")
_ZONE_ATTRIBUTES = ("timezone", "altzone", "daylight", "tzname")
_USING_THE_ZONE: list[tuple[Any, str]] = [
    *((time, name) for name in ("localtime", "ctime", "mktime", "strftime")),
    *((datetime.datetime, name) for name in ("fromtimestamp", "astimezone", "timestamp")),
    (datetime.date, "fromtimestamp"),
]
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "OMP_DYNAMIC", "OMP_PLACES", "OMP_PROC_BIND"),
    *("MKL_NUM_THREADS", "MKL_DOMAIN_NUM_THREADS", "MKL_DYNAMIC"),
)


def set_time_zone(environ: dict[str, str]) -> None:
    """Adopts the client's time zone.

    This must run before the environment is replaced, since the C library reads all of that.
    """
    if given := {name: environ[name] for name in _ZONE_VARIABLES if name in environ}:
        os.environ.update(given)
    time.tzset()


def install() -> None:
    """Installs the hooks for the time zone and, if torch is loaded, for threads and ranks."""
    _watch_time_zone()
    if torch := sys.modules.get("torch"):
        _answer_thread_count(torch)
        if torch.distributed.is_available():
            _answer_process_group(torch.distributed)


def _watch_time_zone() -> None:
    values = {name: vars(time).pop(name) for name in _ZONE_ATTRIBUTES}

    def attribute(name: str) -> Any:
        if name not in values:
            raise AttributeError(f"module 'time' has no attribute {name!r}")
        if user_frame(sys._getframe(1)):
            _note_time_zone()
        return values[name]

    vars(time)["__getattr__"] = attribute
    for owner, name in _USING_THE_ZONE:
        watch(owner, name, _note_time_zone)


def _note_time_zone(*_: Any) -> None:
    input_log().note_variables(_ZONE_VARIABLES)
    if "TZ" not in input_log().program.environ:
        input_log().note_file(_SYSTEM_ZONE, fingerprints.look(_SYSTEM_ZONE, fingerprints.CONTENT))


def _answer_thread_count(torch: Any) -> None:
    """Reports the client's number of threads. A worker's torch has one, so that it can fork."""
    real, choose = torch.get_num_threads, torch.set_num_threads
    is_chosen = False

    def set_num_threads(count: int) -> None:
        nonlocal is_chosen
        choose(count)
        is_chosen = True

    def get_num_threads() -> int:
        is_clients = user_frame(sys._getframe(1)) and not is_chosen
        return _clients_thread_count() if is_clients else int(real())

    vars(torch).update(get_num_threads=get_num_threads, set_num_threads=set_num_threads)


def _clients_thread_count() -> int:
    """Asks a new process, since torch's count depends on the libraries that it was built with."""
    program = input_log().program
    input_log().note_variables(_THREAD_VARIABLES)
    input_log().note_surroundings("machine")

    def ask() -> int:
        command = [sys.executable, "-P", "-c", "import torch; print(torch.get_num_threads())"]
        with input_log().ignoring_reads():
            return int(subprocess.check_output(command, env=program.environ).split()[-1])

    settings = [program.machine, *map(program.environ.get, _THREAD_VARIABLES)]
    return input_log().code.get("threads", "", repr(settings).encode(), ask)


def _answer_process_group(distributed: Any) -> None:
    def answering(real: Callable[..., Any], fact: str) -> Callable[..., Any]:
        def answer(group: Any = None) -> Any:
            is_default = group is None and user_frame(sys._getframe(1))
            known = input_log().ask(fact) if is_default else None
            return real(group) if known is None else known

        return answer

    def is_initialized() -> bool:
        is_clients = user_frame(sys._getframe(1)) and input_log().ask(facts.IN_PROCESS_GROUP)
        return bool(is_clients or really_is_initialized())

    def barrier(*args: Any, **kwargs: Any) -> Any:
        """Returns at once for a rank, since a worker has no other ranks to wait for."""
        return None if input_log().ask(facts.IN_PROCESS_GROUP) else real_barrier(*args, **kwargs)

    really_is_initialized, real_barrier = distributed.is_initialized, distributed.barrier
    vars(distributed).update(
        barrier=barrier,
        is_initialized=is_initialized,
        get_rank=answering(distributed.get_rank, facts.RANK),
        get_world_size=answering(distributed.get_world_size, facts.WORLD_SIZE),
    )
