"""Compiles device code: with NVRTC where it can, and with nvcc where it cannot or has failed.

The user's headers come with the job and are written under `headers/` in the worker's folder, so
what is compiled is exactly what was hashed, on this machine or another.
"""

import os
import re
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tld._protocol import targets
from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.frontend import ToolchainError
from tld_compiler.native import messages
from tld_compiler.native.nvrtc import SOURCE_NAME
from tld_compiler.native.tools import NativeTools

Log = Callable[[str], None]

_VERBOSE_PTXAS = "--ptxas-options=-v"
_ABSOLUTE_INCLUDE = re.compile(rb'(?m)^(\s*#\s*include\s*["<])/')
_INCLUDE = re.compile(r'#\s*include\s*["<](.*?)[">]')
_PATH_FLAGS = ("-I", "--system-include=", "--pre-include=", "--options-file=")


def compile_device(device: DeviceInput, tools: NativeTools, log: Log, ptx: bool) -> DeviceBinary:
    device = _with_local_headers(device)
    if device.target == targets.CPU:
        return _confirmed(partial(_with_cxx, tools), device, tools)
    tools.require("toolkit")
    if device.compiler == "nvrtc":
        tools.require("nvrtc")
    obstacle = _obstacle_to_nvrtc(device, tools)
    if obstacle is None:
        nvrtc = partial(_with_nvrtc, tools, log, ptx)
        if device.compiler == "nvrtc" or "nvcc" in tools.problems:
            return _confirmed(nvrtc, device, tools)
        binary = nvrtc(device)
        if binary.code:
            return binary
        said = binary.messages[0].message
        obstacle = f"NVRTC {'lacks one of its flags' if 'option' in said else 'failed'} ({said})"
    tools.require("nvcc")
    binary = _confirmed(partial(_with_nvcc, tools, ptx), device, tools)
    if binary.code:
        log(f"the fast path is off for this kernel, so nvcc built it: {obstacle}")
    return binary


def _confirmed(
    compiler: Callable[[DeviceInput], DeviceBinary], device: DeviceInput, tools: NativeTools
) -> DeviceBinary:
    """Blame the kernel for a failure only if the compiler can build the bare headers."""
    binary = compiler(device)
    if binary.code:
        return binary
    head, _ = _split(device.source, tools)
    errors = [each for each in binary.messages if each.severity == "error"]
    if not any(each.header or each.line > head.count("\n") for each in errors):
        bare = compiler(device._replace(source=head, flags=[]))
        if not bare.code:
            raise ToolchainError(
                f"{bare.compiler} fails without any kernel code: {bare.messages[0].message}"
            )
    return binary


def _obstacle_to_nvrtc(device: DeviceInput, tools: NativeTools) -> str | None:
    if device.compiler == "nvcc":
        return "nvcc was asked for"
    if "code" in targets.config(device.target):
        return "the target lists `code` architectures"
    return tools.problems.get("nvrtc")


def _with_nvrtc(tools: NativeTools, log: Log, ptx: bool, device: DeviceInput) -> DeviceBinary:
    assert tools.nvrtc is not None
    head, body = _split(device.source, tools)
    options = [
        *_common_flags(tools),
        f"-D__CUDACC_VER_MAJOR__={tools.nvrtc.version[0]}",
        "-default-device",
        f"--gpu-architecture={targets.architecture(device.target)}",
        _VERBOSE_PTXAS,
        *device.flags,
    ]
    if tools.nvrtc.version < (13, 0):
        options.append(f"-I{tools.device_includes[-1]}/cuda/std")
    first_line = head.count("\n") + 1
    result = tools.nvrtc.compile(
        tools.installed.nvrtc_prelude + head,
        f"#line {first_line}\n{body}",
        options,
        "PTX" if ptx else "CUBIN",
        log,
    )
    return messages.read("nvrtc", result.code, result.log)


def _with_nvcc(tools: NativeTools, ptx: bool, device: DeviceInput) -> DeviceBinary:
    tools.require("c++")
    arch = str(targets.architecture(device.target))
    codes = targets.config(device.target).get("code")
    form, machine = "--cubin", [f"-arch={arch}"]
    if isinstance(codes, list):
        form = "--fatbin" if len(codes) > 1 else form
        machine = ["-gencode", f"arch={arch.replace('sm', 'compute')},code=[{','.join(codes)}]"]
    if ptx:
        form, machine = "--ptx", [f"-arch={arch}"]
    command = [tools.nvcc, f"-ccbin={tools.cxx[0]}", form, "-O3", *machine, _VERBOSE_PTXAS]
    return _run("nvcc", [*command, *_common_flags(tools)], device)


def _with_cxx(tools: NativeTools, device: DeviceInput) -> DeviceBinary:
    tools.require("c++")
    includes = [f"-I{folder}" for folder in tools.installed.device_includes]
    flags = ["-std=c++17", "-O2", "-fPIC", "-fpermissive", "-w", "-c", "-x", "c++"]
    spelled = [flag.replace("--pre-include=", "-include", 1) for flag in device.flags]
    device = device._replace(flags=spelled)
    # Hidden, or the first library's `main_kernel` could answer for every later one.
    return _run("c++", [*tools.cxx, *flags, "-fvisibility=hidden", *includes], device)


def _run(name: str, command: list[str], device: DeviceInput) -> DeviceBinary:
    Path(SOURCE_NAME).write_bytes(os.fsencode(device.source))
    try:
        done = subprocess.run(
            [*command, *device.flags, SOURCE_NAME, "-o", "kernel.out"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise ToolchainError(f"{name} does not run: {error}") from None
    if done.returncode < 0 or "No space left on device" in done.stdout:
        raise ToolchainError(f"{name} was cut short: {done.stdout.strip() or 'it was killed'}")
    code = Path("kernel.out").read_bytes() if done.returncode == 0 else b""
    return messages.read(name, code, done.stdout)


def _common_flags(tools: NativeTools) -> list[str]:
    return [*tools.installed.device_flags, *(f"-I{folder}" for folder in tools.device_includes)]


def _split(source: str, tools: NativeTools) -> tuple[str, str]:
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


def _with_local_headers(device: DeviceInput) -> DeviceInput:
    root = os.path.abspath(messages.HEADER_FOLDER)

    def redirect(text: bytes) -> bytes:
        return _ABSOLUTE_INCLUDE.sub(lambda match: match[1] + os.fsencode(root) + b"/", text)

    for path, text in device.headers.items():
        copy = Path(root + os.path.normpath(f"/{path}"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(redirect(text))
    flags = []
    for flag in device.flags:
        prefix = next((each for each in _PATH_FLAGS if flag.startswith(f"{each}/")), None)
        if prefix == "-I":
            os.makedirs(root + flag[2:], exist_ok=True)  # so that `..` leads through it
        # Relative, so that the options, and with them the precompiled header, suit every worker.
        flags.append(prefix + messages.HEADER_FOLDER + flag[len(prefix) :] if prefix else flag)
    return device._replace(source=os.fsdecode(redirect(os.fsencode(device.source))), flags=flags)
