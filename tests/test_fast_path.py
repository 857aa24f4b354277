"""NVRTC by default, and nvcc where it is asked for or needed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import EXAMPLES, IMPORTS, TLD, Workspace, light_kernel, scale_kernel
from scripted import INFO
from tld._cli.doctor import _compiler_check
from tld._protocol.requests import Examined


@pytest.fixture
def apart(tmp_path, module_home):
    """For odd toolchains, whose servers would crowd out those of the shared daemon."""
    workspace = Workspace.at(tmp_path / "apart", module_home)
    without_tilelang = os.path.realpath(sys.executable)  # or `doctor` would import it for each
    workspace.use_light_compiler(f'python.tilelang = "{without_tilelang}"')
    workspace.write("kernel.py", light_kernel())
    return workspace


def compiler_used(workspace, *flags):
    resources = workspace.here("inspect", "kernel.py", "--stage", "resources", *flags).stdout
    assert "registers:" in resources
    return resources.split()[-1]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_nvrtc_builds_each_architecture_and_uses_its_precompiled_header(workspace, target):
    for _ in range(2):
        workspace.write("kernel.py", IMPORTS + scale_kernel())
        assert compiler_used(workspace, "--target", target) == "nvrtc"
    assert "ignored its precompiled header" not in workspace.here("logs", "-n", "10000").stdout


def test_the_setting_selects_nvcc(workspace):
    workspace.write("kernel.py", IMPORTS + scale_kernel())
    workspace.write("tld.toml", 'device-compiler = "nvcc"')
    assert compiler_used(workspace) == "nvcc"
    assert "off: the settings say" in workspace.here("doctor").stdout


def test_a_flag_that_nvrtc_lacks_selects_nvcc_and_the_log_says_so(workspace):
    jit = 'compile_flags=["-Xcompiler=-Wall"]'
    workspace.write("kernel.py", IMPORTS + scale_kernel(jit=jit))
    assert compiler_used(workspace) == "nvcc"
    assert "NVRTC lacks one of its flags" in workspace.here("logs").stdout


def test_code_that_only_nvrtc_rejects_is_not_blamed(workspace):
    text = scale_kernel().replace("threads=128", "threads=128, prelude='#include <math.h>'")
    workspace.write("kernel.py", IMPORTS + text)
    assert compiler_used(workspace) == "nvcc"


def test_doctor_finds_the_fast_path_on(workspace):
    checks = {each["name"]: each for each in workspace.json("doctor")["checks"]}
    assert checks["fast path"]["detail"].startswith("on")
    assert checks["tilelang"]["status"] == "ok"


def test_a_missing_toolkit_is_the_toolchains_fault(apart):
    env = {"CUDA_HOME": "/no/such/toolkit"}
    said = apart.here("build", status=3, env=env).stderr
    assert said == "error: CUDA_HOME is /no/such/toolkit, which holds no CUDA headers\n"
    assert "fast path  off: CUDA_HOME is" in apart.here("doctor", status=3, env=env).stdout
    apart.here("check", env=env)
    shutil.copy(EXAMPLES / "tvmscript/layers.py", apart.root)
    apart.here("build", "layers.py:Layers.linear", "--target", "c", env=env)


@pytest.mark.parametrize(("version", "status"), [("0.1.16+cu130", "ok"), ("0.1.160", "warning")])
def test_doctor_warns_of_a_tilelang_that_is_not_supported(version, status):
    info = INFO._replace(version=version, tested_versions=["0.1.16"])
    check = _compiler_check(Examined("python", info, "c", None, "auto"))
    assert check.status == status
    assert check.detail.endswith("tld is tested with 0.1.16") == (status == "warning")


def test_a_tilelang_that_is_too_old_gets_one_message(apart):
    apart.write("site/tilelang/__init__.py", "__version__ = '0.1.8'")
    apart.write("site/tqdm.py", "class tqdm: pass")
    apart.write("old.py", IMPORTS + scale_kernel())
    said = apart.here("check", "old.py", env={"PYTHONPATH": "site"}, status=3).stderr
    assert said.startswith("error: TileLang 0.1.8 is too old; tld works with 0.1.12 ")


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
