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
from tld_compiler.native.compilers import CompileContext, DeviceCompiler, cut_nvcc, cxx, nvcc, nvrtc
from tld_compiler.native.compilers.common import split_prelude
from tld_compiler.native.cubins import machine_code
from tld_compiler.native.tools import NativeTools

_NVRTC_NOTICE = (
    "NVRTC builds the kernels, and its code differs from stock's, at times for the worse"
)


def compile_device(device: DeviceInput, context: CompileContext) -> DeviceBinary:
    """Compiles device code, and adds the digest of its machine code to a cubin's result."""
    binary = _compile(device, context)
    if device.target == targets.CPU or not binary.code.startswith(b"\x7fELF"):
        return binary
    return binary._replace(digest=fingerprints.key_of(machine_code(binary.code)))


def anticipate(earlier: DeviceInput, tools: NativeTools) -> None:
    """Starts the compiler's front end for a kernel that is still being lowered, if it can."""
    # Old copies of the user's headers could be found in place of the job's own.
    is_suited = earlier.compiler == "auto" and earlier.target != targets.CPU and not earlier.headers
    if is_suited and earlier.may_cut and not cut_nvcc.why_unusable(earlier, tools):
        cut_nvcc.anticipate(_with_local_headers(earlier), CompileContext(tools, lambda _: None))


def _compile(device: DeviceInput, context: CompileContext) -> DeviceBinary:
    device, tools = _with_local_headers(device), context.tools
    compiler = _whole_compiler(device, tools)
    why_slow = None
    if compiler is nvcc and device.compiler == "auto" and device.may_cut:
        why_slow = cut_nvcc.why_unusable(device, tools)
        if not why_slow:
            binary = cut_nvcc.compile(device, context)
            if binary.code:
                return binary
            why_slow = binary.messages[0].message
    binary = compiler.compile(device, context)
    if not binary.code:
        _confirm_failure(compiler, binary, device, context)
    elif why_slow:
        context.send(
            Log(f"the fast path is off for this kernel, so whole nvcc built it: {why_slow}")
        )
        return binary._replace(why_slow=why_slow)
    elif compiler is nvrtc and device.compiler == "auto":
        return binary._replace(notice=f"{_NVRTC_NOTICE}: {tools.problems['nvcc']}")
    return binary


def _whole_compiler(device: DeviceInput, tools: NativeTools) -> DeviceCompiler:
    """Chooses the compiler that reads whole headers, whose errors alone are reported."""
    compiler: DeviceCompiler = cxx
    if device.target != targets.CPU:
        tools.require("toolkit")
        only_nvrtc_works = "nvcc" in tools.problems and not nvrtc.why_unusable(device, tools)
        is_nvrtc = device.compiler == "nvrtc" or (device.compiler == "auto" and only_nvrtc_works)
        compiler = nvrtc if is_nvrtc else nvcc
    if problem := compiler.why_unusable(device, tools):
        raise ToolchainError(problem)
    return compiler


def preprocessor_command(device: DeviceInput, tools: NativeTools) -> list[str]:
    """Returns a command that prints the text with its macros, and logs the folders it searches."""
    if device.target == targets.CPU or nvcc.why_unusable(device, tools):
        return cxx.preprocessor(device, tools)
    return nvcc.preprocessor(device, tools)


def _confirm_failure(
    compiler: DeviceCompiler, failed: DeviceBinary, device: DeviceInput, context: CompileContext
) -> None:
    """Raises ToolchainError if the compiler fails even on the bare headers, with no kernel."""
    head, _ = split_prelude(device.source, context.tools)
    errors = [message for message in failed.messages if message.severity == "error"]
    if not any(error.header or error.line > head.count("\n") for error in errors):
        bare = compiler.compile(device._replace(source=head, flags=[]), context)
        if not bare.code:
            raise ToolchainError(
                f"{bare.compiler} fails without any kernel code: {bare.messages[0].message}"
            )


def _with_local_headers(device: DeviceInput) -> DeviceInput:
    """Writes the job's copies of the user's headers, and points the flags at them."""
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
