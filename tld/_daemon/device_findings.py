"""What the device compiler said, as findings at the statements that generated the code."""

import os
from collections.abc import Iterable

from tld._protocol.jobs import CompilerMessage, DeviceBinary, Lowered
from tld._protocol.model import Finding, Launch, Position, Remark


def with_usage(launches: list[Launch], binary: DeviceBinary) -> list[Launch]:
    return [
        launch._replace(registers=usage.registers, spill_bytes=usage.spill_bytes)
        if (usage := binary.usage.get(launch.name))
        else launch
        for launch in launches
    ]


def findings(lowered: Lowered, binary: DeviceBinary, launches: list[Launch]) -> list[Finding]:
    return [_finding(lowered, each) for each in binary.messages if each.severity == "error"]


def in_headers(found: list[Finding], headers: Iterable[str]) -> list[Finding]:
    """A stored finding names a header where it was when it was compiled. Use where it is now."""
    by_name = {os.path.basename(path): path for path in headers}

    def moved(position: Position | None) -> Position | None:
        if position is None or position.file in headers:
            return position
        return position._replace(file=by_name.get(os.path.basename(position.file), position.file))

    return [finding._replace(position=moved(finding.position)) for finding in found]


def _finding(lowered: Lowered, message: CompilerMessage) -> Finding:
    in_source = 0 < message.line <= len(lowered.device_sites)
    site = lowered.device_sites[message.line - 1] if in_source else 0
    finding = Finding(
        "device-compile", message.message, site=site, exception="builtins:RuntimeError"
    )
    if message.header:
        position = Position(message.header, message.header_line)
        return finding._replace(site=0, position=position, remarks=[Remark("in this kernel", site)])
    return finding
