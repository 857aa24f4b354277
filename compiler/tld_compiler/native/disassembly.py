"""Runs the `Disassemble` job, which gives SASS with the line of CUDA behind each instruction.

A library has no line table, so the kernel is compiled again with one. That changes no instruction,
which is checked against the library all the same.
"""

import re
import subprocess
from pathlib import Path

from tld._device_compiler import LINE_TABLE
from tld._protocol.benching import Disassemble, Sass
from tld_compiler.frontends.interface import Send, ToolchainError
from tld_compiler.native.compilers import CompileContext
from tld_compiler.native.cubins import machine_code
from tld_compiler.native.device import compile_device
from tld_compiler.native.messages import SOURCE_NAME
from tld_compiler.native.tools import NativeTools

_LOCATION = re.compile(r'\s*//## File "(.*?)", line (\d+)$')  # the outermost of an inlined chain
_INSTRUCTION = re.compile(r"\s+(/\*[0-9a-f]{4,}\*/) {1,10}(.*?)\s*;")
_WGMMA_CALL = re.compile(r"wgmma|warpgroup_arrive")
_LABEL = re.compile(r"(?!\.text\.)\S+:$")


def disassemble(job: Disassemble, tools: NativeTools, send: Send) -> None:
    """Sends the SASS of a library's kernel."""
    program = tools.disassembler()
    device = job.device._replace(flags=[*job.device.flags, LINE_TABLE])
    for compiler in dict.fromkeys([device.compiler, "nvcc"]):
        cubin = compile_device(device._replace(compiler=compiler), CompileContext(tools, send)).code
        if _library_has_code(cubin, job.library):
            break
    else:
        raise ToolchainError("the kernel's code differs when it is compiled with a line table")
    Path("kernel.cubin").write_bytes(cubin)
    command = [program, "--print-code", "--print-line-info-inline", "kernel.cubin"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        raise ToolchainError(f"nvdisasm cannot read the kernel: {done.stderr.strip()}")
    send(_parse_listing(done.stdout, device.source.split("\n")))


def _library_has_code(cubin: bytes, library: bytes) -> bool:
    if cubin and not cubin.startswith(b"\x7fELF"):
        raise ToolchainError("a target with several `code` architectures has no one SASS")
    sections = machine_code(cubin) if cubin else []
    return bool(cubin) and all(code in library for name, _, code in sections if ".text" in name)


def _parse_listing(listing: str, source: list[str]) -> Sass:
    rows, lines, line, last_wgmma_line = [], [], 0, 0
    for row in listing.split("\n"):
        if place := _LOCATION.match(row):
            line = int(place[2]) if Path(place[1]).name == SOURCE_NAME else 0
            if 0 < line <= len(source) and _WGMMA_CALL.search(source[line - 1]):
                last_wgmma_line = line
        elif instruction := _INSTRUCTION.match(row):
            rows.append(f"  {instruction[1]} {instruction[2]}")
            # ptxas gives a WGMMA no line of its own, but that of whatever comes before it.
            lines.append(last_wgmma_line if last_wgmma_line and "GMMA." in instruction[2] else line)
        elif _LABEL.match(row):
            rows.append(row)
            lines.append(0)
    return Sass("\n".join(rows), lines)
