"""Compiles device code: with NVRTC where it can, and with nvcc where it cannot or has failed.

The user's headers come with the job and are written under `headers/` in the worker's folder, so
what is compiled is exactly what was hashed, on this machine or another. Where a path cannot be
redirected they are read in place, and the daemon checks afterwards that they have not changed.
"""

import os
import re
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tld._device_compiler import INCLUDE, PRE_INCLUDE
from tld._protocol import fingerprints, targets
from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.frontend import ToolchainError
from tld_compiler.native import messages
from tld_compiler.native.nvrtc import SOURCE_NAME
from tld_compiler.native.tools import NativeTools

Log = Callable[[str], None]

_VERBOSE_PTXAS = "--ptxas-options=-v"
_INCLUDE = re.compile(r'#\s*include\s*["<](.*?)[">]')
# Stock compiles for the CPU without optimization, so its results rest on none of these assumptions.
_AS_IF_UNOPTIMIZED = ["-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-D__restrict__="]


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
    if not device.preprocesses and device.compiler == "auto" and "nvcc" not in tools.problems:
        return "nvcc cannot preprocess it"
    if "code" in targets.config(device.target):
        return "the target lists `code` architectures"
    return tools.problems.get("nvrtc")


def _with_nvrtc(tools: NativeTools, log: Log, ptx: bool, device: DeviceInput) -> DeviceBinary:
    assert tools.nvrtc is not None
    head, body = _split(device.source, tools)
    options = [
        f"-D__CUDACC_VER_MAJOR__={tools.nvrtc.version[0]}",
        "-default-device",
        f"--gpu-architecture={targets.architecture(device.target)}",
        _VERBOSE_PTXAS,
        *_cuda_flags(tools, device),
    ]
    if tools.nvrtc.version < (13, 0):
        options.append(f"-I{tools.device_includes[-1]}/cuda/std")
    first_line = head.count("\n") + 1
    result = tools.nvrtc.compile(
        # NVRTC would not notice an edit to a header that it has precompiled.
        f"// {fingerprints.key_of(_headers_in_preamble(device, tools))}\n"
        + tools.installed.nvrtc_prelude
        + head,
        f"#line {first_line}\n{body}",
        options,
        "PTX" if ptx else "CUBIN",
        log,
    )
    return messages.read("nvrtc", result.code, result.log, device)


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
    return _run("nvcc", [*command, *_cuda_flags(tools, device)], device)


def _with_cxx(tools: NativeTools, device: DeviceInput) -> DeviceBinary:
    tools.require("c++")
    # Hidden, or the first library's `main_kernel` could answer for every later one.
    options = ["-O2", *_AS_IF_UNOPTIMIZED, "-fPIC", "-fpermissive", "-fvisibility=hidden", "-c"]
    return _run("c++", [*tools.cxx, *options, *_cxx_flags(tools, device)], device)


def preprocessor_command(device: DeviceInput, tools: NativeTools) -> list[str]:
    """It prints the text with its macros' definitions, and logs the folders that it searches."""
    if device.target == targets.CPU:
        return [*tools.cxx, "-E", "-dD", "-v", *_cxx_flags(tools, device)]
    arch = str(targets.architecture(device.target))
    if "nvcc" not in tools.problems:
        nvcc = [tools.nvcc, f"-ccbin={tools.cxx[0]}", "-E", "-Xcompiler=-dD,-v", f"-arch={arch}"]
        return [*nvcc, *_cuda_flags(tools, device)]
    # NVRTC cannot be asked, so the C++ compiler stands in, with the flags that it knows.
    macros = ["-D__CUDACC__", f"-D__CUDA_ARCH__={arch.strip('sm_af')}0"]
    known = (INCLUDE, PRE_INCLUDE, "-D", "-U", "-std=")
    flags = [_for_cxx(flag) for flag in _cuda_flags(tools, device) if flag.startswith(known)]
    return [*tools.cxx, "-E", "-dD", "-v", "-w", *macros, *flags, "-x", "c++"]


def _run(name: str, command: list[str], device: DeviceInput) -> DeviceBinary:
    source, output = os.path.abspath(SOURCE_NAME), os.path.abspath("kernel.out")
    Path(source).write_bytes(os.fsencode(device.source))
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
    if done.returncode < 0 or "No space left on device" in done.stdout:
        raise ToolchainError(f"{name} was cut short: {done.stdout.strip() or 'it was killed'}")
    code = Path(output).read_bytes() if done.returncode == 0 else b""
    return messages.read(name, code, done.stdout, device)


def _cuda_flags(tools: NativeTools, device: DeviceInput) -> list[str]:
    """In nvcc's order, which has the toolkit's CCCL after the user's folders."""
    early = [folder for folder in tools.device_includes if folder not in tools.late_includes]
    return [
        *tools.installed.device_flags,
        *(INCLUDE + folder for folder in early),
        *device.flags,
        *(INCLUDE + folder for folder in tools.late_includes),
    ]


def _cxx_flags(tools: NativeTools, device: DeviceInput) -> list[str]:
    includes = [INCLUDE + folder for folder in tools.installed.device_includes]
    return ["-std=c++17", "-w", *includes, *map(_for_cxx, device.flags), "-x", "c++"]


def _for_cxx(flag: str) -> str:
    return flag.replace(PRE_INCLUDE, "-include", 1)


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
    if device.cwd:
        return device
    for path, text in device.headers.items():
        # As it was spelled, so that each `..` on the way leads through a folder that exists.
        copy = messages.HEADER_FOLDER + path
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        Path(copy).write_bytes(text)
    flags = []
    for flag in device.flags:
        prefix = next((each for each in (INCLUDE, PRE_INCLUDE) if flag.startswith(f"{each}/")), "")
        # Relative, so that the options, and with them the precompiled header, suit every worker.
        flags.append(prefix + messages.HEADER_FOLDER + flag[len(prefix) :] if prefix else flag)
    return device._replace(flags=flags)


def _headers_in_preamble(device: DeviceInput, tools: NativeTools) -> dict[str, bytes]:
    """The user's headers, if any may come before the end of the toolchain's."""
    folders = [flag.removeprefix(INCLUDE) for flag in device.flags if flag.startswith(INCLUDE)]
    names = (
        path.removeprefix(folder.removeprefix(messages.HEADER_FOLDER))
        for path in device.headers
        for folder in folders
    )
    hides_own = any(os.path.isfile(own + name) for name in names for own in tools.late_includes)
    is_forced = any(flag.startswith(PRE_INCLUDE) for flag in device.flags)
    return device.headers if hides_own or is_forced else {}
