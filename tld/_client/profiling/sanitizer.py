"""Runs each of compute-sanitizer's tools, and turns their reports into diagnostics."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tld._client.profiling import instructions, launching
from tld._errors import ToolchainFault
from tld._protocol.benching import BenchCandidate
from tld._protocol.model import Diagnostic, Position, Related
from tld._source.text import lines_of, split_comment

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
_PREFIX = "========="
_PLACE = re.compile(r"at (?:.*\s)?(?P<function>[\w$]+)(?:\(.*\))?\+0x(?P<offset>[0-9a-f]+)")
_ACCESS = re.compile(r"(?P<kind>Read|Write) access " + _PLACE.pattern)
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)")
_COMPLAINT = re.compile(r"(?i)\b(error|warning|fatal)\b")


def program() -> str:
    """Returns the path of `compute-sanitizer`."""
    fix = "it comes with the CUDA toolkit, and is conda's `cuda-sanitizer-api`"
    return launching.find_tool("compute-sanitizer", fix)


def check(candidate: BenchCandidate, given: dict[str, float]) -> list[Diagnostic]:
    """Returns the faults that the sanitizer's tools find in one launch of a kernel."""
    found: list[Diagnostic] = []
    for tool in TOOLS:
        found += run(tool, candidate, given)
        if found and tool == "memcheck":
            break  # the kernel is stopped at its first bad access, under any tool
    return found


def run(tool: str, candidate: BenchCandidate, given: dict[str, float]) -> list[Diagnostic]:
    """Returns one tool's faults. Raises ToolchainFault unless it finds some or runs cleanly."""
    # With torch's pool, or with no padding, a tensor's neighbour would pass for its own memory.
    environ = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with tempfile.TemporaryDirectory(prefix="tld-") as folder:
        log = Path(folder, "log")
        options = ["--tool", tool, "--show-backtrace", "device", "--log-file", str(log)]
        options += ["--print-limit", "20", "--report-api-errors", "no"]
        options += ["--padding", "4096"] if tool == "memcheck" else []
        command = [program(), *options, *launching.command(candidate, given, folder)]
        done = launching.run_tool(command, env=environ, capture_output=True)
        text = log.read_text(errors="replace") if log.exists() else ""
    found = read(tool, text, candidate)
    if not found and (why := _why_unchecked(text, done)):
        raise ToolchainFault(f"compute-sanitizer's {tool} did not check the kernel: {why}")
    return found


def _why_unchecked(log: str, done: subprocess.CompletedProcess[str]) -> str:
    """Says why a run that found no fault is no pass. The tool exits with 0 even when it fails."""
    rows = [row.removeprefix(_PREFIX).strip() for row in log.splitlines()]
    reasons = [row for row in rows if _COMPLAINT.search(row) and not _SUMMARY.match(row)]
    if done.returncode != 0:
        last_line = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
        reasons.append(last_line or f"it exited with status {done.returncode}")
    counts = _SUMMARY.findall(log)
    if not reasons and set(counts) != {"0"}:
        said = " ".join(filter(None, rows[1:]))[:500]
        reasons.append(f"it reports `{said}`" if counts else "its log has no summary")
    return "; ".join(dict.fromkeys(reasons))


def read(tool: str, log: str, candidate: BenchCandidate) -> list[Diagnostic]:
    """Returns a diagnostic for each line and kind of fault. The log has one for each thread."""
    rows = "\n".join(row.removeprefix(_PREFIX).strip() for row in log.splitlines()[1:])
    reports = (report.strip().split("\n") for report in rows.split("\n\n"))
    found = (one for report in reports for one in _diagnostics(tool, report, candidate))
    unique: dict[object, Diagnostic] = {}
    for one in found:
        lines = sorted({one.line, *(related.line for related in one.related)})
        unique.setdefault((one.file, *lines, one.message if tool != "racecheck" else ""), one)
    return list(unique.values())


def _diagnostics(tool: str, report: list[str], candidate: BenchCandidate) -> Iterator[Diagnostic]:
    if accesses := list(filter(None, map(_ACCESS.search, report))):
        first, *others = accesses
        for other in others:
            writer, victim = (other, first) if first["kind"] == "Read" else (first, other)
            written, used = (_place(candidate, one) for one in (writer, victim))
            message = f"a {victim['kind'].lower()} of shared memory races with a write"
            related = []
            if written != used:
                related.append(Related(written.file, written.line, "the write is here"))
            notes = ["help: put `T.sync_threads()` between the two, where every thread reaches it"]
            yield _at(used, candidate, tool, message)._replace(related=related, notes=notes)
    elif place := next(filter(None, map(_PLACE.match, report)), None):
        message = report[0].replace("__", "").rstrip(".")
        details = [row for row in report[1:] if not _PLACE.search(row) and "Frame" not in row]
        found = _at(_place(candidate, place), candidate, tool, message[0].lower() + message[1:])
        yield found._replace(notes=details)


def _place(candidate: BenchCandidate, frame: re.Match[str]) -> Position:
    """Returns the source line of an instruction, or else the kernel's own line."""
    assert candidate.sass is not None
    function = instructions.by_function(candidate.sass).get(frame["function"], {})
    found = function.get(int(frame["offset"], 16))
    if found and found.site and (place := candidate.sites[found.site - 1].outermost).line:
        return place
    return Position(candidate.report.file, candidate.line)


def _at(place: Position, candidate: BenchCandidate, tool: str, message: str) -> Diagnostic:
    """Returns a diagnostic that spans the code on a line."""
    code = split_comment(lines_of(Path(place.file).read_bytes())[place.line - 1])[0].rstrip()
    columns = len(code) - len(code.lstrip()) + 1, place.line, len(code) + 1
    report = candidate.report
    return Diagnostic(
        place.file,
        place.line,
        *columns,
        "error",
        "sanitizer",
        f"{tool}: {message}",
        report.name,
        report.args,
    )
