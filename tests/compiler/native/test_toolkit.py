"""The CUDA toolkit is found as it is really installed."""

import os

from harness import write_files
from tld_compiler.native import tools
from toolchain import native_tools


def test_the_wheels_that_torch_needs_are_no_toolkit(tmp_path, monkeypatch):
    runtime = {"include/cuda_runtime_api.h": "#define CUDART_VERSION 13020"}
    parts = {"include/crt/host_defines.h": "", "include/cccl/cuda/std/utility": ""}
    write_files(
        tmp_path / "site/nvidia/cu13", runtime | {"include/vector_types.h": "", "bin/other": ""}
    )
    write_files(tmp_path / "cuda", runtime | parts)
    monkeypatch.setattr(tools, "_pip_folders", lambda name: [f"{tmp_path}/site/nvidia/cu13/{name}"])
    monkeypatch.setattr(tools, "_USUAL_HOME", str(tmp_path / "cuda"))
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    found = native_tools(tmp_path).found
    assert found["toolkit"] == f"CUDA 13.2 at {tmp_path}/cuda"
