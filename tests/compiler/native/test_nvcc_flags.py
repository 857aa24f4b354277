"""Flags, paths and architectures mean to tld what they mean to nvcc under stock."""

import struct
import subprocess
from pathlib import Path

import pytest

from harness import IMPORTS, light_kernel, scale_kernel
from tld import _device_compiler
from tld._protocol import targets
from toolchain import native_tools


def resolved(given=(), cwd="/", **environ):
    return _device_compiler.resolve(list(given), environ, cwd, [], lambda _: None)


@pytest.mark.parametrize(
    ("prepended", "kept"),
    [
        ("-Ofc=max", "-Ofc=max"),
        ("-Ofc max -O2", "-Ofc max"),
        ("-O 2 --optimize=1 -w", "-w"),
        ("-Xptxas -O1", "-Xptxas -O1"),
        ("-std=c++14 --std c++14 -w", "-w"),
        ("-arch sm_80 --gpu-architecture=sm_75 -w", "-w"),
    ],
)
def test_only_prepended_flags_that_stock_overrides_are_dropped(prepended, kept):
    assert resolved(NVCC_PREPEND_FLAGS=prepended).plain == kept.split()


def test_a_flag_for_another_tool_stays_with_its_option():
    flags = resolved(["-Xcompiler", "-Iown", "-w"])
    assert (flags.plain, flags.folders) == (["-Xcompiler", "-Iown", "-w"], [])


def test_commas_separate_folders_unless_they_are_part_of_a_name(tmp_path):
    (tmp_path / "a,b/c,d").mkdir(parents=True)
    folders = resolved(["-Ione,two", "-Ic,d"], f"{tmp_path}/a,b").folders
    assert folders == [f"{tmp_path}/a,b/{name}" for name in ("one", "two", "c,d")]


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("-DA", True),
        ("--undefine-macro A", True),
        ("-Xcompiler=-Wall,-DA", True),
        ("-Xcompiler -Wp,-UA", True),
        ("-Xcudafe=--define_macro=A", True),
        ("-O3 --use_fast_math -lineinfo -Xptxas -v --expt-relaxed-constexpr -Iinclude", False),
    ],
)
def test_which_flags_change_macros(flags, changes):
    assert resolved(flags.split()).change_macros() == changes


def test_a_prepended_flag_reaches_nvcc_and_not_the_cpus_compiler(workspace):
    workspace.use_light_compiler()
    workspace.write("kernel.py", light_kernel())

    def cubin(**env):
        return Path(workspace.json("build", env=env)["kernels"][0]["library"]).read_bytes()

    assert b"-Ofc max" not in cubin()
    assert b"-Ofc max" in cubin(NVCC_PREPEND_FLAGS="-Ofc max")
    workspace.write("kernel.py", IMPORTS + scale_kernel())
    workspace.here("build", "--target", "c", env={"NVCC_PREPEND_FLAGS": "-Ofc=max"})


def test_relative_paths_work_in_a_folder_with_commas_and_quotes(workspace):
    workspace.use_light_compiler()
    workspace.root = workspace.root / """it's a "b", c"""
    workspace.write("kernel.py", light_kernel("T.call_extern('float32', 'value')"))
    workspace.write("first.h", "#include <value.h>")
    workspace.write("include/value.h", "__device__ float value() { return 1234.5f; }")
    env = {"NVCC_APPEND_FLAGS": "-Iinclude -include first.h"}
    (kernel,) = workspace.json("build", "kernel.py", env=env)["kernels"]
    assert struct.pack("<f", 1234.5) in Path(kernel["library"]).read_bytes()

    workspace.write("include/value.h", "\nnonsense")
    (error, *_) = workspace.json("build", "kernel.py", env=env, status=1)["diagnostics"]
    assert (error["file"], error["line"]) == (str(workspace.root / "include/value.h"), 2)


def test_each_architecture_of_nvccs_is_a_target(tmp_path):
    nvcc = native_tools(tmp_path).nvcc
    listed = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    assert "sm_88" in listed
    assert [targets.canonical(name) for name in listed] == listed


def test_a_prepended_folder_comes_before_the_toolchains(workspace):
    workspace.write("first/tl_templates/cuda/reduce.h", "#error this is the user's")
    workspace.write("kernel.py", IMPORTS + scale_kernel())
    said = workspace.here("build", env={"NVCC_PREPEND_FLAGS": "-Ifirst"}, status=1).stdout
    assert "this is the user's" in said


def test_nvccs_variables_become_flags_as_stock_would_have_them():
    environ = {"NVCC_PREPEND_FLAGS": "-ccbin /conda/c++ -O2 -DA", "PTXAS_FLAGS": "-O1 -v"}
    flags = _device_compiler.resolve(["-DB"], environ, "/", [], lambda _: None)
    assert flags.plain == ["-DA", "-DB", "--ptxas-options=-O1", "--ptxas-options=-v"]
