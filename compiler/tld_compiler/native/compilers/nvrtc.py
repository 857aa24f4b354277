"""Runs NVRTC through ctypes. Its machine code is not nvcc's, and for some kernels is slower."""

import ctypes
import glob
import os
import re

from tld._protocol import targets
from tld._protocol.jobs import DeviceBinary, DeviceInput
from tld_compiler.frontends.interface import ToolchainError
from tld_compiler.native import messages
from tld_compiler.native.compilers import CompileContext
from tld_compiler.native.compilers.common import VERBOSE_PTXAS, cuda_flags
from tld_compiler.native.messages import SOURCE_NAME
from tld_compiler.native.tools import NativeTools

NAME = "nvrtc"

# These flags are for the host compiler, or ask for what NVRTC always does.
_NEEDLESS = re.compile(r"-O\d$|-ccbin=|--?expt-(relaxed-constexpr|extended-lambda)$")


def why_unusable(device: DeviceInput, tools: NativeTools) -> str | None:
    if "code" in targets.config(device.target):
        return "NVRTC cannot build for a target that lists `code` architectures"
    return tools.problems.get(NAME)


def compile(device: DeviceInput, context: CompileContext) -> DeviceBinary:
    tools = context.tools
    library, version = _load(tools.nvrtc)
    options = [
        f"-D__CUDACC_VER_MAJOR__={version[0]}",
        "-default-device",
        f"--gpu-architecture={targets.architecture(device.target)}",
        VERBOSE_PTXAS,
        *(flag for flag in cuda_flags(tools, device) if not _NEEDLESS.match(flag)),
    ]
    if version < (13, 0):
        options.append(f"-I{tools.device_includes[-1]}/cuda/std")
    if version >= (12, 9):
        options.append("--no-cache")  # its own cache would start the CUDA driver
    source = f"{tools.installed.nvrtc_prelude}#line 1\n{device.source}"
    program, encoded = ctypes.c_void_p(), list(map(os.fsencode, options))
    library.nvrtcCreateProgram(
        ctypes.byref(program), os.fsencode(source), SOURCE_NAME.encode(), 0, None, None
    )
    status = library.nvrtcCompileProgram(
        program, len(encoded), (ctypes.c_char_p * len(encoded))(*encoded)
    )
    log = _get(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
    code = _get(library, program, "PTX" if context.ptx else "CUBIN") if status == 0 else b""
    return messages.read(NAME, code, log, device)


def _load(path: str) -> tuple[ctypes.CDLL, tuple[int, int]]:
    try:
        # NVRTC asks for its builtins by bare name, which finds them only if already loaded.
        for builtins in glob.glob(f"{glob.escape(os.path.dirname(path))}/libnvrtc-builtins.so*"):
            ctypes.CDLL(builtins)
        library = ctypes.CDLL(path)
    except OSError as error:
        raise ToolchainError(f"NVRTC does not load: {error}") from None
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return library, (major.value, minor.value)


def _get(library: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    """Returns the result of the function `nvrtcGet<what>`."""
    size = ctypes.c_size_t()
    getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(library, f"nvrtcGet{what}")(program, buffer)
    return buffer.raw
