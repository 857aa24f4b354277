"""Builds the flags that the device compilers share, and runs a compiler."""

import os
import re
import signal
import subprocess
from pathlib import Path

from tld._device_compiler import INCLUDE, OWN_FOLDERS
from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.frontends.interface import ToolchainError
from tld_compiler.native import messages
from tld_compiler.native.messages import SOURCE_NAME
from tld_compiler.native.tools import NativeTools

VERBOSE_PTXAS = "--ptxas-options=-v"
_INCLUDE = re.compile(r'#\s*include\s*["<](.*?)[">]')
# How a driver reports that one of its tools was killed, or ran out of memory or disk.
_MACHINE_FAILURE = re.compile(
    r"(?im)^(?!\s).*(?:died due to signal (?:1|2|9|15|24|25)\b|signal terminated program"
    r"|out of memory|memory exhausted|memory allocation fail|cannot allocate memory|std::bad_alloc"
    r"|no space left on device)|^(?:killed|terminated)$"
)
_KILLS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)  # a shell adds 128
_ATTEMPTS = 3


def run(name: str, command: list[str], device: DeviceInput) -> DeviceBinary:
    """Runs a compiler. Raises ToolchainError if it is repeatedly killed or out of resources."""
    source, output = os.path.abspath(SOURCE_NAME), os.path.abspath("kernel.out")
    Path(source).write_bytes(os.fsencode(device.source))
    for _ in range(_ATTEMPTS):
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
        if done.returncode == 0:
            return messages.read(name, Path(output).read_bytes(), done.stdout, device)
        was_killed = done.returncode < 0 or done.returncode - 128 in _KILLS
        if not (was_killed or _MACHINE_FAILURE.search(done.stdout)):
            return messages.read(name, b"", done.stdout, device)
    raise ToolchainError(f"{name} was cut short: {done.stdout.strip()[-500:] or 'it was killed'}")


def cuda_flags(tools: NativeTools, device: DeviceInput) -> list[str]:
    """Returns the flags in nvcc's order, which has the toolkit's CCCL after the user's folders."""
    early = [folder for folder in tools.device_includes if folder not in tools.late_includes]
    flags = device.flags if OWN_FOLDERS in device.flags else [OWN_FOLDERS, *device.flags]
    place = flags.index(OWN_FOLDERS)
    return [
        *tools.installed.device_flags,
        *flags[:place],
        *(INCLUDE + folder for folder in early),
        *flags[place + 1 :],
        *(INCLUDE + folder for folder in tools.late_includes),
    ]


def split_prelude(source: str, tools: NativeTools) -> tuple[str, str]:
    """Splits a source after its leading directives that include only the toolchain's headers."""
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
