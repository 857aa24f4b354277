"""From saving an edit to its diagnostics, and to a loadable library."""

import contextlib
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import KERNELS, Row
from tld._client import connection
from tld._protocol.requests import Build, Report, Selection

_PEERS = ("lower", "bare", "stock")
_PAUSE_SECONDS = 0.4  # nobody saves again within this, and idle daemons prepare for the next edit


def measure(repeats: int) -> Iterator[Row]:
    with harness.fresh_workspace() as root, contextlib.ExitStack() as stack:
        # A process for each, since lowering is slower in a heap that NVRTC has used.
        peers = {mode: stack.enter_context(_warm_tilelang(mode)) for mode in _PEERS}
        # A machine's speed drifts, so what is compared is measured back to back.
        modes = ("check", "lower", "bare", "build", "stock")
        times = {(mode, name): [] for name in KERNELS for mode in modes}
        for _ in range(repeats + 1):
            for mode, name in times:
                time.sleep(_PAUSE_SECONDS)
                seconds = peers[mode](name) if mode in peers else _edit(root, name, mode == "build")
                times[mode, name].append(seconds)
    # The first round warms both sides.
    times = {key: samples[1:] for key, samples in times.items()}
    for mode in ("build", "stock", "bare"):
        rounds = zip(*(times[mode, name] for name in KERNELS), strict=True)
        times[mode, "geometric mean"] = list(map(statistics.geometric_mean, rounds))

    for name in (*KERNELS, "geometric mean"):
        goal = 3.5 if name not in KERNELS else None
        pair = times["build", name], times["stock", name]
        yield Row(f"edit to library, {name}", "stock compile, warm", *pair, times_as_fast=goal)
    for name in (*KERNELS, "geometric mean"):
        pair = times["build", name], times["bare", name]
        yield Row(f"edit to library, {name}", "bare elaborate + lower + NVRTC", *pair, at_most=1.15)
    for name in KERNELS:
        allowed = [1.2 * seconds + 0.03 for seconds in times["lower", name]]
        beside = "1.2 × bare elaborate + lower, + 30 ms"
        yield Row(f"edit to diagnostics, {name}", beside, times["check", name], allowed, at_most=1)


def _edit(root: Path, name: str, link: bool) -> float:
    path = root / "reference.py"
    pattern = rf"(def {name}\(.*alpha=)[\d.]+"
    text = re.sub(pattern, rf"\g<1>{harness.new_constant()}", path.read_text())
    started = time.perf_counter()
    path.write_text(text)
    selection = Selection(connection.current_context(), [f"{path}:{name}"])
    report = connection.ask(Build(selection, link), Report)
    seconds = time.perf_counter() - started
    assert [kernel.status for kernel in report.kernels] == ["built" if link else "checked"], report
    return seconds


@contextlib.contextmanager
def _warm_tilelang(mode: str) -> Iterator[Callable[[str], float]]:
    command = [sys.executable, "-P", Path(__file__).with_name("_stock_peer.py"), harness.TARGET]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, **pipes) as process:

        def ask(name: str) -> float:
            print(mode, name, harness.new_constant(), file=process.stdin)
            return float(process.stdout.readline())

        yield ask
