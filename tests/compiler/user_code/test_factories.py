"""A factory that compiles its kernel itself is checked and served."""

import pytest

import tld
from harness import IMPORTS

FACTORY = """
def fill(value):
    @T.prim_func
    def main(y: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            y[0] = value

    return main


# tld: value=3.0
def make(value):
    {before}

    @T.prim_func
    def main(y: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            y[0] = value

    {after}
"""
HELPER = "tilelang.compile(fill(100.0), out_idx=[0])()"
COMPILE = "kernel = tilelang.compile(main, out_idx=[0]); "


@pytest.fixture
def load(workspace, monkeypatch):
    monkeypatch.setenv("TLD_HOME", str(workspace.home))

    def load(before, after):
        path = workspace.write("k.py", IMPORTS + FACTORY.format(before=before, after=after))
        return tld.load(f"{path}:make", target="c", out_idx=[0])

    return load


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (HELPER, "return main"),
        (HELPER, COMPILE + "return kernel"),
        ("pass", COMPILE + "print(kernel.get_kernel_source(), kernel()); return kernel"),
    ],
)
def test_the_kernel_is_the_one_that_is_returned(load, workspace, before, after):
    kernel = load(before, after)(3.0)
    assert kernel()[0] == 3
    built = workspace.here("inspect", "k.py:make", "--target", "c").stdout
    assert "3.000000e+00" in built


@pytest.mark.parametrize(
    "after", [COMPILE + "return lambda: kernel() * 2", COMPILE + "assert kernel()[0] == 3"]
)
def test_a_function_that_does_more_is_built_and_not_loaded(load, workspace, after):
    with pytest.raises(tld.CompileError, match="compiles a kernel and returns something else"):
        load(HELPER, after)(3.0)
    assert "3.000000e+00" in workspace.here("inspect", "k.py:make", "--target", "c").stdout
    assert workspace.json("build", "k.py:make", "--target", "c")["kernels"][0]["library"]


def test_a_choice_among_kernels_by_made_up_times_is_refused(load):
    other = "other = tilelang.compile(fill(100.0), out_idx=[0])"
    choice = "return min(kernel, other, key=lambda each: each.get_profiler().do_bench())"
    with pytest.raises(tld.CompileError, match="it times work"):
        load(other, COMPILE + choice)(3.0)
