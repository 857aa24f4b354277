"""Finds where TileLang keeps its libraries and headers."""

import os
from pathlib import Path

import numpy
import tilelang
import torch
import tvm_ffi
from tvm.libinfo import find_include_path

from tld_compiler.frontends.interface import Installation
from tld_compiler.frontends.tilelang.private import pipeline
from tld_compiler.frontends.tilelang.private.versions import support


def describe() -> Installation:
    """Returns the description of the TileLang that is loaded."""
    root = Path(tilelang.__file__).parent
    env = tilelang.env
    templates, cutlass = (
        os.path.normpath(folder) for folder in (env.TILELANG_TEMPLATE_PATH, env.CUTLASS_INCLUDE_DIR)
    )
    libraries = pipeline.native_libraries()
    python = [
        path for path in root.rglob("*.py") if "3rdparty" not in path.parts[len(root.parts) :]
    ]
    python += Path(root, "3rdparty/tvm/python").rglob("*.py")
    headers = list(Path(templates, "tl_templates").rglob("*.*"))
    if not Path(cutlass).is_relative_to(root):
        headers += Path(cutlass).rglob("*.h*")
    return Installation(
        version=tilelang.__version__,
        compiler_files=[*libraries.values(), *sorted(map(str, python))],
        header_files=sorted(map(str, headers)),
        preloaded={
            package.__name__: str(package.__version__)
            for package in (tilelang, tvm_ffi, torch, numpy)
        },
        packages={"tilelang": os.path.dirname(libraries["libtilelang.so"])},
        device_includes=[templates, cutlass],
        host_includes=[*find_include_path(), templates],
        link_libraries=[libraries["libtvm_runtime.so"], tvm_ffi.libinfo.find_libtvm_ffi()],
        device_flags=["-std=c++20"],
        nvrtc_prelude="#include <tl_templates/cuda/nvrtc_std.h>\n",
        tested_versions=support.TESTED,
        z3_caller=libraries["libtvm_compiler.so"] if support.is_tested() else "",
        layout_library=libraries["libtilelang.so"],
    )
