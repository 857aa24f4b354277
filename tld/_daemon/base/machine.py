"""This machine, or this container: how many jobs it has room for, and its processor."""

import contextlib
import math
import os
import re
from functools import cache
from pathlib import Path

_TYPICAL_JOB_BYTES = 768 << 20


def job_slots() -> int:
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, min(cores, _memory("MemAvailable") // _TYPICAL_JOB_BYTES))


@cache
def identity() -> str:
    """What a worker can learn of the machine without reading a file."""
    return f"{os.uname()} {sorted(os.sched_getaffinity(0))} {_memory('MemTotal')}"


def job_memory_limit() -> int:
    return max(2 << 30, min(8 << 30, _memory("MemTotal") // 4))


@cache
def processor() -> str:
    """What `-march=native` depends on."""
    described = Path("/proc/cpuinfo").read_text()
    lines = re.findall(r"(?m)^(?:model name|flags|Features|CPU part)\s*:.*", described)
    return "\n".join(sorted(set(lines)))


def _memory(name: str) -> int:
    match = re.search(rf"{name}:\s*(\d+)", Path("/proc/meminfo").read_text())
    size = int(match[1]) << 10 if match else 8 << 30
    with contextlib.suppress(OSError, ValueError):
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size
