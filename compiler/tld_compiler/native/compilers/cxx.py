"""Compiles kernels for the CPU with the C++ compiler."""

import os
import subprocess
from pathlib import Path

from tld._device_compiler import INCLUDE, PRE_INCLUDE
from tld._protocol import fingerprints, targets
from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.native.compilers import CompileContext
from tld_compiler.native.compilers.common import cuda_flags, run, split_prelude
from tld_compiler.native.tools import NativeTools

NAME = "c++"
# Stock compiles for the CPU without optimization, so its results rest on none of these assumptions.
_AS_IF_UNOPTIMIZED = ["-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-D__restrict__="]


def why_unusable(device: DeviceInput, tools: NativeTools) -> str | None:
    return tools.problems.get(NAME)


def compile(device: DeviceInput, context: CompileContext) -> DeviceBinary:
    tools = context.tools
    # Hidden, or the first library's `main_kernel` could answer for every later one.
    options = ["-O2", *_AS_IF_UNOPTIMIZED, "-fPIC", "-fpermissive", "-fvisibility=hidden", "-c"]
    command = [*tools.cxx, *options, *_cxx_flags(tools, device)]
    head, _ = split_prelude(device.source, tools)
    if "#include" in head and not device.flags:
        command += _precompiled(head, command, tools)
    return run(NAME, command, device)


def _precompiled(head: str, command: list[str], tools: NativeTools) -> list[str]:
    """Returns the flags that use the toolchain's headers in precompiled form.

    The headers are precompiled at their second use, since one use would not repay the time.
    """
    header = Path(tools.scratch, f"{fingerprints.key_of(head)[:24]}.h")
    if not header.exists():
        Path("head.h").write_text(head)
        os.rename("head.h", header)
        return []
    if not os.path.exists(f"{header}.gch"):
        precompile = [*command, "-x", "c++-header", str(header), "-o", "head.gch"]
        if subprocess.run(precompile, capture_output=True, check=False).returncode != 0:
            return []
        os.rename("head.gch", f"{header}.gch")
    return ["-include", str(header)]


def preprocessor(device: DeviceInput, tools: NativeTools) -> list[str]:
    """Returns the command that preprocesses a source.

    For CUDA it stands in for a missing nvcc, and passes only the flags that both know.
    """
    arch = targets.architecture(device.target)
    if arch is None:
        return [*tools.cxx, "-E", "-dD", "-v", *_cxx_flags(tools, device)]
    macros = ["-D__CUDACC__", f"-D__CUDA_ARCH__={arch.strip('sm_af')}0"]
    known = (INCLUDE, PRE_INCLUDE, "-D", "-U", "-std=")
    flags = [_for_cxx(flag) for flag in cuda_flags(tools, device) if flag.startswith(known)]
    return [*tools.cxx, "-E", "-dD", "-v", "-w", *macros, *flags, "-x", "c++"]


def _cxx_flags(tools: NativeTools, device: DeviceInput) -> list[str]:
    includes = [INCLUDE + folder for folder in tools.installed.device_includes]
    return ["-std=c++17", "-w", *includes, *map(_for_cxx, device.flags), "-x", "c++"]


def _for_cxx(flag: str) -> str:
    return flag.replace(PRE_INCLUDE, "-include", 1)
