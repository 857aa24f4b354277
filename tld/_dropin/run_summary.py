"""What became of the compiles of a run. Each of its processes appends lines to one file."""

import contextlib
import json
import os
import sys
import tempfile
from collections import Counter

VARIABLE = "TLD_RUN_TALLY"
CACHED, BUILT, FAILED, STOCK = "cached", "built", "failed", "left to TileLang"
_WARNING, _HIDDEN_WARNING = "warning", "hidden warning"


def start() -> str:
    """Returns the path of a new file, whose first line says where the user reads errors."""
    descriptor, path = tempfile.mkstemp(prefix="tld-run-")
    with open(descriptor, "w") as file:
        print(json.dumps(["stderr", _identity(2)]), file=file)
    return path


def note(result: str, detail: str = "") -> None:
    if path := os.environ.get(VARIABLE):
        with (
            contextlib.suppress(OSError),
            open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file,
        ):
            file.write(f"{json.dumps([result, detail])}\n".encode())


def note_warning(text: str) -> None:
    """One that was printed to a captured stderr, as under pytest, is shown again at the end."""
    users = _lines(os.environ.get(VARIABLE, ""))[:1]
    is_shown = sys.stderr is sys.__stderr__ and users == [("stderr", _identity(2))]
    note(_WARNING if is_shown else _HIDDEN_WARNING, text)


def hidden_warnings(path: str) -> list[str]:
    return list(dict.fromkeys(text for kind, text in _lines(path) if kind == _HIDDEN_WARNING))


def summary(path: str) -> str:
    lines = _lines(path)
    results = Counter(kind for kind, _ in lines if kind in (CACHED, BUILT, FAILED, STOCK))
    counts = [f"{results[kind]} {kind}" for kind in (CACHED, BUILT, FAILED, STOCK) if results[kind]]
    if not counts:
        return "no kernels were compiled"
    text = f"{_counted(results.total(), 'kernel')}: {', '.join(counts)}"
    if reasons := Counter(" ".join(reason.split()) for kind, reason in lines if kind == STOCK):
        others = "; `tld status` has the other reasons" if len(reasons) > 1 else ""
        text += f" ({reasons.most_common(1)[0][0]}{others})"
    if warnings := {text for kind, text in lines if kind in (_WARNING, _HIDDEN_WARNING)}:
        text += f"; {_counted(len(warnings), 'warning')}"
    return text


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _identity(descriptor: int) -> str:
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
