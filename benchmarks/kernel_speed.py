"""Kernels built by tld run as fast as those from stock's nvcc, and cost no more to call."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, fresh_workspace, run, tld

NEEDS_GPU = True
PROGRAM = Path(__file__).parent / "programs" / "time_kernels.py"


def measure(repeats: int) -> Iterator[Row]:
    with fresh_workspace() as root:
        run(sys.executable, PROGRAM, root / "times.json", repeats)
        if fallbacks := json.loads(tld("status", "--json"))["fallbacks"]:
            raise RuntimeError(f"some kernels were left to TileLang: {fallbacks}")
        times = json.loads((root / "times.json").read_text())
    yield Row("A call through `tld.load`", "a call through stock", *times["calls"], as_cost=True)
    for name, (ours, peer) in times["kernels"].items():
        yield Row(f"Run time: {name}", "stock's nvcc build", ours, peer, as_cost=True)
