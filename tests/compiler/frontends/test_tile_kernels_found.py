"""A production library needs no help beyond a script that uses it."""

import importlib.util
from pathlib import Path

import pytest

from harness import DATA
from tld._source.discovery import read_source


@pytest.mark.slow
def test_every_cuda_kernel_is_found():
    package = Path(importlib.util.find_spec("tile_kernels").origin).parent
    files = [path for path in package.rglob("*.py") if not path.name.endswith("_asc.py")]
    found = {path: read_source(str(path), path.read_bytes()).kernels for path in files}
    decorated = {path: path.read_text().count("\n@tilelang.jit") for path in files}
    assert {path: len(kernels) for path, kernels in found.items()} == decorated
    assert sum(decorated.values()) == 45


def test_a_script_that_calls_its_wrappers_gives_the_arguments(workspace):
    script = workspace.write("use.py", (DATA / "tile_kernels" / "use.py").read_text())

    report = workspace.json("check", script, "--target", "sm_90a")

    assert [each for each in report["diagnostics"] if each["severity"] == "error"] == []
    kernels = {each["name"]: each for each in report["kernels"]}
    assert kernels.keys() == {
        "get_topk_gate_kernel_cuda",
        "get_per_token_cast_kernel_cuda",
        "get_cast_back_kernel_cuda",
        "get_engram_fused_weight_kernel_cuda",
        "mhc_sinkhorn_fwd_cuda",
        "mhc_sinkhorn_bwd_cuda",
    }
    assert all(each["key"] and each["args_from"] == "rehearsal" for each in kernels.values())
    assert kernels["get_topk_gate_kernel_cuda"]["args"]["num_experts"] == "72"
    assert "sf_block=(1, 128)" in kernels["get_cast_back_kernel_cuda"]["args"]["in_config"]
