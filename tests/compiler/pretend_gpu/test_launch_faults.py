"""A rehearsal reports the launches that would fail on a GPU, and no others."""

import textwrap

import pytest

from harness import IMPORTS, line_of, scale_kernel
from plain_workers import kernel

HEAD = f"""
import contextlib, torch
{kernel("n", "n")}
scale(8)
launch = T.checked_launch
x = torch.ones(8, device="cuda")
"""


def faults_of(plain, driver):
    """Returns the code, the message and the line's text of each fault."""
    text = HEAD + textwrap.dedent(driver)
    found, _ = plain.rehearse(text)
    faults = [fault for call in found for fault in call.marks.faults]
    lines = text.split("\n")
    own = [
        next(
            at
            for at in (one.position, *(site.position for site in one.related))
            if "k.py" in at.file
        )
        for one in faults
    ]
    return [
        (one.code, one.message, lines[at.line - 1].strip())
        for one, at in zip(faults, own, strict=True)
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("launch(x)", "takes 2 inputs (x, y), not 1"),
        ("launch(x, x.half())", "`y` must have dtype torch.float32, not torch.float16"),
        ("launch(x, x[:5])", "`y` must have shape (n,) with n=8 as in `x`, not (5,)"),
        ("launch(x, torch.ones(16, device='cuda')[::2])", "`y` must be contiguous"),
        ("launch(x, torch.ones(8))", "`y` must be on a cuda device, not cpu"),
        ("launch(x, 3)", "`y` must be a tensor, not int"),
        ("launch(x, T.launch(x).half())", "`y` must have dtype"),
        ("launch(x, x[: int(torch.tensor([2, 3]).sum())])", "not (5,)"),
        ("launch(x, x.half()) if T.launch(x).max().item() else 0", "`y` must have dtype"),
    ],
)
def test_a_wrong_argument_is_an_error_on_the_line_of_the_call(plain, call, message):
    ((code, text, line),) = faults_of(plain, f"for _ in range(2):\n    {call}")
    assert (code, line) == ("launch-arguments", call)
    assert message in text


@pytest.mark.parametrize(
    "driver",
    [
        "launch(x, x)",
        "launch(x, None)",
        "launch(x, torch.ones(8).cuda())",
        "launch(x, torch.ones(8).to(x.device))",
        "launch(x, torch.ones(8).to(x))",
        "launch(x, torch.ones(8).type_as(x))",
        "launch(x, torch.nn.LayerNorm(8).cuda().weight)",
        "launch(x, torch.nn.LayerNorm(8).half().to('cuda', torch.float32).weight)",
        "y = torch.ones(8)\nlaunch(x, y if y.is_cuda else y.cuda())",
        "with torch.device('cuda'):\n    launch(x, torch.ones(8))",
        "torch.set_default_device('cuda')\nlaunch(x, torch.ones(8))",
        # The tensor is made up.
        "from absent import y\nlaunch(x, y)",
        "from absent import cast\ny = x.half()\ny = 1 / 0 + y\nlaunch(x, y)",
        "launch(x, x[: int(T.launch(x).int().sum())])",
        "launch(x[:3], x[T.launch(x) > 0])",
        "with torch.autocast('cuda'):\n    y = x.half() * 2\nlaunch(x, y)",
        # The error is expected.
        "try:\n    launch(x)\nexcept TypeError:\n    pass",
        "import pytest\nwith pytest.raises(TypeError):\n    launch(x)",
        "import unittest\nunittest.TestCase().assertRaises(TypeError, launch, x)",
    ],
)
def test_a_launch_that_is_sound_or_in_doubt_is_not_blamed(plain, driver):
    assert faults_of(plain, driver) == []


def test_a_test_may_expect_the_error(plain):
    driver = """
    import pytest
    @pytest.mark.parametrize("expected", [pytest.raises(TypeError)])
    def test_expected(expected):
        with expected:
            launch(x)
    @pytest.mark.xfail
    def test_known():
        launch(x, x, x)
    def test_wrong():
        scale(16)
        launch(x, x.half())
    """
    assert [line for _, _, line in faults_of(plain, driver)] == ["launch(x, x.half())"]


