"""Compiles device code: with the first compiler that takes it.

The user's headers come with the job and are written under `headers/` in the worker's folder, so
what is compiled is exactly what was hashed, on this machine or another. Where a path cannot be
redirected they are read in place, and the daemon checks afterwards that they have not changed.
"""

import os
from pathlib import Path

from tld._device_compiler import INCLUDE, PRE_INCLUDE
from tld._protocol import targets
from tld._protocol.jobs import DeviceBinary, DeviceInput, Log
from tld_compiler.frontend import ToolchainError
from tld_compiler.native import messages
from tld_compiler.native.compilers import DeviceCompiler, Workbench, cxx, nvcc, nvrtc
from tld_compiler.native.compilers.common import split
from tld_compiler.native.tools import NativeTools

# By the `device-compiler` setting. Only the last that can be tried may blame a kernel.
_ORDERS: dict[str, list[DeviceCompiler]] = {
    "auto": [nvrtc, nvcc],
    "nvrtc": [nvrtc],
    "nvcc": [nvcc],
}


def compile_device(device: DeviceInput, bench: Workbench) -> DeviceBinary:
    device, tools = _with_local_headers(device), bench.tools
    order: list[DeviceCompiler] = [cxx]
    if device.target != targets.CPU:
        tools.require("toolkit")
        order = _ORDERS[device.compiler]
    obstacles = {compiler.NAME: compiler.obstacle(device, tools) for compiler in order}
    usable = [compiler for compiler in order if not obstacles[compiler.NAME]]
    if not usable:
        raise ToolchainError(obstacles[order[-1].NAME])
    for compiler in usable:
        binary = compiler.compile(device, bench)
        if binary.code:
            break
        said = binary.messages[0].message
        how = "lacks one of its flags" if "option" in said else "failed"
        obstacles[compiler.NAME] = f"{compiler.NAME.upper()} {how} ({said})"
    else:
        _confirm_failure(usable[-1], binary, device, bench)
        return binary
    if why := obstacles[order[0].NAME]:
        bench.send(
            Log(f"the fast path is off for this kernel, so {binary.compiler} built it: {why}")
        )
    if missing := tools.problems.get(order[0].NAME):
        return binary._replace(notice=f"the fast path is off, so compiles are slow: {missing}")
    return binary


def preprocessor_command(device: DeviceInput, tools: NativeTools) -> list[str]:
    """It prints the text with its macros' definitions, and logs the folders that it searches."""
    if device.target == targets.CPU or nvcc.obstacle(device, tools):
        return cxx.preprocessor(device, tools)
    return nvcc.preprocessor(device, tools)


def _confirm_failure(
    compiler: DeviceCompiler, failed: DeviceBinary, device: DeviceInput, bench: Workbench
) -> None:
    """The kernel is to blame only if the compiler can build the bare headers."""
    head, _ = split(device.source, bench.tools)
    errors = [message for message in failed.messages if message.severity == "error"]
    if not any(error.header or error.line > head.count("\n") for error in errors):
        bare = compiler.compile(device._replace(source=head, flags=[]), bench)
        if not bare.code:
            raise ToolchainError(
                f"{bare.compiler} fails without any kernel code: {bare.messages[0].message}"
            )


def _with_local_headers(device: DeviceInput) -> DeviceInput:
    if device.cwd:
        return device
    for path, text in device.headers.items():
        # As it was spelled, so that each `..` on the way leads through a folder that exists.
        copy = messages.HEADER_FOLDER + path
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        Path(copy).write_bytes(text)
    flags = []
    for flag in device.flags:
        prefix = next(
            (option for option in (INCLUDE, PRE_INCLUDE) if flag.startswith(f"{option}/")), ""
        )
        # Relative, so that the options, and with them the precompiled header, suit every worker.
        flags.append(prefix + messages.HEADER_FOLDER + flag[len(prefix) :] if prefix else flag)
    return device._replace(flags=flags)
