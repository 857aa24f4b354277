"""The C++ compiler, for the CPU."""

from tld._device_compiler import INCLUDE, PRE_INCLUDE
from tld._protocol import targets
from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.native.compilers import Workbench
from tld_compiler.native.compilers.common import cuda_flags, run
from tld_compiler.native.tools import NativeTools

NAME = "c++"
# Stock compiles for the CPU without optimization, so its results rest on none of these assumptions.
_AS_IF_UNOPTIMIZED = ["-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-D__restrict__="]


def obstacle(device: DeviceInput, tools: NativeTools) -> str | None:
    return tools.problems.get(NAME)


def compile(device: DeviceInput, bench: Workbench) -> DeviceBinary:
    tools = bench.tools
    # Hidden, or the first library's `main_kernel` could answer for every later one.
    options = ["-O2", *_AS_IF_UNOPTIMIZED, "-fPIC", "-fpermissive", "-fvisibility=hidden", "-c"]
    return run(NAME, [*tools.cxx, *options, *_cxx_flags(tools, device)], device)


def preprocessor(device: DeviceInput, tools: NativeTools) -> list[str]:
    """It also stands in for a missing nvcc, with the flags that it knows."""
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
