"""From saving an edit of the reference gemm to its result from the GPU."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import TLD, Row, fresh_workspace, new_constant, tld

NEEDS_GPU = True
SCRIPT = """\
import torch
from reference import gemm

a = torch.ones(4096, 4096, device="cuda", dtype=torch.float16)
# In one write, since the watcher prints too.
print(f"result {gemm()(a, a)[0, 0].item() / 4096}\\n", end="", flush=True)
"""


def measure(repeats: int) -> Iterator[Row]:
    ours, peer = [], []
    with fresh_workspace() as root:
        (root / "check.py").write_text(SCRIPT)
        watch = [*TLD, "watch", "--run", "check.py"]
        with subprocess.Popen(
            watch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as watcher:
            try:
                _until_result(watcher, 1.0)
                for _ in range(repeats):
                    tld("status", "--wait")
                    started = time.perf_counter()
                    alpha = _edit(root / "reference.py")
                    ours.append(_until_result(watcher, alpha) - started)
            finally:
                watcher.terminate()
        for _ in range(repeats):
            _edit(root / "reference.py")
            peer.append(_stock_seconds())
    yield Row("Save to result, `watch --run`", "rerunning the script", ours, peer)


def _edit(path: Path) -> float:
    alpha = new_constant()
    path.write_text(re.sub(r"bk=64, alpha=[\d.]+", f"bk=64, alpha={alpha}", path.read_text()))
    return alpha


def _stock_seconds() -> float:
    """Up to the result, and not to the exit."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-B", "check.py"], stdout=subprocess.PIPE, text=True
    ) as script:
        return _until_result(script, None) - started


def _until_result(process: "subprocess.Popen[str]", alpha: float | None) -> float:
    """Returns when it came."""
    lines = []
    for line in process.stdout or []:
        lines.append(line)
        if line.startswith("result "):
            if alpha and abs(float(line.split()[1]) - alpha) > 2e-3:
                raise RuntimeError(f"expected {alpha}, and got the {line}")
            return time.perf_counter()
        if "exited with status" in line or " died " in line:
            break
    raise RuntimeError(f"the script gave no result:\n{''.join(lines)}")
