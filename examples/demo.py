"""The whole loop on a copy of the examples: build, edit, rebuild one kernel, fetch."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TLD = [sys.executable, "-m", "tld"]


def step(text: str) -> None:
    print(f"\n== {text}", flush=True)


def tld(*arguments: str, check: bool = True) -> None:
    print(f"$ tld {' '.join(arguments)}", flush=True)
    subprocess.run([*TLD, *arguments], check=check)


def lowerings_once_built() -> int:
    status = subprocess.run([*TLD, "status", "--wait", "--json"], check=True, capture_output=True)
    return json.loads(status.stdout)["counters"]["lowerings"]


def edit(name: str, old: str, new: str) -> None:
    before, started = lowerings_once_built(), time.monotonic()
    Path(name).write_text(Path(name).read_text().replace(old, new))
    lowered = lowerings_once_built() - before
    print(f"{name}: {old!r} -> {new!r}")
    print(f"kernels lowered: {lowered}; all built again in {time.monotonic() - started:.2f} s")


def main() -> None:
    step("Build every example. This first time starts the compiler and indexes its headers.")
    tld("serve", ".")
    tld("build", ".")

    step("Edit one kernel. Only that one is rebuilt.")
    edit("gemm.py", "stages=3", "stages=2")
    tld("explain", "gemm.py")

    step("Edit only words. Nothing is.")
    edit("gemm.py", "A matrix product", "A matmul")

    step("Make a mistake that TileLang would leave to the launch.")
    tld("check", "gemm.py", "--arg", "stages=9", check=False)

    step("Fetch kernels from another process, and run them.")
    subprocess.run([sys.executable, "client.py"], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="tld-demo-") as folder:
        os.environ["TLD_HOME"] = f"{folder}/home"
        skipped = shutil.ignore_patterns("__pycache__", "demo.py")
        os.chdir(shutil.copytree(Path(__file__).parent, f"{folder}/examples", ignore=skipped))
        try:
            main()
        finally:
            subprocess.run([*TLD, "stop"], check=False, stdout=subprocess.DEVNULL)
