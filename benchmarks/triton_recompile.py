"""The fastest peer: Triton compiling a like gemm again, in a process that is already warm."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import edits
from benchmarks.harness import Row, fresh_workspace, new_constant, run, timed_edit, tld

NEEDS_GPU = True
PROGRAM = Path(__file__).parent / "programs" / "triton_gemm.py"


def measure(repeats: int) -> Iterator[Row]:
    with fresh_workspace() as root:
        os.environ["TRITON_CACHE_DIR"] = str(root.parent / "triton")
        rounds = range(repeats + 1)  # the first warms each up
        texts = [edits.edited("a constant", "gemm", number) for number in rounds]
        ours = [timed_edit(root / "reference.py", text, "gemm") for text in texts]
        tld("stop")  # or an idle daemon would verify its libraries beside the peer
        constants = [new_constant() for _ in rounds]
        peer = list(map(float, run(sys.executable, PROGRAM, *constants).split()))
    yield Row("Edit to library: gemm", "Triton's recompile", ours[1:], peer[1:], as_cost=True)
