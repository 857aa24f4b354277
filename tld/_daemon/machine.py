"""How many jobs this machine, or this container, has room for."""

import contextlib
import math
import os
import re
from pathlib import Path

_TYPICAL_JOB_BYTES = 768 << 20


def job_slots() -> int:
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, min(cores, _memory("MemAvailable") // _TYPICAL_JOB_BYTES))


def job_memory_limit() -> int:
    return max(2 << 30, min(8 << 30, _memory("MemTotal") // 4))


def _memory(name: str) -> int:
    match = re.search(rf"{name}:\s*(\d+)", Path("/proc/meminfo").read_text())
    size = int(match[1]) << 10 if match else 8 << 30
    with contextlib.suppress(OSError, ValueError):
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size
