"""Runs nvcc as stock TileLang runs it."""

import os
import re
from pathlib import Path

from tld._device_compiler import INCLUDE, PRE_INCLUDE
from tld._protocol import targets
from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.native.compilers import CompileContext
from tld_compiler.native.compilers.common import VERBOSE_PTXAS, cuda_flags, run
from tld_compiler.native.tools import NativeTools

NAME = "nvcc"

# nvcc splits a path at commas, rejects double quotes, and escapes single ones wrongly.
_GARBLED = re.compile(r"""[,'"]""")


def why_unusable(device: DeviceInput, tools: NativeTools) -> str | None:
    return tools.problems.get(NAME) or tools.problems.get("c++")


def compile(device: DeviceInput, context: CompileContext) -> DeviceBinary:
    return run(NAME, command(device, context), device)


def command(device: DeviceInput, context: CompileContext) -> list[str]:
    """Returns nvcc's command line, without the input and the output."""
    tools = context.tools
    arch = str(targets.architecture(device.target))
    codes = targets.config(device.target).get("code")
    form, machine = "--cubin", [f"-arch={arch}"]
    if isinstance(codes, list):
        form = "--fatbin" if len(codes) > 1 else form
        machine = ["-gencode", f"arch={arch.replace('sm', 'compute')},code=[{','.join(codes)}]"]
    if context.ptx:
        form, machine = "--ptx", [f"-arch={arch}"]
    start = [tools.nvcc, f"-ccbin={tools.cxx[0]}", form, "-O3", *machine, VERBOSE_PTXAS]
    return [*start, *_flags(device, tools)]


def preprocessor(device: DeviceInput, tools: NativeTools) -> list[str]:
    """Returns the command that preprocesses a source."""
    arch = targets.architecture(device.target)
    start = [tools.nvcc, f"-ccbin={tools.cxx[0]}", "-E", "-Xcompiler=-dD,-v", f"-arch={arch}"]
    return [*start, *_flags(device, tools)]


def garbles_paths(device: DeviceInput, tools: NativeTools) -> bool:
    """Says whether a folder or a pre-included header has a name that nvcc cannot pass on."""
    return any(map(_is_garbled, cuda_flags(tools, device)))


def _is_garbled(flag: str) -> bool:
    if flag.startswith(PRE_INCLUDE) and not os.path.isfile(flag.removeprefix(PRE_INCLUDE)):
        return False  # it may be a list of names
    return flag.startswith((INCLUDE, PRE_INCLUDE)) and bool(_GARBLED.search(flag))


def _flags(device: DeviceInput, tools: NativeTools) -> list[str]:
    """Returns the flags. Paths that nvcc would garble go into files for the host compiler."""
    given = cuda_flags(tools, device)
    if not garbles_paths(device, tools):
        return given
    here = f"/proc/{os.getpid()}/cwd"  # nvcc may run elsewhere, and this name is always plain
    flags, folders = [], []
    for number, flag in enumerate(given):
        if flag.startswith(INCLUDE):
            folders.append(re.sub(r"(\W)", r"\\\1", flag))
        elif _is_garbled(flag):
            path = os.path.abspath(flag.removeprefix(PRE_INCLUDE))
            Path(f"forced{number}.h").write_bytes(os.fsencode(f"#include <{path}>\n"))
            flags.append(f"{PRE_INCLUDE}{here}/forced{number}.h")
        else:
            flags.append(flag)
    Path("folders").write_bytes(os.fsencode("\n".join(folders)))  # all, to keep their order
    return [f"-Xcompiler=@{here}/folders", *flags]
