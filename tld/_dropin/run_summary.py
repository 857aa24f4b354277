"""Counts what became of a run's compiles. Each process of the run appends lines to one file."""

import contextlib
import json
import os
import sys
import tempfile
from collections import Counter

from tld._rendering import counted

VARIABLE = "TLD_RUN_TALLY"
CACHED, BUILT, FAILED, STOCK = "cached", "built", "failed", "left to TileLang"
_WARNING, _HIDDEN_WARNING = "warning", "hidden warning"


def start() -> str:
    """Creates the file and returns its path. Its first line identifies the user's stderr."""
    descriptor, path = tempfile.mkstemp(prefix="tld-run-")
    with open(descriptor, "w") as file:
        print(json.dumps(["stderr", _file_identity(2)]), file=file)
    return path


def note(result: str, detail: str = "") -> None:
    """Appends a result to the run's file, if this process is part of a run."""
    if path := os.environ.get(VARIABLE):
        with (
            contextlib.suppress(OSError),
            open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file,
        ):
            file.write(f"{json.dumps([result, detail])}\n".encode())


def note_warning(text: str) -> None:
    """Records a printed warning, and whether stderr was captured, as it is under pytest."""
    first_line = next(iter(_lines(os.environ.get(VARIABLE, ""))), None)
    is_shown = sys.stderr is sys.__stderr__ and first_line == ("stderr", _file_identity(2))
    note(_WARNING if is_shown else _HIDDEN_WARNING, text)


def hidden_warnings(path: str) -> list[str]:
    """Returns the warnings that went to a captured stderr, to be shown again at the end."""
    return list(dict.fromkeys(text for kind, text in _lines(path) if kind == _HIDDEN_WARNING))


def summary(path: str) -> str:
    """Returns the line that sums up a run's compiles."""
    lines = _lines(path)
    results = Counter(kind for kind, _ in lines if kind in (CACHED, BUILT, FAILED, STOCK))
    counts = [f"{results[kind]} {kind}" for kind in (CACHED, BUILT, FAILED, STOCK) if results[kind]]
    if not counts:
        return "no kernels were compiled"
    text = f"{counted(results.total(), 'kernel')}: {', '.join(counts)}"
    if reasons := Counter(" ".join(reason.split()) for kind, reason in lines if kind == STOCK):
        others = "; `tld status` has the other reasons" if len(reasons) > 1 else ""
        text += f" ({reasons.most_common(1)[0][0]}{others})"
    if warnings := {text for kind, text in lines if kind in (_WARNING, _HIDDEN_WARNING)}:
        text += f"; {counted(len(warnings), 'warning')}"
    return text


def _file_identity(descriptor: int) -> str:
    with contextlib.suppress(OSError):
        status = os.fstat(descriptor)
        return f"{status.st_dev} {status.st_ino}"
    return ""


def _lines(path: str) -> list[tuple[str, str]]:
    lines = []
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        for kind, detail in map(json.loads, file):
            lines.append((kind, detail))
    return lines
