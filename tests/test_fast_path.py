"""NVRTC by default, and nvcc where it is asked for or needed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import IMPORTS, TLD, Workspace, scale_kernel


@pytest.fixture
def apart(tmp_path, module_home):
    """For odd toolchains, whose servers would crowd out those of the shared daemon."""
    workspace = Workspace.at(tmp_path / "apart", module_home)
    without_tvm = os.path.realpath(sys.executable)  # or `doctor` would import it for each
    workspace.write("tld.toml", f'python.tvm = "{without_tvm}"')
    return workspace


def compiler_used(workspace, *flags):
    resources = workspace.tld("inspect", "kernel.py", "--stage", "resources", *flags).stdout
    assert "registers:" in resources
    return resources.split()[-1]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_nvrtc_builds_each_architecture_and_uses_its_precompiled_header(workspace, target):
    for _ in range(2):
        workspace.write("kernel.py", IMPORTS + scale_kernel())
        assert compiler_used(workspace, "--target", target) == "nvrtc"
    assert "ignored its precompiled header" not in workspace.tld("logs", "-n", "10000").stdout


def test_the_setting_selects_nvcc(workspace):
    workspace.write("kernel.py", IMPORTS + scale_kernel())
    workspace.write("tld.toml", 'device-compiler = "nvcc"')
    assert compiler_used(workspace) == "nvcc"
    assert "off: the settings say" in workspace.tld("doctor").stdout


def test_a_flag_that_nvrtc_lacks_selects_nvcc_and_the_log_says_so(workspace):
    jit = 'compile_flags=["--expt-relaxed-constexpr"]'
    workspace.write("kernel.py", IMPORTS + scale_kernel(jit=jit))
    assert compiler_used(workspace) == "nvcc"
    assert "NVRTC lacks one of its flags" in workspace.tld("logs").stdout


def test_code_that_only_nvrtc_rejects_is_not_blamed(workspace):
    text = scale_kernel().replace("threads=128", "threads=128, prelude='#include <math.h>'")
    workspace.write("kernel.py", IMPORTS + text)
    assert compiler_used(workspace) == "nvcc"


def test_doctor_finds_the_fast_path_on(workspace):
    checks = {each["name"]: each for each in workspace.json("doctor")["checks"]}
    assert checks["fast path"]["detail"].startswith("on")
    assert checks["tilelang"]["status"] == "ok"


def test_a_missing_toolkit_is_the_toolchains_fault(apart):
    apart.write("kernel.py", IMPORTS + scale_kernel())
    env = {"CUDA_HOME": "/no/such/toolkit"}
    said = apart.tld("build", status=3, env=env).stderr
    assert said == "error: CUDA_HOME is /no/such/toolkit, which holds no CUDA headers\n"
    assert "fast path  off: CUDA_HOME is" in apart.tld("doctor", status=3, env=env).stdout
    apart.tld("check", env=env)
    apart.tld("build", "--target", "c", env=env)


def test_doctor_warns_of_a_tilelang_that_is_not_supported(apart):
    metadata = "Metadata-Version: 2.1\nName: tilelang\nVersion: 0.1.160\n"
    apart.write("site/tilelang-0.1.160.dist-info/METADATA", metadata)
    checks = apart.json("doctor", env={"PYTHONPATH": "site"})["checks"]
    (check,) = (each for each in checks if each["name"] == "tilelang")
    assert check["status"] == "warning"
    assert check["detail"].startswith("0.1.160 in ")
    assert check["detail"].endswith("is not supported; tld is tested with 0.1.16")


def doctor(workspace, env=None):
    report = workspace.json("doctor", env=env, status=None)
    return {each["name"]: each["detail"] for each in report["checks"]}


def place_of(workspace, tool):
    return Path(doctor(workspace)[tool].partition(" at ")[2])


@pytest.fixture
def without_nvrtc(workspace, tmp_path_factory):
    """The environment of a toolkit that claims a version for which no NVRTC is installed."""
    include = tmp_path_factory.getbasetemp() / "cuda-99" / "include"
    if not include.exists():
        shutil.copytree(place_of(workspace, "toolkit") / "include", include)
        header = include / "cuda_runtime_api.h"
        header.write_text(f"// #define CUDART_VERSION 99000\n{header.read_text()}")
    path = f"{place_of(workspace, 'nvcc').parent}:{os.environ['PATH']}"
    return {"CUDA_HOME": str(include.parent), "PATH": path}


@pytest.mark.parametrize("command", ["build", "watch"])
def test_a_toolkit_without_its_nvrtc_works_and_warns(apart, without_nvrtc, command):
    apart.write("kernel.py", IMPORTS + scale_kernel())

    with apart.start([*TLD, command], without_nvrtc, stderr=subprocess.STDOUT) as process:
        printed = ""
        for line in process.stdout:
            printed += line
            if line.startswith("watching:"):
                process.kill()

    assert "warning: the fast path is off, so compiles are slow: no NVRTC 99" in printed
    assert "1 built" in printed


def test_nvrtc_that_pip_installs_later_is_noticed(workspace, apart, without_nvrtc):
    (site := apart.root / "site").mkdir()
    env = without_nvrtc | {"PYTHONPATH": str(site)}
    assert doctor(apart, env)["fast path"].startswith("off")

    nvrtc, folder = place_of(workspace, "nvrtc"), site / "nvidia" / "cu13" / "lib"
    folder.mkdir(parents=True)
    for builtins in nvrtc.parent.glob("libnvrtc-builtins.so*"):
        (folder / builtins.name).symlink_to(builtins)
    (folder / "libnvrtc.so.99").symlink_to(nvrtc)

    assert doctor(apart, env)["fast path"].startswith("on")


def test_a_cxx_compiler_that_is_installed_later_is_noticed(apart):
    (programs := apart.root / "bin").mkdir()
    (programs / "sh").symlink_to(shutil.which("sh"))
    env = {"PATH": str(programs), "CXX": ""}
    assert doctor(apart, env)["c++"].startswith("no C++ compiler found")

    (programs / "g++").symlink_to(shutil.which("g++"))

    assert doctor(apart, env)["c++"].endswith(f" at {programs}/g++")
