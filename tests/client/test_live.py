"""A kernel that is loaded with `live=True` follows edits to its files."""

import textwrap

import pytest

from harness import IMPORTS, scale_kernel

EAGER = """
@tilelang.jit
def shift(x):
    rows, cols = T.dynamic("rows"), T.const("cols")
    x: T.Tensor((rows, cols), T.float32)
    y = T.empty((rows, cols), T.float32)
    with T.Kernel(rows, threads=1) as row:
        for col in T.serial(cols):
            y[row, col] = x[row, col] + 1.5
    return y
"""
# In a process of its own, since a live kernel's thread outlasts a test.
PRELUDE = """
import os, pathlib, subprocess, sys, time, warnings
from unittest import mock
import torch, tld

def edit(name, old, new):
    path = pathlib.Path(name)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))

def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""


def run(workspace, program):
    return workspace.python_with("torch", PRELUDE + textwrap.dedent(program))


def test_a_kernel_follows_edits_and_outlives_a_broken_one(workspace):
    workspace.write("ops.py", IMPORTS + "from sub.k import K\n" + scale_kernel(factor="K"))
    workspace.write("sub/k.py", "K = 2.0")
    run(
        workspace,
        """
        kernel, x = tld.load("ops.py", target="c", live=True)(), torch.ones(256)
        still = tld.load("ops.py", target="c")()
        first = kernel.key
        edit("sub/k.py", "2.0", "3.0")
        until(lambda: kernel(x)[0] == 3)
        assert kernel.key != first and still(x)[0] == 2

        for file, good, bad in [("ops.py", "* K", "* K +"), ("sub/k.py", "3.0", "missing")]:
            with warnings.catch_warnings(record=True) as caught:
                edit(file, good, bad)
                until(lambda: kernel(x)[0] != 3 or caught)
                assert all(kernel(x)[0] == 3 for _ in range(100))
                edit(file, bad, good)
            (warning,) = caught
            assert "keeps its last good build" in str(warning.message)
            assert warning.filename.endswith("ops.py") and file in str(warning.message)

        # As if a graph were being captured.
        with mock.patch.multiple(
            torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
        ):
            edit("sub/k.py", "3.0", "2.0")
            until(lambda: kernel._latest_key == first)
            assert kernel(x)[0] == 3
        until(lambda: kernel.key == first)
    """,
    )


def test_each_build_of_an_eager_kernel_follows(workspace):
    workspace.write("ops.py", IMPORTS + EAGER)
    run(
        workspace,
        """
        shift = tld.load("ops.py", target="c", live=True)
        inputs = [torch.zeros(2, 4), torch.zeros(3, 4), torch.zeros(2, 8)]
        results = lambda: {shift(x)[-1, -1].item() for x in inputs}
        assert results() == {1.5}
        with warnings.catch_warnings(record=True) as caught:
            edit("ops.py", "1.5", "undefined")
            until(lambda: results() != {1.5} or caught)
            edit("ops.py", "undefined", "2.5")
            until(lambda: results() == {2.5})
        assert len(caught) == 1, caught

        # From here on, the number of rows selects a kernel too.
        edit("ops.py", 'T.dynamic("rows")', 'T.const("rows")')
        edit("ops.py", "2.5", "3.5")
        until(lambda: results() == {3.5})
    """,
    )


@pytest.mark.slow
def test_a_kernel_follows_in_a_fork_and_across_daemons(own_workspace):
    own_workspace.use_light_compiler()
    own_workspace.write(
        "ops.py",
        """
        from tvm.script import tirx as T

        @T.prim_func(s_tir=True)
        def scale(x: T.Buffer((256,), "float32"), y: T.Buffer((256,), "float32")):
            y[0] = x[0] * T.float32(2.0)
        """,
    )
    run(
        own_workspace,
        """
        kernel, x = tld.load("ops.py", target="c", out_idx=1, live=True), torch.ones(256)
        if (child := os.fork()) == 0:
            edit("ops.py", "2.0", "3.0")
            until(lambda: kernel(x)[0] == 3)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        until(lambda: kernel(x)[0] == 3)

        subprocess.run([sys.executable, "-m", "tld", "stop"], check=True)
        edit("ops.py", "3.0", "2.0")
        until(lambda: kernel(x)[0] == 2)
    """,
    )


@pytest.mark.gpu
def test_a_kernel_switches_on_the_gpu_but_not_inside_a_graph(workspace):
    workspace.write("ops.py", IMPORTS + scale_kernel(factor=2.0))
    run(
        workspace,
        """
        kernel, x = tld.load("ops.py", live=True)(), torch.ones(256, device="cuda")
        assert kernel(x)[0] == 2
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            before = kernel(x)
            edit("ops.py", "2.0", "3.0")
            until(lambda: kernel._updates)
            after = kernel(x)
        assert kernel(x)[0] == 3
        graph.replay()
        assert before[0] == after[0] == 2
    """,
    )
