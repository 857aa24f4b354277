"""Builds a tvm-ffi library: the host compile runs beside the device compile, then the linker."""

import os
import re
import struct
import subprocess
from pathlib import Path

from tld._protocol import jobs
from tld_compiler.frontends.interface import Send, ToolchainError
from tld_compiler.native.compilers import CompileContext
from tld_compiler.native.cubins import machine_code
from tld_compiler.native.cutting import header_cache
from tld_compiler.native.device import compile_device
from tld_compiler.native.embedding import BARE
from tld_compiler.native.tools import NativeTools

# Assembling the bytes is far quicker than compiling them as an array, which is what TVM does.
_EMBED = """\
.section .rodata
.balign 16
.globl {symbol}
{symbol}:
.incbin "modules.bin"
.section .note.GNU-stack,"",%progbits
"""
# A launcher does integer arithmetic only, and libstdc++'s <cmath> would be most of its compile.
_PLAIN_MATH_HEADER = "-D_GLIBCXX_INCLUDE_NEXT_C_HEADERS"
_UNDEFINED = re.compile(r"undefined (?:reference to .|symbol: )(\w+)")


def link_library(job: jobs.Compile, tools: NativeTools, send: Send) -> None:
    """Compiles what the job does not bring with it, links, and sends each result."""
    tools.require("c++")
    on_cpu = job.embedding is None
    host = None if job.host_object else _start_host_compile(job.host_source, tools, on_cpu)
    binary = job.binary
    if binary is None:
        binary = compile_device(job.device, CompileContext(tools, send))
        if not on_cpu or not binary.code:
            send(binary)  # a CPU object is sent later, since linking may still find errors
    if not binary.code and job.device.source:
        return
    if host is not None:
        _check_exit(host, host.communicate()[0], "compile a kernel's host code")
        send(jobs.HostObject(Path("host.o").read_bytes()))
    elif job.host_object is not None:
        Path("host.o").write_bytes(job.host_object.code)

    if job.embedding is None:
        Path("device.o").write_bytes(binary.code)
        inputs = ["device.o"] if binary.code else []
        inputs += ["-Wl,-z,defs", "-lstdc++", "-lm"]  # the compiler may be named as `gcc`
        inputs += [flag for flag in job.device.flags if flag == "-fopenmp"]
    else:
        Path("modules.bin").write_bytes(_embed_binary(job.embedding, binary.code))
        # tvm-ffi looks for serialized modules under the second name.
        symbol = "tld_device_binary" if job.embedding == BARE else "__tvm_ffi__library_bin"
        Path("modules.s").write_text(_EMBED.format(symbol=symbol))
        inputs = ["modules.s", "-nostdlib"]
    # Naming the runtime libraries lets a client load them without making their symbols global.
    libraries = ["-Wl,--no-as-needed", *tools.installed.link_libraries]
    # The library's own definitions stand, whichever runtimes its process has loaded.
    shared = ["-shared", "-Wl,-Bsymbolic-functions"]
    command = [*tools.cxx, *shared, "-o", "kernel.so", "host.o", *inputs, *libraries]
    linker = _start(command)
    output, _ = linker.communicate()
    if on_cpu and (undefined := _undefined_functions(output, job.device.source)):
        send(binary._replace(code=b"", messages=undefined))
        return
    _check_exit(linker, output, "link a kernel")
    if on_cpu and job.binary is None:
        send(binary)
    send(jobs.Linked(Path("kernel.so").read_bytes()))


def verify(job: jobs.Verify, tools: NativeTools, send: Send) -> None:
    """Compiles a library's source with whole nvcc, and compares the result with the cut's.

    If they differ, the cut is retired and the library is linked again with whole nvcc's binary.
    """
    fast = job.compile.binary
    assert fast is not None
    whole = compile_device(
        job.compile.device._replace(compiler="nvcc"), CompileContext(tools, send)
    )
    if whole.code and (machine_code(whole.code), whole.usage) == (
        machine_code(fast.code),
        fast.usage,
    ):
        send(fast._replace(cut=""))
        return
    header_cache.retire(tools.header_cache, fast.cut)
    send(whole)
    if whole.code:
        link_library(job.compile._replace(binary=whole), tools, send)


def compile_alone(job: jobs.CompileDevice, tools: NativeTools, send: Send) -> None:
    """Compiles only the device code, to a binary or to PTX."""
    send(compile_device(job.device, CompileContext(tools, send, ptx=job.ptx)))


def _start_host_compile(source: str, tools: NativeTools, on_cpu: bool) -> subprocess.Popen[str]:
    Path("host.cc").write_bytes(os.fsencode(source))
    flags = ["-O2", "-fno-strict-aliasing", "-fwrapv"] if on_cpu else [_PLAIN_MATH_HEADER]
    includes = [f"-I{folder}" for folder in tools.installed.host_includes]
    return _start([*tools.cxx, "-fPIC", "-fpermissive", "-w", *flags, *includes, "-c", "host.cc"])


def _undefined_functions(linker_output: str, source: str) -> list[jobs.CompilerMessage]:
    """Returns an error for each function that the kernel calls and the linker did not find.

    The error is at the name's last use, because the first may be a declaration.
    """
    lines, found = source.split("\n"), []
    for name in dict.fromkeys(_UNDEFINED.findall(linker_output)):
        calls = [n for n, line in enumerate(lines, 1) if re.search(rf"\b{name}\(", line)]
        if calls:
            found.append(jobs.CompilerMessage("error", f"`{name}` is not defined", calls[-1]))
    return found


def _embed_binary(embedding: jobs.Embedding, code: bytes) -> bytes:
    """Returns the serialized modules with the device binary inside, and their sizes corrected."""
    before = bytearray(embedding.before)
    for offset in embedding.size_fields:
        (size,) = struct.unpack_from("<Q", before, offset)
        struct.pack_into("<Q", before, offset, size + len(code))
    return bytes(before) + code + embedding.after


def _start(command: list[str]) -> subprocess.Popen[str]:
    try:
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise ToolchainError(f"{command[0]} does not run: {error}") from None


def _check_exit(process: subprocess.Popen[str], output: str, purpose: str) -> None:
    if process.returncode != 0:
        raise ToolchainError(f"the C++ compiler failed to {purpose}: {output.strip()[-1000:]}")
