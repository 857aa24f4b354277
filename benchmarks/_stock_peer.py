"""TileLang in one warm process, as the peer of tld's edit loop.

Reads `MODE KERNEL ALPHA` lines, and answers each with the seconds that it took. `stock` compiles
as TileLang does. `lower` only elaborates and lowers. `bare` adds NVRTC with a precompiled header,
and so is the floor for a loadable library: it compiles no host code and links nothing.
"""

import logging
import os
import sys
import tempfile
import time

import tilelang
from tilelang import tvm

from tld._protocol.jobs import DeviceInput
from tld_compiler.native.compilers import Workbench
from tld_compiler.native.device import compile_device
from tld_compiler.native.tools import NativeTools
from tld_compiler.tilelang_frontend.frontend import TileLangFrontend


def main(arch: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    logging.disable(logging.WARNING)
    sys.path.insert(0, os.getcwd())
    import reference

    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    scratch = tempfile.mkdtemp(dir=os.path.dirname(os.getcwd()))
    tools = NativeTools(TileLangFrontend().installation(), scratch)
    os.chdir(scratch)
    for line in sys.stdin:
        mode, name, alpha = line.split()
        kernel = getattr(reference, name)
        started = time.perf_counter()
        if mode == "stock":
            kernel(alpha=float(alpha))
        else:
            func = kernel.get_tir(alpha=float(alpha))
            with tvm.transform.PassContext(opt_level=3, config=kernel.pass_configs), target:
                source = tilelang.lower(func, target=target).kernel_source
        if mode == "bare":
            flags = ["--use_fast_math"] if kernel.pass_configs else []
            device = DeviceInput(source, arch, flags, {}, "nvrtc")
            assert compile_device(device, Workbench(tools, sys.exit)).code
        print(time.perf_counter() - started, file=answers)


if __name__ == "__main__":
    main(sys.argv[1])
