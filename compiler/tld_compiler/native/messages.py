"""Reads errors, warnings and resource usage out of what a device compiler printed."""

import os
import re

from tld._protocol.jobs import CompilerMessage, DeviceBinary, DeviceInput, RegisterUsage
from tld._protocol.model import Severity

SOURCE_NAME = "kernel.cu"
HEADER_FOLDER = "headers"

# `file(12): error: ...` from nvcc and NVRTC, `file:12:3: error: ...` from the preprocessor and g++.
_LOCATED = re.compile(
    r"^(?P<file>\S.*?)(?:\((?P<line>\d+)\)|:(?P<gcc_line>\d+)(?::\d+)?): "
    r"(?:catastrophic |fatal )?(?P<severity>error|warning)(?: #[\w-]+)?: (?P<message>.*)$",
    re.MULTILINE,
)
_UNLOCATED = re.compile(
    r"^(?:nvcc|nvrtc|ptxas|\S*\+\+)\b.*?\b(?:error|fatal)\s*: (.*)$", re.MULTILINE
)
_KERNEL_LINE = re.compile(
    rf"at line (\d+) of \S*{re.escape(SOURCE_NAME)}|{re.escape(SOURCE_NAME)}[:(](\d+)"
)


def read(compiler: str, code: bytes, log: str, device: DeviceInput) -> DeviceBinary:
    """Returns a compiler's result, with errors first. A failure always has at least one error."""
    messages = _messages(log, device)
    if not code and not any(message.severity == "error" for message in messages):
        texts = _UNLOCATED.findall(log) or [log.strip()[-500:] or "it printed nothing"]
        messages = [CompilerMessage("error", text.strip(), 0) for text in texts]
    messages.sort(key=lambda message: message.severity != "error")
    return DeviceBinary(compiler, code, messages, _usage(log))


def _messages(log: str, device: DeviceInput) -> list[CompilerMessage]:
    matches = list(_LOCATED.finditer(log))
    ends = [match.start() for match in matches[1:]] + [len(log)]
    found = []
    for match, end in zip(matches, ends, strict=False):
        file, line = match["file"], int(match["line"] or match["gcc_line"])
        severity: Severity = "error" if match["severity"] == "error" else "warning"
        message = CompilerMessage(severity, match["message"].strip(), line)
        if os.path.basename(file) != SOURCE_NAME:
            # An error inside a header ends with the chain of instantiations that led to it.
            chain = _KERNEL_LINE.findall(log[match.end() : end])
            message = message._replace(line=int("".join(chain[-1])) if chain else 0)
            path = os.path.join(device.cwd, file.removeprefix(HEADER_FOLDER))
            if path in device.headers:
                message = message._replace(header=os.path.realpath(path), header_line=line)
        found.append(message)
    return found


def _usage(log: str) -> dict[str, RegisterUsage]:
    """Returns each kernel's registers and spills, from the output of `ptxas -v`."""

    def number(pattern: str, text: str) -> int:
        match = re.search(pattern, text)
        return int(match[1]) if match else 0

    return {
        section.partition("'")[0]: RegisterUsage(
            registers=number(r"Used (\d+) registers", section),
            spill_bytes=number(r"(\d+) bytes spill stores", section),
        )
        for section in log.split("Compiling entry function '")[1:]
    }
