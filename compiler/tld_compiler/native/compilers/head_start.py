"""Lets nvcc's front end read its headers while the kernel is still being lowered.

Its input ends by including the body. It takes no pipe for that, but a write lease on the body's
file holds it in `open`. A worker has one job, so at most one front end waits.
"""

import fcntl
import os
import signal
import subprocess
from pathlib import Path
from typing import BinaryIO, NamedTuple

_FOLDER = Path("head-start")  # apart from the files of a compile that cannot use it
_BODY = "body.h"
# Linux breaks a lease after 45 s. The front end must then fail, and not compile an empty body.
_END_OF_BODY = "\n#define TLD_BODY_IS_WHOLE\n"
_INCLUDES_BODY = f'\n#include "{_BODY}"\n#ifndef TLD_BODY_IS_WHOLE\n#error no body\n#endif\n'


class FrontEnd(NamedTuple):
    command: list[str]  # it ends with `INPUT -o OUTPUT`
    environ: dict[str, str]
    headers: str


class _Waiting(NamedTuple):
    front_end: FrontEnd
    process: subprocess.Popen[str]
    body: BinaryIO


_waiting: _Waiting | None = None


def begin(front_end: FrontEnd) -> None:
    """Raises OSError, as on a file system without leases."""
    global _waiting
    if _is_waiting(front_end):
        return
    _abandon()
    _FOLDER.mkdir(exist_ok=True)
    (_FOLDER / front_end.command[-3]).write_bytes(os.fsencode(front_end.headers + _INCLUDES_BODY))
    body = (_FOLDER / _BODY).open("wb")
    # A lease's holder is signalled when someone waits, and the usual SIGIO would end this process.
    fcntl.fcntl(body, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(body, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    process = subprocess.Popen(
        front_end.command,
        cwd=_FOLDER,
        env=front_end.environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    _waiting = _Waiting(front_end, process, body)


def finish(front_end: FrontEnd, body: str) -> str | None:
    """What it printed, with its output in this folder. None if it must be run from the start."""
    global _waiting
    if _waiting is None or not _is_waiting(front_end):
        _abandon()
        return None
    waiting, _waiting = _waiting, None
    with waiting.body as file:
        file.write(os.fsencode(body + _END_OF_BODY))
    log, _ = waiting.process.communicate()
    if waiting.process.returncode != 0:
        return None
    output = front_end.command[-1]
    os.replace(_FOLDER / output, output)
    return log


def _is_waiting(front_end: FrontEnd) -> bool:
    return (
        _waiting is not None and _waiting.front_end == front_end and _waiting.process.poll() is None
    )


def _abandon() -> None:
    global _waiting
    if _waiting:
        _waiting.process.kill()
        _waiting.body.close()
        _waiting.process.communicate()
    _waiting = None
