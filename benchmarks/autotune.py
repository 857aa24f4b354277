"""A whole autotuning script, imports and timing included, for a kernel that no cache has seen."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import (
    REFERENCE,
    Row,
    fresh_workspace,
    new_constant,
    run,
    timed,
    tld,
    verify_libraries,
)

NEEDS_GPU = True
PROGRAM = Path(__file__).parent / "programs" / "sweep.py"
SWEEPS = {"gemm": "32 gemm configurations", "large": "4 of the large attention backward"}


def measure(repeats: int) -> Iterator[Row]:
    for kernel, description in SWEEPS.items():
        ours, peer = [], []
        with fresh_workspace() as root:
            script = shutil.copy(PROGRAM, root)
            shutil.copy(REFERENCE.with_name("large.py"), root)
            tld("build", "reference.py:gemm")  # the daemon is warm, as after any earlier build
            for _ in range(repeats):
                ours.append(timed(tld, "run", script, kernel, new_constant()))
                verify_libraries()  # or the daemon would do that beside the peer
                peer.append(timed(run, sys.executable, script, kernel, new_constant()))
        yield Row(f"Autotune, {description}", "stock", ours, peer)
