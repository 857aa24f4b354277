"""Large files and large workspaces."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.harness import Row
from tld._client import connection
from tld._protocol.requests import Snapshot, Watch

_HEAD = "import tilelang\nimport tilelang.language as T\n"
_IDLE_SECONDS = 10


def measure(repeats: int) -> Iterator[Row]:
    with harness.fresh_workspace() as root:
        gemm = "@tilelang.jit" + (root / "reference.py").read_text().split("@tilelang.jit")[2]
        many, one = (_edit_among(root / f"{n}.py", gemm, n, repeats) for n in (50, 1))
        yield Row(
            "edit to library, 50 kernels in the file", "a file of one", many, one, as_cost=True
        )

        trees = [_workspace(root / f"tree{share}", gemm, share) for share in (4, 1)]
        whole, quarter = ([_scan(tree) for _ in range(repeats)] for tree in trees)
        beside = "4 × a workspace a quarter its size"
        linear = [4 * seconds for seconds in quarter]
        yield Row("scan of 1,000 kernels among 20,000 files", beside, whole, linear, as_cost=True)

        harness.tld("serve", "1.py", "50.py")
        daemon = psutil.Process(json.loads(harness.tld("status", "--wait", "--json"))["pid"])
        time.sleep(2)
        before = _cpu_seconds(daemon)
        time.sleep(_IDLE_SECONDS)
        used = [_cpu_seconds(daemon) - before]
        yield Row(
            "CPU time of an idle daemon and its servers",
            "time passed",
            used,
            [_IDLE_SECONDS],
            as_cost=True,
        )


def _edit_among(path: Path, gemm: str, count: int, repeats: int) -> list[float]:
    """The others are all alike, so that building them first takes one lowering."""
    others = "".join(gemm.replace("def gemm", f"def other{n}") for n in range(count - 1))
    path.write_text(_HEAD + others + gemm)
    times = []
    with _watching(path) as snapshots:
        snapshot = next(snapshots)
        for _ in range(repeats + 1):
            while not snapshot.settled:
                snapshot = next(snapshots)
            time.sleep(0.4)
            alpha = str(harness.new_constant())
            started = time.perf_counter()
            path.write_text(_HEAD + others + gemm.replace("alpha=1.0", f"alpha={alpha}"))
            while not any(
                k.status == "built" and k.args["alpha"] == alpha for k in snapshot.report.kernels
            ):
                snapshot = next(snapshots)
            times.append(time.perf_counter() - started)
    return times[1:]


def _workspace(root: Path, gemm: str, quarters: int) -> Path:
    for package in range(50 * quarters):
        folder = root / f"part{package // 10}" / f"package{package}"
        folder.mkdir(parents=True)
        for number in range(100):
            (folder / f"other{number}.{'py' if number % 2 else 'txt'}").write_text("x = 1\n" * 100)
        for number in range(5):
            (folder / f"kernel{number}.py").write_text(_HEAD + gemm)
    return root


def _scan(tree: Path) -> float:
    """Until a daemon that has not seen the files has found every kernel."""
    harness.tld("stop")
    connection.connect().close()
    count = len(list(tree.rglob("kernel*.py")))
    started = time.perf_counter()
    with _watching(tree) as snapshots:
        next(each for each in snapshots if len(each.report.kernels) == count)
        return time.perf_counter() - started


@contextlib.contextmanager
def _watching(path: Path) -> Iterator[Iterator[Snapshot]]:
    with contextlib.closing(connection.connect()) as daemon:
        daemon.send(Watch(connection.current_context(), [str(path)]))
        yield iter(daemon.receive, None)


def _cpu_seconds(daemon: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in [daemon, *daemon.children(recursive=True)])
