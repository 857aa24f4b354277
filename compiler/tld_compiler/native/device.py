"""Compiles device code: on cut headers if that works, and else on whole ones.

The user's headers come with the job and are written under `headers/` in the worker's folder, so
what is compiled is exactly what was hashed, on this machine or another. Where a path cannot be
redirected they are read in place, and the daemon checks afterwards that they have not changed.
"""

import os
from pathlib import Path

from tld._device_compiler import INCLUDE, PRE_INCLUDE
from tld._protocol import fingerprints, targets
from tld._protocol.jobs import DeviceBinary, DeviceInput, Log
from tld_compiler.frontends.interface import ToolchainError
from tld_compiler.native import messages
from tld_compiler.native.compilers import DeviceCompiler, Workbench, cut_nvcc, cxx, nvcc, nvrtc
from tld_compiler.native.compilers.common import split
from tld_compiler.native.cubins import machine_code
from tld_compiler.native.tools import NativeTools

_NOT_STOCKS = "NVRTC builds the kernels, and its code differs from stock's, at times for the worse"


def compile_device(device: DeviceInput, bench: Workbench) -> DeviceBinary:
    binary = _compile(device, bench)
    if device.target == targets.CPU or not binary.code.startswith(b"\x7fELF"):
        return binary
    return binary._replace(digest=fingerprints.key_of(machine_code(binary.code)))


def anticipate(earlier: DeviceInput, tools: NativeTools) -> None:
    # Old copies of the user's headers could be found in place of the job's own.
    is_suited = earlier.compiler == "auto" and earlier.target != targets.CPU and not earlier.headers
    if is_suited and earlier.may_cut and not cut_nvcc.obstacle(earlier, tools):
        cut_nvcc.anticipate(_with_local_headers(earlier), Workbench(tools, lambda _: None))


def _compile(device: DeviceInput, bench: Workbench) -> DeviceBinary:
    device, tools = _with_local_headers(device), bench.tools
    compiler = _whole_compiler(device, tools)
    why_slow = None
    if compiler is nvcc and device.compiler == "auto" and device.may_cut:
        why_slow = cut_nvcc.obstacle(device, tools)
        if not why_slow:
            binary = cut_nvcc.compile(device, bench)
            if binary.code:
                return binary
            why_slow = binary.messages[0].message
    binary = compiler.compile(device, bench)
    if not binary.code:
        _confirm_failure(compiler, binary, device, bench)
    elif why_slow:
        bench.send(Log(f"the fast path is off for this kernel, so whole nvcc built it: {why_slow}"))
        return binary._replace(why_slow=why_slow)
    elif compiler is nvrtc and device.compiler == "auto":
        return binary._replace(notice=f"{_NOT_STOCKS}: {tools.problems['nvcc']}")
    return binary


def _whole_compiler(device: DeviceInput, tools: NativeTools) -> DeviceCompiler:
    """The one that may blame a kernel."""
    compiler: DeviceCompiler = cxx
    if device.target != targets.CPU:
        tools.require("toolkit")
        must_make_do = "nvcc" in tools.problems and not nvrtc.obstacle(device, tools)
        is_nvrtc = device.compiler == "nvrtc" or (device.compiler == "auto" and must_make_do)
        compiler = nvrtc if is_nvrtc else nvcc
    if obstacle := compiler.obstacle(device, tools):
        raise ToolchainError(obstacle)
    return compiler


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
        # Relative, so that the options suit every worker.
        flags.append(prefix + messages.HEADER_FOLDER + flag[len(prefix) :] if prefix else flag)
    return device._replace(flags=flags)
