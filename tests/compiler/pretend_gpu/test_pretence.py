"""What rests on the pretend GPU is never served."""

import pytest

from harness import IMPORTS, scale_kernel

HEAD = IMPORTS + "import ctypes, io, os, pathlib, shutil, socket, subprocess, numpy, torch\n"


@pytest.mark.parametrize(
    "setup",
    [
        "FACTOR = torch.rand(4, device='cuda').sum().item()",
        "FACTOR = float(len(torch.ones(4).cuda().nonzero()))",
        "from helper import FACTOR",
        "try: FACTOR = float(subprocess.check_output(['echo', '2']))\nexcept OSError: FACTOR = 1.0",
    ],
)
def test_tir_that_rests_on_pretence_is_checked_and_never_served(workspace, setup):
    workspace.write("helper.py", "import torch\nFACTOR = torch.rand(1, device='cuda').item()")
    workspace.write("k.py", HEAD + setup + scale_kernel(factor="FACTOR") + scale_kernel("sound"))
    assert workspace.json("check", "k.py")["diagnostics"] == []

    report = workspace.json("build", "k.py", "--target", "c", status=1)

    assert [bool(each["library"]) for each in report["kernels"]] == [False, True]
    assert [(each["kernel"], each["code"]) for each in report["diagnostics"]] == [
        ("scale", "pretence")
    ]


def test_the_shape_of_a_gpu_tensor_is_no_pretence(workspace):
    setup = "TABLE = torch.ones(1 << 30, device='cuda')\nFACTOR = float(TABLE.numel())"
    workspace.write("k.py", HEAD + setup + scale_kernel(factor="FACTOR"))
    assert workspace.json("build", "k.py", "--target", "c")["kernels"][0]["library"]


def test_a_kernel_that_only_a_rehearsal_can_make_is_not_built(workspace):
    driver = "if __name__ == '__main__':\n    FACTOR = 2.0\n    scale()"
    workspace.write("k.py", HEAD + scale_kernel(factor="FACTOR") + driver)
    report = workspace.json("build", "k.py", "--target", "c")
    assert [(each["library"], bool(each["key"])) for each in report["kernels"]] == [(None, True)]
    assert [(each["severity"], each["code"]) for each in report["diagnostics"]] == [
        ("info", "pretence")
    ]
