"""What every benchmark shares: a fresh home, a peer in the same run, and ratios with a spread."""

import contextlib
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tld._client import connection
from tld._protocol.model import Stage
from tld._protocol.requests import Build, Report, Selection

REFERENCE = Path(__file__).parent / "kernels" / "reference.py"
KERNELS = ("scale_add", "gemm", "attention")
TARGET = "sm_90a"
TLD = [sys.executable, "-P", "-m", "tld"]
PAUSE_SECONDS = 0.4  # nobody saves again within this, and idle daemons prepare for the next edit

_used_constants = {1.0}  # the reference's own


@dataclass
class Row:
    """Holds one measure's times in seconds, taken in pairs with the peer's."""

    measure: str
    beside: str
    ours: list[float]
    peer: list[float]
    as_cost: bool = False  # whether the ratio is given as "times as long"

    def ratios(self) -> list[float]:
        pairs = zip(self.ours, self.peer, strict=True)
        return [ours / peer if self.as_cost else peer / ours for ours, peer in pairs]

    def cells(self) -> list[str]:
        ratios = self.ratios()
        ratio = statistics.median(ratios)
        wording = "times as long" if self.as_cost else "times as fast"
        return [
            self.measure,
            _duration(self.ours),
            self.beside,
            _duration(self.peer),
            f"{ratio:.3g} {wording} ({min(ratios):.3g} to {max(ratios):.3g})",
        ]


def _duration(samples: list[float]) -> str:
    seconds = statistics.median(samples)
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


@contextlib.contextmanager
def fresh_workspace() -> Iterator[Path]:
    """Enter a folder that holds `reference.py`, with empty caches for tld and for TileLang."""
    saved = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="tld-bench-") as folder:
        root = Path(folder).resolve() / "work"
        root.mkdir()
        shutil.copyfile(REFERENCE, root / "reference.py")
        os.environ.update(
            TLD_HOME=f"{folder}/home",
            TLD_TARGET=TARGET,
            TILELANG_CACHE_DIR=f"{folder}/stock",
            TILELANG_DEFAULT_TARGET=f'{{"kind": "cuda", "arch": "{TARGET}"}}',
            CUDA_CACHE_DISABLE="1",
        )
        try:
            with contextlib.chdir(root):
                yield root
        finally:
            tld("stop")
            os.environ.clear()
            os.environ.update(saved)


@contextlib.contextmanager
def warm_tilelang() -> Iterator[Callable[[Path, str], tuple[float, float]]]:
    """Gives a function that has stock compile a kernel. See `_stock_peer.py`."""
    command = [sys.executable, "-P", Path(__file__).with_name("_stock_peer.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, **pipes) as process:

        def ask(file: Path, call: str) -> tuple[float, float]:
            print(file.resolve(), call, sep="\t", file=process.stdin)
            whole, lowering = map(float, process.stdout.readline().split())
            return whole, lowering

        yield ask


def new_constant() -> float:
    """An edit that no cache has seen."""
    while (constant := round(random.uniform(1, 2), 6)) in _used_constants:
        pass
    _used_constants.add(constant)
    return constant


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}\n{done.stderr}")
    return done.stdout


def tld(*arguments: object) -> str:
    return run(*TLD, *arguments)


def save_and_build(path: Path, text: str, kernel: str) -> None:
    path.write_text(text)
    selection = Selection(connection.current_context(), [f"{path}:{kernel}"])
    report = connection.ask(Build(selection, Stage.LINK), Report)
    if [each.status for each in report.kernels] != ["built"]:
        raise RuntimeError(f"{kernel} is not built: {report}")


def timed_edit(path: Path, text: str, kernel: str) -> float:
    time.sleep(PAUSE_SECONDS)
    return timed(save_and_build, path, text, kernel)


def verify_libraries() -> None:
    tld("cache", "export", "../verified.tar")


def timed(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def has_gpu() -> bool:
    return os.path.exists("/dev/nvidiactl")
