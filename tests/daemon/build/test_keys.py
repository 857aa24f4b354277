"""A key differs for every input, and for nothing else."""

import shutil

import pytest

from harness import IMPORTS, Workspace, scale_kernel

HEAD = """
import json, os, torch
from helper import SHIFT
SCALE = 2
from_file = json.load(open("data.json")) if os.path.exists("data.json") else 0
try:
    from optional import EXTRA
except ImportError:
    EXTRA = 0
"""
FACTOR = (
    "(SCALE + SHIFT + EXTRA + from_file + int(os.environ.get('KNOB', 0))"
    " + torch.cuda.get_device_properties(0).multi_processor_count)"
)
CONFIGS = '{"tl.enable_fast_math": True, "tl.disable_warp_specialized": True}'
JIT = f'out_idx=[-1], pass_configs={CONFIGS}, compile_flags=["-Iinclude"]'
KERNEL = scale_kernel(factor=FACTOR, jit=JIT).replace(
    "128) as", """128, prelude='#include "own.h"') as"""
)


@pytest.fixture
def project(workspace):
    workspace.write("kernel.py", IMPORTS + HEAD + KERNEL)
    workspace.write("helper.py", "SHIFT = 1")
    workspace.write("include/own.h", "// one")
    return workspace


def key_of(workspace, *flags, env=None):
    (kernel,) = workspace.json("check", "kernel.py", *flags, env=env)["kernels"]
    assert len(kernel["key"]) == 64
    return kernel["key"]


def edit(*change):
    return lambda workspace: workspace.edit("kernel.py", *change)


def write(*file):
    return lambda workspace: workspace.write(*file)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(edit("= x[", "= -x["), id="statement"),
        pytest.param(edit("SCALE = 2", "SCALE = 3"), id="global"),
        pytest.param(edit("n=256", "n=384"), id="default"),
        pytest.param(edit("out_idx=[-1], ", ""), id="out_idx"),
        pytest.param(edit('math": True', 'math": False'), id="pass config"),
        pytest.param(edit('"-Iinclude"', '"-Iinclude", "-DX"'), id="compile flag"),
        pytest.param(
            edit("out_idx", 'target={"kind": "cuda", "arch": "sm_80"}, out_idx'), id="own target"
        ),
        pytest.param(write("helper.py", "SHIFT = 2"), id="imported module"),
        pytest.param(write("helper/__init__.py", "SHIFT = 5"), id="package that hides a module"),
        pytest.param(write("optional.py", "EXTRA = 1"), id="module that was missing"),
        pytest.param(write("data.json", "1"), id="data file that was missing"),
        pytest.param(write("include/own.h", "// two"), id="header"),
        pytest.param(write("tld.toml", 'device-compiler = "nvcc"'), id="device compiler"),
        pytest.param(write("tld.toml", "device = { sm-count = 7 }"), id="device fact"),
        pytest.param(write("tld.toml", 'target = "sm_100a"'), id="target in the settings"),
    ],
)
def test_the_key_differs_after_a_change_to(project, change):
    before = key_of(project)
    change(project)
    assert key_of(project) != before


def test_the_key_follows_a_data_file(project):
    project.write("data.json", "1")
    before = key_of(project)
    project.write("data.json", "2")
    assert key_of(project) != before


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--arg", "n=512"], {}),
        (["--target", "sm_80"], {}),
        (["--pass-config", "tl.disable_wgmma=true"], {}),
        ([], {"KNOB": "1"}),
        ([], {"TLD_TARGET": "sm_89"}),
        ([], {"NVCC_APPEND_FLAGS": "-DX"}),
        ([], {"NVCC_PREPEND_FLAGS": "-DX"}),
        pytest.param([], {"TILELANG_EMIT_LINE_DIRECTIVES": "1"}, marks=pytest.mark.newest),
    ],
    ids=str,
)
def test_the_key_differs_with(project, flags, env):
    assert key_of(project, *flags, env=env) != key_of(project)


def test_the_key_follows_a_header_found_through_cpath(project):
    project.edit("kernel.py", '["-Iinclude"]', "[]")
    before = key_of(project, env={"CPATH": "include"})
    project.write("include/own.h", "// two")
    assert key_of(project, env={"CPATH": "include"}) != before


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(edit("import json", "# a comment\n\nimport json"), id="comment"),
        pytest.param(edit("SCALE = 2", "SCALE = 1 + 1"), id="same value"),
        pytest.param(
            edit("@tilelang", scale_kernel("other", 3) + "\n@tilelang"), id="another kernel first"
        ),
        pytest.param(edit("[-1]", "1"), id="spelling of out_idx"),
        pytest.param(
            edit(
                CONFIGS,
                '{"tl.disable_warp_specialized": True, '
                "tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}",
            ),
            id="spelling and order of pass configs",
        ),
        pytest.param(write("include/unused.h", "// new"), id="header that is not included"),
    ],
)
def test_the_key_is_equal_after_a_change_to(project, change):
    before = key_of(project)
    change(project)
    kernels = project.json("check", "kernel.py")["kernels"]
    assert [each["key"] for each in kernels if each["name"] == "scale"] == [before]


def test_the_key_is_equal_at_another_path_and_with_unread_variables(project, tmp_path):
    moved = Workspace.at(shutil.copytree(project.root, tmp_path / "some where" / "é"), project.home)
    assert key_of(moved, env={"UNRELATED": "1"}) == key_of(project)


def test_kernels_do_not_see_what_others_did_to_the_module(workspace):
    head = IMPORTS + "import itertools\ncounter = itertools.count(2)\n"
    workspace.write("two.py", head + "".join(scale_kernel(name, "next(counter)") for name in "ab"))
    first, second = workspace.json("check", "two.py")["kernels"]
    assert first["key"] == second["key"]


def test_the_key_holds_a_type_that_the_printer_drops(workspace):
    for bits in (32, 64):
        kernel = scale_kernel(factor=f"T.cast(T.rng_rand_float(bit={bits}), 'float32')")
        workspace.write(
            f"k{bits}.py",
            IMPORTS
            + kernel.replace("            for i", "            T.rng_init(1)\n            for i"),
        )
    first, second = workspace.json("check")["kernels"]
    assert first["key"] != second["key"]
