"""On a GPU, TVMScript kernels compute what PyTorch does, beside TileLang's kernels."""

import os

import pytest
import torch

import tld
from harness import DATA, EXAMPLES

pytestmark = pytest.mark.gpu


@pytest.fixture
def load(workspace, monkeypatch):
    monkeypatch.setenv("TLD_HOME", os.fspath(workspace.home))

    def load(address, out_idx=-1):
        folder = DATA if address.startswith(("bound", "portable")) else EXAMPLES
        return tld.load(folder / "tvmscript" / address, out_idx=out_idx)

    return load


def random(*shape):
    return torch.randn(*shape, device="cuda")


@pytest.mark.parametrize("length", [0, 1, 1000, 1 << 20])
def test_vector_add(load, length):
    a, b, c = random(3, length)
    assert torch.equal(load("vector_add.py")(a, b), a + b)
    load("vector_add.py", out_idx=None)(a, b, c)
    assert torch.equal(c, a + b)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_shared_matmul(load, dtype):
    a, b = (random(*shape).to(getattr(torch, dtype)) for shape in ((256, 512), (512, 128)))
    product = load("shared_matmul.py")(256, 128, 512, dtype=dtype)(a, b)
    torch.testing.assert_close(product, (a.double() @ b.double()).to(a.dtype), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 77, 1024])
def test_the_unscheduled_module(load, rows):
    x, w = random(rows, 256), random(256, 256)
    torch.testing.assert_close(load("layers.py:Layers.linear")(x, w), x @ w, rtol=1e-3, atol=1e-3)
    expected = torch.nn.functional.rms_norm(x, (256,), eps=1e-6)
    torch.testing.assert_close(load("layers.py:Layers.rms_norm")(x), expected)


def test_scalars_and_several_outputs(load):
    x = random(1000)
    pairs, ramp = load("portable.py:two_outputs", out_idx=[3, 4])(x, 0.5, 7)
    assert torch.equal(pairs, x.view(500, 2) + 0.5)
    assert ramp.tolist() == list(range(7))


def test_more_than_48_kib_of_shared_memory(load):
    x = random(16384)
    assert torch.equal(load("bound.py:Module.flip")(x), x.flip(0))


def test_scratch_memory_is_torchs_and_is_returned(load):
    kernel, x = load("bound.py:Module.reversed_squares"), random(1 << 20)
    assert torch.equal(kernel(x), (x * x).flip(0))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kernel(x)
    assert torch.cuda.max_memory_allocated() >= before + 2 * x.nbytes
    assert torch.cuda.memory_allocated() == before


def test_both_kinds_of_kernel_share_a_stream_and_a_graph(load):
    squares, scale_add = (
        load("bound.py:Module.reversed_squares"),
        tld.load(EXAMPLES / "scale_add.py"),
    )
    x = torch.zeros(4096, device="cuda")
    scale_add(squares(x), x, 2.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # captures a stream of its own, and nothing launched elsewhere
        result = squares(scale_add(squares(x), x, 2.0))
    x.fill_(3.0)
    graph.replay()
    assert torch.equal(result, torch.full_like(x, (2 * 9 + 3) ** 2))
