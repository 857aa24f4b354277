"""Getting a kernel that is already built, and a `tld check` with nothing to do."""

import json
import os
import shutil
import sys
from collections.abc import Iterator

from benchmarks import harness
from benchmarks.harness import KERNELS, Row

# Each prints the seconds that its kernels took, the first of them with its imports.
_TIMED = """
import json, sys, time, torch
if torch.cuda.is_available():
    torch.zeros(1, device="cuda")
marks = [time.perf_counter()]
{imports}
for name in sys.argv[1:]:
    {fetch}
    marks.append(time.perf_counter())
print(json.dumps([end - start for start, end in zip(marks, marks[1:])]))
"""
_OURS = _TIMED.format(imports="import tld", fetch='tld.load(f"reference.py:{name}").compile()')
_STOCK = _TIMED.format(imports="import reference", fetch="getattr(reference, name)()")


def measure(repeats: int) -> Iterator[Row]:
    with harness.fresh_workspace():
        # A GEMM first, since it needs the larger of TileLang's runtime libraries.
        order = sorted(KERNELS, key=lambda name: name != "gemm")
        rounds = [(_times(_OURS, order), _times(_STOCK, order)) for _ in range(repeats + 1)][1:]
        ours, stock = zip(*rounds, strict=True)
        yield Row(
            "first fetch, torch loaded",
            "import tilelang + disk hit",
            [each[0] for each in ours],
            [each[0] for each in stock],
        )
        yield Row(
            "each further fetch",
            "stock disk hit",
            [sum(each[1:]) / len(each[1:]) for each in ours],
            [sum(each[1:]) / len(each[1:]) for each in stock],
        )

        script = shutil.which("tld", path=os.path.dirname(sys.executable))
        check = [*([script] if script else harness.TLD), "check", "reference.py"]
        harness.run(*check)
        pairs = [
            (
                harness.timed(harness.run, *check),
                harness.timed(harness.run, sys.executable, "-c", "pass"),
            )
            for _ in range(4 * repeats)
        ]
        ours, peer = map(list, zip(*pairs, strict=True))
        yield Row("`tld check`, nothing changed", "`python -c pass`", ours, peer, as_cost=True)


def _times(script: str, names: list[str]) -> list[float]:
    printed = harness.run(sys.executable, "-c", script, *names)
    return json.loads(printed.splitlines()[-1])
