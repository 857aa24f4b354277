"""`tld.load` gives kernels that run. Here they run on the CPU."""

import dataclasses
import sys
import types

import pytest
import torch

import tld
from harness import EAGER, IMPORTS, LOOP, line_of, scale_kernel

KERNELS = """
import dataclasses
import tilelang
import tilelang.language as T

length = T.dynamic("length")


@T.prim_func
def bare(x: T.Tensor((length,), "float32"), y: T.Tensor((length,), "float32")):
    with T.Kernel(T.ceildiv(length, 32), threads=32) as block:
        for i in T.Parallel(32):
            y[block * 32 + i] = T.exp(x[block * 32 + i])


@dataclasses.dataclass(frozen=True)
class Shape:
    rows: int
    cols: int


def factory(shape, dtype):
    @T.prim_func
    def main(
        x: T.Tensor((shape.rows, shape.cols), dtype),
        twice: T.Tensor((shape.rows, shape.cols), dtype),
        flipped: T.Tensor((shape.cols, shape.rows), dtype),
    ):
        with T.Kernel(shape.rows, threads=1) as row:
            for col in T.serial(shape.cols):
                twice[row, col] = x[row, col] * 2
                flipped[col, row] = x[row, col]

    return main
"""


@pytest.fixture
def load(workspace, monkeypatch):
    workspace.write("kernels.py", KERNELS + EAGER)
    workspace.write("lazy.py", IMPORTS + scale_kernel(factor=3))
    monkeypatch.setenv("TLD_HOME", str(workspace.home))
    monkeypatch.chdir(workspace.root)
    return lambda address, **options: tld.load(address, target="c", **options)


def test_a_lazy_kernel_is_returned_by_a_call_or_by_compile(load, workspace):
    scale, x = load("lazy.py"), torch.randn(300)
    kernel = scale.compile(n=300)
    assert torch.equal(kernel(x), x * 3)
    assert scale(300).key == kernel.key
    assert scale(300) is scale(300)
    flags = ("--target", "c", "--arg", "n=300")
    assert kernel.key == workspace.json("build", "lazy.py", *flags)["kernels"][0]["key"]
    assert kernel.get_kernel_source() == workspace.here("inspect", "lazy.py", *flags).stdout


def test_a_bare_prim_func_takes_every_parameter_at_any_length(load):
    bare = load("kernels.py:bare")
    for length in (1, 100):
        x, y = torch.randn(length), torch.empty(length)
        assert bare(x, y) is None
        torch.testing.assert_close(y, x.exp())


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16])
def test_a_factory_takes_dataclasses_and_dtypes_and_returns_several_outputs(
    load, monkeypatch, dtype
):
    monkeypatch.setitem(sys.modules, "kernels", types.ModuleType("kernels"))
    shape = dataclasses.make_dataclass("Shape", ["rows", "cols"])
    shape.__module__, sys.modules["kernels"].Shape = "kernels", shape
    x = torch.arange(6, dtype=dtype).reshape(2, 3)

    twice, flipped = load("kernels:factory", out_idx=[1, 2])(shape(2, 3), dtype)(x)

    assert torch.equal(twice, x * 2)
    assert torch.equal(flipped, x.T)


def test_an_eager_kernel_is_built_for_each_constant_but_not_each_dynamic_extent(load, workspace):
    eager = load("kernels.py:eager")
    eager(torch.ones(1, 4), 1.0)
    before = workspace.counters()
    for rows in (2, 5):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(eager(x, factor=rows), x * rows)
    assert workspace.counters() == before
    x = torch.randn(2, 7)
    torch.testing.assert_close(eager(x, 2.0, offset=1), x * 2 + 1)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ((), r"takes 2 inputs \(x, y\), not 0"),
        (
            (torch.zeros(4).half(), torch.zeros(4)),
            "`x` must have dtype torch.float32, not torch.float16",
        ),
        (
            (torch.zeros(4), torch.zeros(5)),
            r"`y` must have shape \(length,\) with length=4 as in `x`",
        ),
        ((torch.zeros(2, 2), torch.zeros(4)), r"`x` must have shape \(length,\), not \(2, 2\)"),
        (([1.0], torch.zeros(1)), "`x` must be a tensor, not list"),
    ],
)
def test_a_wrong_input_is_named(load, inputs, words):
    with pytest.raises((TypeError, ValueError), match=words):
        load("kernels.py:bare")(*inputs)


def test_a_broken_kernel_raises_with_its_diagnostics(load, workspace):
    workspace.edit("lazy.py", LOOP, "T.Parallelish")
    with pytest.raises(tld.CompileError, match="Parallelish") as raised:
        load("lazy.py").compile()
    (diagnostic,) = raised.value.diagnostics
    assert (diagnostic["line"], diagnostic["severity"]) == (
        line_of("lazy.py", "Parallelish"),
        "error",
    )


def test_an_argument_that_cannot_travel_is_refused(load):
    with pytest.raises(TypeError, match="cannot be imported"):
        load("lazy.py").compile(lambda: 1)


def test_importing_tld_loads_nothing_else(workspace):
    code = "import sys; known = set(sys.modules); import tld; print(*set(sys.modules) - known)"
    assert workspace.python(code).stdout.split() == ["tld"]


def test_tilelang_still_works_in_a_process_that_has_loaded_kernels(workspace):
    workspace.write("lazy.py", IMPORTS + scale_kernel(factor=3))
    workspace.python_with(
        "torch",
        """
        import sys, torch, tld
        kernel, x = tld.load("lazy.py", target="c")(), torch.ones(256)
        assert "ml_dtypes" not in sys.modules
        import ml_dtypes, numpy, tilelang, lazy
        narrow = numpy.ones(2, ml_dtypes.bfloat16)
        assert (tilelang.tvm.runtime.empty((2,), "bfloat16").copyfrom(narrow).numpy() == 1).all()
        with tilelang.tvm.target.Target("c") as target:
            assert "main_kernel" in tilelang.lower(lazy.scale.get_tir(), target).kernel_source
        assert torch.equal(kernel(x), x * 3)
    """,
    )


def test_a_store_through_a_view_of_another_type_is_seen(load, workspace):
    """With strict aliasing, the last load would still give what the first store wrote."""
    workspace.write(
        "views.py",
        IMPORTS
        + """
@T.prim_func
def views(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "float32")):
    with T.Kernel(1):
        bits = T.view(x, dtype="int32")
        x[0] = 1.0
        bits[0] = 0x40000000
        y[0] = x[0]
""",
    )
    x, y = torch.zeros(2, 4)
    load("views.py")(x, y)
    assert y[0] == 2
