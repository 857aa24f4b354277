"""Records a report with Nsight Compute, and reads it through ncu's own CSV."""

import csv
import os
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from tld._client.profiling import instructions, launching
from tld._errors import ToolchainFault
from tld._protocol.benching import Cost, Profile, Sass, SiteCost

_METRICS = {
    "nanoseconds": "gpu__time_duration.sum",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "bandwidth": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "caches": "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "tensor": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "compute": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
}
_COUNTS = (
    *("L2 Theoretical Sectors Global", "L2 Theoretical Sectors Global Ideal"),
    *("L1 Wavefronts Shared", "L1 Wavefronts Shared Ideal"),
)
_STALLS = {
    "long_sb": "waits for global memory or an mbarrier",
    "short_sb": "waits for shared memory",
    "barrier": "waits at a barrier",
    "membar": "waits at a fence",
    "gmma": "waits for the tensor cores",
    "lg": "queues for global memory",
    "mio": "queues for shared memory",
    "tex": "queues for the texture unit",
    "math": "queues for arithmetic",
    "wait": "waits for the last instruction",
    "imc": "waits for a constant",
    "no_inst": "waits for instructions",
    "branch_resolving": "waits for a branch",
    "drain": "waits for its stores",
    "dispatch": "waits to be dispatched",
    "not_selected": "waits its turn",
    "selected": "runs",
    "sleep": "sleeps",
}
_FIXES = {
    "ERR_NVGPUCTRPERM": "this user may not read the GPU's counters; run as root, or have the "
    "driver loaded with NVreg_RestrictProfilingToAdminUsers=0",
    "resource was unavailable": "another program holds the GPU's counters; pause DCGM or stop it",
    "Failed to initialize the profiler": "Nsight Compute cannot start here; it needs a driver as "
    "new as itself, and a container that passes the counters through",
}


class Recorded(NamedTuple):
    """Holds one launch of a report."""

    name: str
    metrics: dict[str, str]
    rows: list[dict[str, str]]  # one for each instruction


def program() -> str:
    """Returns the path of `ncu`."""
    fix = "install Nsight Compute, which is in the CUDA toolkit and is conda's `nsight-compute`"
    return launching.find_tool("ncu", fix)


def record(names: list[str], command: list[str], report: str) -> None:
    """Runs a command, and records the first launch of each shape of the named kernels."""
    options = [
        *("--clock-control", "none", "--section", "SourceCounters", "--section", "SpeedOfLight"),
        *("--section", "Occupancy", "--metrics", ",".join(_METRICS.values())),
        *("--kernel-name", f"regex:^({'|'.join(map(re.escape, names))})$"),
        *("--filter-mode", "per-launch-config", "--launch-count", "1"),
        *("--force-overwrite", "--export", report, "--log-file", f"{report}.log"),
    ]
    status = launching.run_tool([program(), *options, *command], stdout=sys.stderr).returncode
    if not os.path.exists(f"{report}.log"):
        raise ToolchainFault(
            f"{program()} exited with status {status} before it ran the program; if its message "
            "above names an option, install a newer Nsight Compute"
        )
    with open(f"{report}.log", errors="replace") as file:
        log = file.read()
    if fix := next((fix for sign, fix in _FIXES.items() if sign in log), None):
        raise ToolchainFault(fix)
    if not os.path.exists(report):
        errors = re.findall(r"==(?:ERROR|WARNING)== (.*)", log)
        why = errors[0] if errors else f"the program ended with status {status}"
        raise ToolchainFault(f"Nsight Compute recorded no launch of the kernel: {why}")
    # A script that fails after the launch leaves a sound report. Any other error may not.
    if errors := re.findall(r"==ERROR== (?!The application returned)(.*)", log):
        raise ToolchainFault(f"Nsight Compute failed to profile the kernel: {errors[0]}")


