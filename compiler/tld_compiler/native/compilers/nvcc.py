"""nvcc, run as stock TileLang runs it."""

from tld._protocol import targets
from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.native.compilers import Workbench
from tld_compiler.native.compilers.common import VERBOSE_PTXAS, cuda_flags, run
from tld_compiler.native.tools import NativeTools

NAME = "nvcc"


def obstacle(device: DeviceInput, tools: NativeTools) -> str | None:
    return tools.problems.get(NAME) or tools.problems.get("c++")


def compile(device: DeviceInput, bench: Workbench) -> DeviceBinary:
    return run(NAME, command(device, bench), device)


def command(device: DeviceInput, bench: Workbench) -> list[str]:
    tools = bench.tools
    arch = str(targets.architecture(device.target))
    codes = targets.config(device.target).get("code")
    form, machine = "--cubin", [f"-arch={arch}"]
    if isinstance(codes, list):
        form = "--fatbin" if len(codes) > 1 else form
        machine = ["-gencode", f"arch={arch.replace('sm', 'compute')},code=[{','.join(codes)}]"]
    if bench.ptx:
        form, machine = "--ptx", [f"-arch={arch}"]
    start = [tools.nvcc, f"-ccbin={tools.cxx[0]}", form, "-O3", *machine, VERBOSE_PTXAS]
    return [*start, *cuda_flags(tools, device)]


def preprocessor(device: DeviceInput, tools: NativeTools) -> list[str]:
    arch = targets.architecture(device.target)
    start = [tools.nvcc, f"-ccbin={tools.cxx[0]}", "-E", "-Xcompiler=-dD,-v", f"-arch={arch}"]
    return [*start, *cuda_flags(tools, device)]
