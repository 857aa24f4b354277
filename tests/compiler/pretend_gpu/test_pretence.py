"""What rests on the pretend GPU is never served."""

import pytest

from harness import IMPORTS, scale_kernel
from plain_workers import kernel, value_of

HEAD = "import ctypes, io, os, pathlib, shutil, socket, subprocess, numpy, torch\n"


@pytest.mark.parametrize(
    "setup",
    [
        "FACTOR = torch.rand(4, device='cuda').sum().item()",
        "FACTOR = float(len(torch.ones(4).cuda().nonzero()))",
        "from helper import FACTOR",
        "try: FACTOR = float(subprocess.check_output(['echo', '2']))\nexcept OSError: FACTOR = 1.0",
    ],
)
def test_only_the_kernel_that_pretence_reaches_is_unservable(plain, setup):
    plain.write("helper.py", "import torch\nFACTOR = torch.rand(1, device='cuda').item()")
    plain.write("k.py", HEAD + setup + kernel("FACTOR") + kernel("2", name="sound"))
    results = [plain.elaborate(name=name) for name in ("scale", "sound")]
    assert all(result.unit and not result.findings for result in results)
    assert [bool(result.unservable) for result in results] == [True, False]


def test_tir_that_rests_on_pretence_is_checked_and_never_served(workspace):
    setup = "FACTOR = torch.rand(4, device='cuda').sum().item()"
    workspace.write(
        "k.py", IMPORTS + HEAD + setup + scale_kernel(factor="FACTOR") + scale_kernel("sound")
    )
    assert workspace.json("check", "k.py")["diagnostics"] == []

    report = workspace.json("build", "k.py", "--target", "c", status=1)

    assert [bool(each["library"]) for each in report["kernels"]] == [False, True]
    assert [(each["kernel"], each["code"]) for each in report["diagnostics"]] == [
        ("scale", "pretence")
    ]


def test_the_shape_of_a_gpu_tensor_is_no_pretence(plain):
    result = plain.elaborate(
        HEAD + "TABLE = torch.ones(1 << 30, device='cuda')" + kernel("TABLE.numel()")
    )
    assert (value_of(result), result.unservable) == (1 << 30, "")


@pytest.mark.parametrize(
    ("x", "mismatch"),
    [
        ("torch.ones(8, device='cuda')", ""),
        ("torch.ones(8, device='cuda').half()", "`x` must have dtype torch.float32"),
        ("torch.ones(8, 2, device='cuda')", "`x` must have shape (n,), not (8, 2)"),
        ("torch.ones(16, device='cuda')[::2]", "`x` must be contiguous"),
    ],
)
def test_a_launch_that_would_fail_on_a_gpu_is_pretence(plain, x, mismatch):
    """A real run would take the `except` branch."""
    setup = f"try: N = len(T.launch({x}))\nexcept (TypeError, ValueError): N = 0"
    result = plain.elaborate(HEAD + kernel("N") + setup)
    assert value_of(result) == 8
    assert mismatch in result.unservable and bool(result.unservable) == bool(mismatch)


def test_a_kernel_that_only_a_rehearsal_can_make_is_not_built(workspace):
    driver = "if __name__ == '__main__':\n    FACTOR = 2.0\n    scale()"
    workspace.write("k.py", IMPORTS + HEAD + scale_kernel(factor="FACTOR") + driver)
    report = workspace.json("build", "k.py", "--target", "c")
    assert [(each["library"], bool(each["key"])) for each in report["kernels"]] == [(None, True)]
    assert [(each["severity"], each["code"]) for each in report["diagnostics"]] == [
        ("info", "pretence")
    ]


DYNAMIC = """
@tilelang.jit(out_idx=[-1])
def widen():
    n, stride = T.dynamic("n"), T.dynamic("stride")

    @T.prim_func
    def main(
        x: T.StridedTensor((n,), (stride,), "bfloat16"),
        extra: T.int32,
        y: T.Tensor((T.ceildiv(n, 2) + 3, T.max(n, 4)), "float16"),
    ):
        with T.Kernel(1, threads=1):
            y[0, 0] = x[0]

    return main

y = widen()(torch.ones(14, dtype=torch.bfloat16, device="cuda")[::2], 3)
assert (y.shape, y.dtype) == ((7, 7), torch.float16)
"""


def test_the_shape_of_a_launchs_output_is_no_pretence(workspace):
    workspace.write("tld.toml", 'rehearse = false\ntarget = "c"')
    workspace.write("k.py", IMPORTS + HEAD + DYNAMIC + scale_kernel(factor="y.shape[0] / 3.5"))
    assert workspace.json("build", "k.py:scale")["kernels"][0]["library"]
