"""What the device compilers share: flags, the toolchain's includes, and running one."""

import os
import re
import subprocess
from pathlib import Path

from tld._device_compiler import INCLUDE
from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.frontend import ToolchainError
from tld_compiler.native import messages
from tld_compiler.native.messages import SOURCE_NAME
from tld_compiler.native.tools import NativeTools

VERBOSE_PTXAS = "--ptxas-options=-v"
_INCLUDE = re.compile(r'#\s*include\s*["<](.*?)[">]')


def run(name: str, command: list[str], device: DeviceInput) -> DeviceBinary:
    source, output = os.path.abspath(SOURCE_NAME), os.path.abspath("kernel.out")
    Path(source).write_bytes(os.fsencode(device.source))
    try:
        done = subprocess.run(
            [*command, source if device.cwd else SOURCE_NAME, "-o", output],
            cwd=device.cwd or None,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise ToolchainError(f"{name} does not run: {error}") from None
    if done.returncode < 0 or "No space left on device" in done.stdout:
        raise ToolchainError(f"{name} was cut short: {done.stdout.strip() or 'it was killed'}")
    code = Path(output).read_bytes() if done.returncode == 0 else b""
    return messages.read(name, code, done.stdout, device)


def cuda_flags(tools: NativeTools, device: DeviceInput) -> list[str]:
    """In nvcc's order, which has the toolkit's CCCL after the user's folders."""
    early = [folder for folder in tools.device_includes if folder not in tools.late_includes]
    return [
        *tools.installed.device_flags,
        *(INCLUDE + folder for folder in early),
        *device.flags,
        *(INCLUDE + folder for folder in tools.late_includes),
    ]


def split(source: str, tools: NativeTools) -> tuple[str, str]:
    """Cut after the leading directives that include nothing but the toolchain's headers."""
    lines = source.splitlines(keepends=True)
    depth = end = 0
    for number, line in enumerate(lines, 1):
        text = line.strip()
        if text and not text.startswith(("#", "//")):
            break
        if text.endswith("\\") or text.startswith("#line"):
            break
        if include := _INCLUDE.match(text):
            name = include[1]
            if not any(os.path.isfile(f"{folder}/{name}") for folder in tools.device_includes):
                break
        depth += text.startswith("#if") - text.startswith("#endif")
        if depth == 0:
            end = number
    return "".join(lines[:end]), "".join(lines[end:])
