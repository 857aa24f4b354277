"""What a job costs on Ray, beside the same job in a local worker.

A sweep of GEMMs is built both ways, once both are warm. Ray is a private one on this machine, so
no network is in the figures. Processor time is counted by process, because the parts that do not
spread over a cluster decide how far a sweep scales: the ratio of the daemon's row, and of the
driver's, is how many cores it can keep busy.
"""

import contextlib
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness

CONFIGURATIONS = 12
_TICK_SECONDS = 0.01
_SWEEP = """
import tilelang
import tilelang.language as T


# tld: K=sweep{depths}
@tilelang.jit(out_idx=[-1])
def gemm(K, M=1024, N=1024):
    @T.prim_func
    def main(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((K, N), "float16"),
        C: T.Tensor((M, N), "float16"),
    ):
        with T.Kernel(N // 128, M // 128, threads=128) as (column, row):
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((64, 128), "float16")
            total = T.alloc_fragment((128, 128), "float32")
            T.clear(total)
            for k in T.Pipelined(K // 64, num_stages=3):
                T.copy(A[row * 128, k * 64], a)
                T.copy(B[k * 64, column * 128], b)
                T.gemm(a, b, total)
            T.copy(total, C[row * 128, column * 128])

    return main
"""
_PARTS = {
    "all": "in all",
    "node": "on the node",
    "elaboration": "elaborating on the client",
    "daemon": "in the daemon",
    "driver": "in Ray's driver",
}


def measure(repeats: int) -> Iterator[harness.Row]:
    depths = itertools.count(1024, 64)
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    idling: dict[str, float] = {}  # what Ray uses in a second with no jobs, which is taken off

    def build(executor: str, count: int) -> float:
        Path("sweep.py").write_text(_SWEEP.format(depths=tuple(itertools.islice(depths, count))))
        return harness.timed(harness.tld, "build", "sweep.py", "--executor", executor)

    with harness.fresh_workspace():
        for executor in ("local", "ray"):
            build(executor, 2)
        daemon = json.loads(harness.tld("status", "--json"))["pid"]
        for _, executor in itertools.product(range(repeats), ("local", "ray")):
            before = _processor_seconds(daemon)
            samples[executor, "wall"].append(wall := build(executor, CONFIGURATIONS))
            used = _processor_seconds(daemon) - before
            for part in ("node", "driver"):
                if executor == "local":
                    idling[part] = used.pop(part, 0) / wall
                else:
                    used[part] = max(used[part] - idling[part] * wall, _TICK_SECONDS)
            used["all"] = used.total()
            for part in _PARTS:
                samples[executor, part].append(used[part] / CONFIGURATIONS)

    title = f"A sweep of {CONFIGURATIONS} GEMMs on Ray, one node"
    yield harness.Row(title, "local workers", samples["ray", "wall"], samples["local", "wall"])
    for part, where in _PARTS.items():
        title = f"Processor time for one GEMM on Ray, {where}"
        yield harness.Row(
            title, "all of a local build", samples["ray", part], samples["local", "all"]
        )


def _processor_seconds(daemon: int) -> Counter[str]:
    """Of the daemon and its descendants. A parent's times take in the children that have ended."""
    import psutil

    used: Counter[str] = Counter()

    def add(process: psutil.Process, part: str) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            used[part] += sum(process.cpu_times()[:4])
            for child in process.children():
                if part == "daemon":
                    add(child, "driver" if "tld._ray" in child.cmdline() else "elaboration")
                else:
                    add(child, "node" if part == "driver" else part)

    add(psutil.Process(daemon), "daemon")
    return used
