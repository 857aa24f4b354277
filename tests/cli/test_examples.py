"""The examples build with no GPU, and on one they compute what PyTorch does."""

import os
import shutil
import sys

import pytest
import torch

import tld
from harness import EXAMPLES

FILES = ["flash_attention.py", "gemm.py", "rms_norm.py", "scale_add.py", "tiled_copy.py"]


@pytest.fixture
def load(workspace, monkeypatch):
    monkeypatch.setenv("TLD_HOME", os.fspath(workspace.home))
    return lambda name, **options: tld.load(EXAMPLES / name, **options)


def test_every_example_builds_without_a_message(workspace):
    report = workspace.json("build", *(EXAMPLES / name for name in FILES), "--target", "sm_90a")
    assert report["diagnostics"] == []
    assert [os.path.basename(kernel["file"]) for kernel in report["kernels"]] == FILES
    assert all(os.path.getsize(kernel["library"]) for kernel in report["kernels"])


def test_the_client_script_runs_kernels_without_tilelang(workspace):
    shutil.copytree(EXAMPLES, workspace.root, dirs_exist_ok=True)
    printed = workspace.run([sys.executable, "client.py"]).stdout
    assert "tiled_copy matches" in printed
    assert "tilelang was never imported" in printed


@pytest.mark.gpu
def test_tiled_copy(load):
    source = torch.randn(1000, 520, device="cuda", dtype=torch.float16)
    assert torch.equal(load("tiled_copy.py")(1000, 520)(source), source)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 1000, 1 << 20])
def test_scale_add(load, length):
    x, y = (torch.randn(length, device="cuda") for _ in range(2))
    torch.testing.assert_close(load("scale_add.py")(x, y, 2.0), 2.0 * x + y)


@pytest.mark.gpu
def test_gemm(load):
    a, b = torch.randn(2, 1024, 1024, device="cuda", dtype=torch.float16)
    torch.testing.assert_close(load("gemm.py")(1024, 1024, 1024)(a, b), a @ b, rtol=1e-2, atol=1e-1)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention(load, causal):
    q, k, v = torch.randn(3, 8, 1024, 64, device="cuda", dtype=torch.float16)
    kernel = load("flash_attention.py")(8, 1024, 64, causal=causal)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    torch.testing.assert_close(kernel(q, k, v), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 512])
def test_rms_norm(load, rows):
    x, gain = torch.randn(rows, 1024, device="cuda"), torch.randn(1024, device="cuda")
    expected = torch.nn.functional.rms_norm(x, (1024,), gain, 1e-6)
    torch.testing.assert_close(load("rms_norm.py", out_idx=[-1])(1024)(x, gain), expected)


@pytest.mark.gpu
def test_a_kernel_runs_in_the_current_stream(load):
    scale_add, stream = load("scale_add.py"), torch.cuda.Stream()
    x, y = torch.zeros(2, 4096, device="cuda")
    scale_add(x, y, 2.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # any other stream would overtake the fill
        x.fill_(3.0)
        result = scale_add(x, y, 2.0)
    torch.cuda.synchronize()
    assert torch.equal(result, torch.full_like(x, 6.0))


@pytest.mark.gpu
def test_a_kernel_is_captured_in_a_graph(load):
    matmul = load("gemm.py")(1024, 1024, 1024)
    a, b = torch.zeros(2, 1024, 1024, device="cuda", dtype=torch.float16)
    matmul(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product = matmul(a, b)
    a.fill_(1.0)
    b.fill_(0.5)
    graph.replay()
    assert torch.equal(product, torch.full_like(a, 512.0))


@pytest.mark.gpu
def test_a_tensor_on_the_wrong_device_is_named(load):
    with pytest.raises(ValueError, match="`y` must be on a cuda device, not cpu"):
        load("scale_add.py")(torch.zeros(8, device="cuda"), torch.zeros(8), 2.0)