def pages(report: str) -> tuple[str, str]:
    """Returns the report's metrics and its instructions, each as CSV."""

    def page(*options: str) -> str:
        command = [program(), "--import", report, "--csv", "--print-units", "base", *options]
        done = launching.run_tool(command, capture_output=True)
        if done.returncode != 0:
            raise ToolchainFault(f"ncu cannot read its report: {done.stdout}{done.stderr}".strip())
        return done.stdout

    return page("--page", "raw"), page("--page", "source", "--print-source", "sass")


def read(metrics_page: str, source_page: str) -> list[Recorded]:
    """Returns the launches in the two pages of a report."""
    measured = list(csv.DictReader(metrics_page.splitlines()))[1:]  # the first row has the units
    tables = re.split(r'(?m)^"Kernel Name",.*\n', source_page)[1:]
    times = [_number(metrics.get(_METRICS["nanoseconds"])) for metrics in measured]
    if not times or not all(times) or len(tables) != len(measured):
        raise ToolchainFault("Nsight Compute's report lacks a launch's time or its instructions")
    return [
        Recorded(
            metrics["Kernel Name"].partition("(")[0],
            metrics,
            list(csv.DictReader(table.splitlines())),
        )
        for metrics, table in zip(measured, tables, strict=True)
    ]


def similarity(sass: Sass, launch: Recorded) -> int:
    """Counts the instructions with the same constants, or returns -1 if the opcodes differ.

    It is never all of them, since the two tools spell the targets of branches differently.
    """
    own = instructions.by_function(sass).get(launch.name, {}).values()
    theirs = [row["Source"] for row in launch.rows]
    opcodes = _without_padding(map(instructions.opcode_of, theirs))
    if _without_padding(instruction.opcode for instruction in own) != opcodes:
        return -1
    pairs = zip(own, map(instructions.constants_of, theirs), strict=False)
    return sum(instruction.constants == constants for instruction, constants in pairs)


def launches_of(sass: Sass, others: list[Sass], recorded: list[Recorded]) -> list[Recorded]:
    """Returns the launches whose code matches `sass` at least as well as any of the others.

    Specializations of a kernel have one name, and may differ only in their constants.
    """
    return [
        launch
        for launch in recorded
        if similarity(sass, launch) >= max([0, *(similarity(other, launch) for other in others)])
    ]


def profile_of(sass: Sass, recorded: list[Recorded]) -> Profile | None:
    """Returns the costs by site of the launches that ran this code, or None if none did."""
    costs: dict[int, Cost] = {}
    launches = []
    for name, function in instructions.by_function(sass).items():
        if launch := next((one for one in recorded if one.name == name), None):
            launches.append(launch)
            for instruction, row in zip(function.values(), launch.rows, strict=False):
                costs[instruction.site] = costs.get(instruction.site, Cost()).plus(_cost(row))
    if not launches:
        return None
    times = [_number(one.metrics[_METRICS["nanoseconds"]]) for one in launches]
    means = {
        name: sum(
            t * _number(one.metrics.get(metric)) for t, one in zip(times, launches, strict=True)
        )
        / sum(times)
        for name, metric in _METRICS.items()
        if name != "nanoseconds"
    }
    device = launches[0].metrics.get("device__attribute_display_name", "")
    return Profile(
        device,
        sum(times) / 1e3,
        costs=[SiteCost(site, costs[site]) for site in sorted(costs)],
        **means,
    )


def _without_padding(opcodes: Iterable[str]) -> str:
    return re.sub(r"( NOP)+$", "", " ".join(opcodes))


def _cost(row: dict[str, str]) -> Cost:
    stalls = {
        _STALLS.get(reason, f"stalls on {reason}"): count
        for column, text in row.items()
        if (reason := column.removeprefix("stall_")) != column and " " not in reason
        if (count := int(_number(text)))
    }
    counts = (int(_number(row.get(column))) for column in _COUNTS)
    return Cost(int(_number(row.get("# Samples"))), stalls, *counts)


def _number(text: str | None) -> float:
    """Reads a metric. One that does not apply is absent, empty or a dash, and counts as 0."""
    return float(text.replace(",", "")) if text and text[0].isdigit() else 0.0
