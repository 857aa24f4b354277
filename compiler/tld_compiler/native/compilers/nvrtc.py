"""NVRTC, with the toolchain's headers precompiled."""

import os
import re

from tld._device_compiler import INCLUDE, PRE_INCLUDE
from tld._protocol import fingerprints, targets
from tld._protocol.jobs import DeviceBinary, DeviceInput, Log
from tld_compiler.native import messages
from tld_compiler.native.compilers import Workbench
from tld_compiler.native.compilers.common import VERBOSE_PTXAS, cuda_flags, split
from tld_compiler.native.tools import NativeTools

NAME = "nvrtc"

# For the host compiler, or what NVRTC does in any case.
_NEEDLESS = re.compile(r"-O\d$|-ccbin=|--?expt-(relaxed-constexpr|extended-lambda)$")


def obstacle(device: DeviceInput, tools: NativeTools) -> str | None:
    if not device.preprocesses and device.compiler != NAME and "nvcc" not in tools.problems:
        return "nvcc cannot preprocess it"
    if "code" in targets.config(device.target):
        return "the target lists `code` architectures"
    return tools.problems.get(NAME)


def compile(device: DeviceInput, bench: Workbench) -> DeviceBinary:
    tools = bench.tools
    assert tools.nvrtc is not None
    head, body = split(device.source, tools)
    options = [
        f"-D__CUDACC_VER_MAJOR__={tools.nvrtc.version[0]}",
        "-default-device",
        f"--gpu-architecture={targets.architecture(device.target)}",
        VERBOSE_PTXAS,
        *(flag for flag in cuda_flags(tools, device) if not _NEEDLESS.match(flag)),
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
        "PTX" if bench.ptx else "CUBIN",
        lambda text: bench.send(Log(text)),
    )
    return messages.read(NAME, result.code, result.log, device)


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
