"""The client copes with ROCm, an old torch and an old CUDA driver."""

import sys
from types import SimpleNamespace

import pytest

from harness import IMPORTS, scale_kernel


@pytest.mark.parametrize(("hip", "shared"), [("6.2", None), (None, 227 << 10)])
def test_rocm_and_an_older_torch_are_no_obstacle(monkeypatch, hip, shared):
    from tld._client import driver

    gpu = SimpleNamespace(name="G", major=9, minor=0, multi_processor_count=8, total_memory=1)
    cuda = SimpleNamespace(
        is_available=lambda: True, current_device=lambda: 0, get_device_properties=lambda _: gpu
    )
    torch = SimpleNamespace(version=SimpleNamespace(hip=hip), cuda=cuda)
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert getattr(driver.current_gpu(), "shared_per_block", None) == shared


def test_code_that_is_too_new_for_the_driver_is_refused_with_the_fix(workspace):
    workspace.write("driver.c", "int cuDriverGetVersion(int *version) { *version = 12080; }")
    workspace.run(["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", "driver.so", "driver.c"])
    workspace.write("k.py", IMPORTS + scale_kernel())
    program = "import ctypes, tld; ctypes.CDLL('./driver.so'); tld.load('k.py', target='sm_90a')()"
    said = workspace.python_with("torch", program, status=1).stderr
    assert "CUDA 13 needs driver 580, and this one supports CUDA 12.8" in said
