"""nvcc compiles on cut headers, unless whole nvcc or NVRTC is asked for or needed."""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from harness import EXAMPLES, IMPORTS, Workspace, light_kernel, scale_kernel, wait_until
from scripted import INFO
from tld._cli.doctor import _compiler_check
from tld._protocol.requests import ToolchainReport
from tld_compiler.native.cutting import header_cache

PENDING = "nvcc on cut headers, not yet verified against stock's build"
VERIFIED = "nvcc on cut headers, verified against stock's build"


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
    return resources.partition("compiled by:")[2].partition("\n")[0].strip()


@pytest.mark.parametrize(
    ("example", "target"),
    [("rms_norm.py", "sm_80"), ("flash_attention.py", "sm_90a"), ("gemm.py", "sm_100a")],
)
def test_cut_headers_give_the_code_of_whole_nvcc(workspace, example, target):
    shutil.copy(EXAMPLES / example, workspace.root / "kernel.py")
    shutil.copy(EXAMPLES / "row_macros.py", workspace.root)
    workspace.here("build", "kernel.py", "--target", target)
    workspace.here("cache", "export", "all.tar", "kernel.py", "--target", target)

    assert compiler_used(workspace, "--target", target) == VERIFIED


def test_an_edit_whose_compile_has_a_head_start_gives_the_code_of_whole_nvcc(apart):
    def head_starts():
        return apart.here("logs").stdout.count("cicc read its headers during the lowering")

    def edit_has_a_head_start():
        before = head_starts()
        apart.write("kernel.py", light_kernel())
        apart.here("build")
        return head_starts() > before

    apart.edit("tld.toml", "python.tvm", "jobs = 2\npython.tvm")
    wait_until(edit_has_a_head_start, "a worker stands ready for an edit")
    apart.here("cache", "export", "all.tar")
    assert compiler_used(apart) == VERIFIED


@pytest.mark.slow
def test_a_bad_cut_is_caught_before_its_library_leaves_the_machine(own_workspace):
    workspace = own_workspace
    workspace.use_light_compiler()
    workspace.write("kernel.py", light_kernel("1) * T.Cast('float32', tx"))
    workspace.here("build")
    (cut,) = workspace.home.glob("**/cuts/*")
    header_cache._write(cut, header_cache._read(cut) + "#define threadIdx blockIdx\n")
    workspace.edit("kernel.py", "float32(1)", "float32(3)")
    (kernel,) = workspace.json("build")["kernels"]
    wrong = Path(kernel["library"]).read_bytes()

    workspace.here("cache", "export", "all.tar")

    with tarfile.open(workspace.root / "all.tar") as archive:
        exported = archive.extractfile(f"library/{kernel['key']}").read()
    assert exported == Path(kernel["library"]).read_bytes() != wrong
    assert compiler_used(workspace).startswith("nvcc, in place of a fast build")
    assert "`fill` for sm_90a is replaced" in workspace.json("status")["failures"][0]
    workspace.edit("kernel.py", "float32(3)", "float32(5)")
    assert compiler_used(workspace) == "nvcc"


@pytest.mark.slow
def test_the_index_of_headers_outlives_the_daemon_and_an_idle_one_verifies(own_workspace):
    workspace = own_workspace
    workspace.use_light_compiler()
    workspace.write("kernel.py", light_kernel())
    workspace.here("build")
    (index,) = workspace.home.glob("**/indexes/*/index")
    made = index.stat().st_mtime_ns
    workspace.stop()

    workspace.write("kernel.py", light_kernel())
    assert compiler_used(workspace) == PENDING
    assert index.stat().st_mtime_ns == made

    wait_until(lambda: not any(workspace.home.glob("store/v1/unverified/*")), "all is verified")
    assert workspace.json("status")["counters"]["verifications"]
    assert compiler_used(workspace) == VERIFIED


def test_the_setting_selects_nvrtc_and_doctor_says_that_its_code_differs(apart):
    apart.edit("tld.toml", "python.tvm", 'device-compiler = "nvrtc"\npython.tvm')
    assert compiler_used(apart) == "nvrtc"
    assert "whose code differs from stock's" in apart.here("doctor", status=None).stdout


def test_the_setting_selects_nvcc(workspace):
    workspace.write("kernel.py", IMPORTS + scale_kernel())
    workspace.write("tld.toml", 'device-compiler = "nvcc"')
    assert compiler_used(workspace) == "nvcc"
    assert "off: the settings say" in workspace.here("doctor").stdout


def test_a_check_takes_the_fast_path_with_a_prelude_and_a_header_of_the_users(workspace):
    workspace.write("include/twice.h", "#include <math.h>\n#define TWICE(x) ((x) * 2)\n")
    text = scale_kernel(jit='compile_flags=["-Iinclude", "-Xcompiler=-Wall"]')
    text = text.replace("threads=128", "threads=128, prelude='#include <twice.h>'")
    workspace.write("kernel.py", IMPORTS + text)
    assert compiler_used(workspace).startswith("nvcc on cut headers")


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
    check = _compiler_check(ToolchainReport("python", info, "c", None, "auto"))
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


def toolkit_like(workspace, home):
    """One with the real toolkit's headers and libraries, and an empty `bin`."""
    real = place_of(workspace, "toolkit")
    (home / "bin").mkdir(parents=True)
    (home / "include").symlink_to(real / "include")
    (home / "lib").symlink_to(place_of(workspace, "nvrtc").parent)
    for program in ("sh", "g++", "gcc", "as", "ld"):
        (home / "bin" / program).symlink_to(shutil.which(program))
    return {"CUDA_HOME": str(home), "PATH": str(home / "bin")}


def test_without_nvcc_nvrtc_builds_and_says_so_until_nvcc_is_installed(workspace, apart):
    env = toolkit_like(workspace, apart.root / "cuda")
    said = apart.here("build", env=env).stderr
    assert "NVRTC builds the kernels, and its code differs from stock's" in said

    nvcc = apart.write("cuda/bin/nvcc", f'#!/bin/sh\nexec {place_of(workspace, "nvcc")} "$@"\n')
    nvcc.chmod(0o755)

    assert doctor(apart, env)["fast path"].startswith("on")


def test_an_nvcc_that_is_not_tested_gets_whole_headers(workspace, apart):
    env = toolkit_like(workspace, apart.root / "cuda")
    script = f"""#!/bin/sh
    [ "$1" = --version ] && echo V99.1.0 && exit
    exec {place_of(workspace, "nvcc")} "$@"
    """
    apart.write("cuda/bin/nvcc", script).chmod(0o755)

    assert doctor(apart, env)["fast path"] == "off: tld has not been tested with nvcc 99.1.0"
    assert "1 built" in apart.here("build", env=env).stdout


def test_a_cxx_compiler_that_is_installed_later_is_noticed(apart):
    (programs := apart.root / "bin").mkdir()
    (programs / "sh").symlink_to(shutil.which("sh"))
    env = {"PATH": str(programs), "CXX": ""}
    assert doctor(apart, env)["c++"].startswith("no C++ compiler found")

    (programs / "g++").symlink_to(shutil.which("g++"))

    assert doctor(apart, env)["c++"].endswith(f" at {programs}/g++")
