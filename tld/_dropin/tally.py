"""What became of the compiles of a run. Each of its processes appends lines to one file."""

import contextlib
import os
from collections import Counter

VARIABLE = "TLD_RUN_TALLY"
CACHED, BUILT, FAILED, STOCK = "cached", "built", "failed", "left to TileLang"


def note(result: str, reason: str = "") -> None:
    if path := os.environ.get(VARIABLE):
        line = f"{result}\t{' '.join(reason.split())}\n"
        with (
            contextlib.suppress(OSError),
            open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file,
        ):
            file.write(line.encode(errors="replace"))


def summary(path: str) -> str:
    lines = []
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        lines = [line.rstrip("\n").partition("\t") for line in file]
    results = Counter(result for result, _, _ in lines)
    counts = [
        f"{results[result]} {result}"
        for result in (CACHED, BUILT, FAILED, STOCK)
        if results[result]
    ]
    if not counts:
        return "no kernels were compiled"
    noun = "kernel" if len(lines) == 1 else "kernels"
    text = f"{len(lines)} {noun}: {', '.join(counts)}"
    if reasons := Counter(reason for _, _, reason in lines if reason):
        others = "; `tld status` has the other reasons" if len(reasons) > 1 else ""
        text += f" ({reasons.most_common(1)[0][0]}{others})"
    return text
