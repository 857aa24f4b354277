"""This module measures the machine or container: its room for jobs, and its processor."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from tld import _paths
from tld._daemon.base import mounts

GROUPS, MEMORY = Path("/proc/self/cgroup"), Path("/proc/meminfo")

_TYPICAL_JOB_BYTES = 768 << 20


def job_slots() -> int:
    """Returns how many jobs can run at once, given the cores, the CPU quota and the free memory."""
    cores = len(os.sched_getaffinity(0))
    for group in _control_groups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return max(1, min(cores, _memory("MemAvailable") // _TYPICAL_JOB_BYTES))


@lru_cache
def identity(*cores: int) -> str:
    """Describes what a process on these cores can learn of the machine without reading a file."""
    return f"{os.uname()} {list(cores)} {_memory('MemTotal')}"


def job_memory_limit() -> int:
    return max(2 << 30, min(8 << 30, _memory("MemTotal") // 4))


@cache
def processor() -> str:
    """Describes the processor's model and features, on which `-march=native` depends."""
    described = Path("/proc/cpuinfo").read_text()
    lines = re.findall(r"(?m)^(?:model name|flags|Features|CPU part)\s*:.*", described)
    return "\n".join(sorted(set(lines)))


def _memory(name: str) -> int:
    """Returns a figure of /proc/meminfo in bytes, or the control group's limit if that is lower."""
    match = re.search(rf"{name}:\s*(\d+)", MEMORY.read_text())
    size = int(match[1]) << 10 if match else 8 << 30
    for group in _control_groups("memory"):
        size = min([size, *_numbers(group, "memory.max", "memory.limit_in_bytes")])
    return size


def _control_groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control groups and of their parents, in v1 or v2."""
    lines = GROUPS.read_text().splitlines() if GROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        for mount in mounts.listed():
            is_v1 = controller in controllers.split(",") and controller in mount.options
            if (mount.kind == "cgroup" and is_v1) or (mount.kind == "cgroup2" and not controllers):
                is_seen = _paths.is_within(group, mount.root)
                below = Path(os.path.relpath(group, mount.root) if is_seen else ".")
                yield from (mount.point / folder for folder in [below, *below.parents])


def _numbers(group: Path, *names: str) -> list[int]:
    """Returns the numbers in a group's files, leaving out `max` and -1, which mean no limit."""
    words = []
    for name in names:
        with contextlib.suppress(OSError):
            words += (group / name).read_text().split()
    return [int(word) for word in words if word.isdigit()]
