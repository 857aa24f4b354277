"""A whole autotuning script, imports and timing included, for a kernel that no cache has seen."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, fresh_workspace, new_constant, run, timed, tld

NEEDS_GPU = True
PROGRAM = Path(__file__).parent / "programs" / "sweep.py"


def measure(repeats: int) -> Iterator[Row]:
    ours, peer = [], []
    with fresh_workspace() as root:
        script = shutil.copy(PROGRAM, root)
        tld("build", "reference.py:gemm")  # the daemon is warm, as after any earlier build
        for _ in range(repeats):
            ours.append(timed(tld, "run", script, new_constant()))
            peer.append(timed(run, sys.executable, script, new_constant()))
    yield Row("Autotune, 32 gemm configurations", "stock", ours, peer, times_as_fast=2)