@pytest.mark.parametrize(
    ("setup", "warns"),
    [
        ("y = torch.empty(8, device='cuda')", True),
        ("y = torch.empty_like(x).view(2, 4).flatten()", True),
        ("x = torch.ones(1 << 20).cuda(); y = x.new_empty(1 << 20)", True),
        ("y = torch.zeros_like(x)", False),
        ("y = torch.empty_like(x).zero_()", False),
        ("y = torch.empty_like(x); y.view(2, 4)[:] = 0", False),
        ("y = torch.empty_like(x); launch(x, y)", False),
        ("y = torch.empty_like(x); torch.add(x, 1, out=y)", False),
        ("import absent\ny = torch.empty_like(x)\nabsent.clear(y)", False),
        ("x = y = torch.empty_like(x)", False),
    ],
)
def test_an_atomic_add_needs_an_initialized_tensor(plain, setup, warns):
    faults = faults_of(plain, f"{setup}\nlaunch(x, y, accumulated=['y'])")
    assert [code for code, _, _ in faults] == (["uninitialized"] if warns else [])


@pytest.mark.parametrize(
    ("returned", "count"),
    [("dy", 1), ("dy, None", 0), ("dy, None, None", 0), ("dy, None, dy", 3), ("1 / 0", 0)],
)
def test_a_backward_returns_a_gradient_for_each_argument(plain, returned, count):
    driver = f"""
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            return T.launch(x)
        @staticmethod
        def backward(ctx, dy):
            return {returned}
    Scale.apply(x.requires_grad_(), 2).sum().backward()
    """
    faults = faults_of(plain, driver)
    expected = [("gradient-count", f"return {returned}")] if count else []
    assert [(code, line) for code, _, line in faults] == expected
    assert all(f"returns {count} gradient" in message for _, message, _ in faults)


TOTAL = """
@tilelang.jit
def total(n):
    @T.prim_func
    def main(x: T.Tensor((n,)), mask: T.Tensor((n,), "bool"), out: T.Tensor((1,))):
        with T.Kernel(n // 128, threads=128) as block:
            for i in T.Parallel(128):
                if mask[block * 128 + i]:
                    T.atomic_add(out[0], x[block * 128 + i])
    return main

if __name__ == "__main__":
    x = torch.ones(256, device="cuda")
    total(256)(x, x.to(torch.uint8), torch.zeros(1, device="cuda"))
    total(256)(x, x > 0, torch.empty(1, device="cuda"))
    total(256)(x, x > 0, torch.zeros(1))
    tilelang.compile(total.get_tir(256), execution_backend="cython")(x.data_ptr(), 0, 0)
"""


def located(report):
    return [(one["code"], one["line"], one["severity"]) for one in report["diagnostics"]]


def test_a_check_fails_on_a_wrong_launch_and_a_build_does_not(workspace):
    path = workspace.write("k.py", IMPORTS + "import torch\n# tld: n=256" + TOTAL)
    assert located(workspace.json("check", "k.py", "--target", "sm_90a", status=1)) == [
        ("uninitialized", line_of(path, "torch.empty"), "warning"),
        ("launch-arguments", line_of(path, "torch.zeros(1))"), "error"),
    ]
    assert workspace.json("build", "k.py", "--target", "c")["diagnostics"] == []


def test_an_edit_of_a_kernels_parameters_is_checked_against_its_launches(workspace):
    workspace.write("k.py", IMPORTS + scale_kernel(factor=2.0, parameters="n"))
    driver = "import torch, k\ndef test_scale():\n    k.scale(256)(torch.ones(256).cuda())"
    workspace.write("test_k.py", driver)

    def check(status):
        before = workspace.counters().get("rehearsals", 0)
        report = workspace.json("check", "k.py", status=status)
        return located(report), workspace.counters()["rehearsals"] - before

    assert check(0) == ([], 1)
    workspace.edit("k.py", "2.0", "3.0")
    assert check(0) == ([], 0)
    sound = (workspace.root / "k.py").read_text()
    workspace.write("k.py", sound.replace("float32", "float16"))
    assert check(1) == ([("launch-arguments", 3, "error")], 1)
    workspace.write("k.py", sound)
    assert check(0) == ([], 1)
