"""This module puts the device compiler's messages on the statements that generated the code."""

import math
import os
import re
from collections.abc import Iterable

from tld._protocol.jobs import CompilerMessage, DeviceBinary, Lowered
from tld._protocol.model import Finding, Launch, Position, RelatedSite

_LONGEST_QUOTE = 160
_REGISTER_FILE, _MOST_REGISTERS = 65_536, 255  # of an SM; of a thread
# What ptxas says if one instruction needs more registers than a thread has, and if the kernel does
_INSTRUCTION_TOO_WIDE = re.compile(r"Insufficient registers \((\d+)\).*register target of (\d+)")
_ALLOCATION_FAILED = re.compile(r"Register allocation failed with register count of '(\d+)'")


def with_usage(launches: list[Launch], binary: DeviceBinary) -> list[Launch]:
    """Returns the launches with the registers and spills that the compiler has reported."""
    return [
        launch._replace(registers=usage.registers, spill_bytes=usage.spill_bytes)
        if (usage := binary.usage.get(launch.name))
        else launch
        for launch in launches
    ]


def findings(lowered: Lowered, binary: DeviceBinary, launches: list[Launch]) -> list[Finding]:
    """Returns findings for register spills, and for the compiler's first message at each place.

    Later messages at one place are dropped, since they tend to follow from the first.
    """
    found: dict[object, Finding] = {}
    lines = lowered.device_source.split("\n") if binary.messages else []
    prelude_ends = _prelude_ends(lowered) if binary.messages else {}
    for message in binary.messages:
        in_prelude = message.line < prelude_ends.get(_site(lowered, message), 0)
        # Warnings about generated code are dropped, since the user cannot act on them.
        is_users = bool(message.header) or in_prelude
        if message.severity == "error" or (is_users and binary.code):
            text = lines[message.line - 1].strip() if 0 < message.line <= len(lines) else ""
            finding = _out_of_registers(lowered, message) or _finding(
                lowered, message, text, in_prelude
            )
            found.setdefault((finding.site, finding.position, finding.quote), finding)
    return [
        *found.values(),
        *(_spill(lowered, launch) for launch in launches if launch.spill_bytes),
    ]


def in_headers(found: list[Finding], headers: Iterable[str]) -> list[Finding]:
    """Points stored findings at the headers' present paths, which may have changed since."""
    by_name = {os.path.basename(path): path for path in headers}

    def moved(position: Position | None) -> Position | None:
        if position is None or position.file in headers:
            return position
        return position._replace(file=by_name.get(os.path.basename(position.file), position.file))

    return [finding._replace(position=moved(finding.position)) for finding in found]


def _finding(lowered: Lowered, message: CompilerMessage, text: str, in_prelude: bool) -> Finding:
    """Converts one message. `text` is the line of the device source that it is about."""
    site = _site(lowered, message)
    finding = Finding("device-warning", message.message, "warning", site)
    if message.severity == "error":
        finding = Finding(
            "device-compile", message.message, site=site, exception="builtins:RuntimeError"
        )
    if message.header:
        position = Position(message.header, message.header_line)
        return finding._replace(
            site=0, position=position, related=[RelatedSite("in this kernel", site)]
        )
    if in_prelude:
        return finding._replace(quote=text)
    if len(text) > _LONGEST_QUOTE:
        text = text[:_LONGEST_QUOTE] + "..."
    notes = [f"in the generated code: {text}"] if text else []
    launch = _launch_in(lowered, message)
    launch_site = launch.site if launch else 0
    return finding._replace(site=site or launch_site, notes=notes, inferred=not site)


def _out_of_registers(lowered: Lowered, message: CompilerMessage) -> Finding | None:
    """Restates an error of ptxas about registers in terms of threads and fragments."""
    launch = _launch_in(lowered, message)
    if wide := _INSTRUCTION_TOO_WIDE.search(message.message):
        allowed, need = int(wide[1]), f"needs {wide[2]} registers a thread for one instruction"
    elif failed := _ALLOCATION_FAILED.search(message.message):
        allowed, need = int(failed[1]), "runs out of registers"
    else:
        return None
    if launch is None:
        return None
    notes = [f"ptxas: {message.message}"]
    advice = "use smaller tiles, so that each thread holds less of a fragment"
    if allowed < _MOST_REGISTERS and all(extent.isdigit() for extent in launch.block):
        threads = math.prod(map(int, launch.block))
        why = f"the block's {threads} threads, with any that warp specialization adds, share "
        why += f"{_REGISTER_FILE:,} registers"
        if allowed < min(_REGISTER_FILE // threads // 8 * 8, _MOST_REGISTERS):
            why += ", and a flag or a minimum of blocks for each SM lowers their share"
        notes.insert(0, why)
        advice += ", or fewer threads, so that each has more registers"
    name = lowered.signature.name if lowered.signature else launch.name
    return Finding(
        "device-compile",
        f"`{name}` {need}, and each thread has only {allowed}",
        site=launch.site,
        related=lowered.register_users.get(launch.name, []),
        notes=[*notes, f"help: {advice}"],
        exception="builtins:RuntimeError",
    )


def _site(lowered: Lowered, message: CompilerMessage) -> int:
    known = 0 < message.line <= len(lowered.device_sites)
    return lowered.device_sites[message.line - 1] if known else 0


def _prelude_ends(lowered: Lowered) -> dict[int, int]:
    """Returns, by the site of each launch, the first line that names its device function.

    A prelude's lines have the site of their launch, and come before that line.
    """
    source, ends = lowered.device_source, dict[int, int]()
    for launch in lowered.launches:
        before, name, _ = source.partition(f" {launch.name}(")
        line = before.count("\n") + (1 if name else 2)
        if launch.site:
            ends[launch.site] = max(line, ends.get(launch.site, 0))
    return ends


def _launch_in(lowered: Lowered, message: CompilerMessage) -> Launch | None:
    """Returns the launch that a message names, or else the first."""
    named = (
        launch for launch in lowered.launches if re.search(rf"\b{launch.name}\b", message.message)
    )
    return next(iter((*named, *lowered.launches)), None)


def _spill(lowered: Lowered, launch: Launch) -> Finding:
    name = lowered.signature.name if lowered.signature else launch.name
    return Finding(
        "register-spill",
        f"`{name}` spills {launch.spill_bytes} bytes a thread to local memory, "
        f"beyond its {launch.registers} registers",
        "warning",
        launch.site,
        related=lowered.register_users.get(launch.name, []),
        notes=["help: use smaller tiles, more threads, or shared memory"],
    )
