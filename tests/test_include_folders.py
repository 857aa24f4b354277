"""A header is in the key however the flags spell its folder."""

import pytest

from harness import IMPORTS, scale_kernel


@pytest.mark.parametrize(
    "flags",
    [
        ["-I{other},{include}"],
        ["-Xcompiler=-I{include}"],
        ["-Xcompiler", "-O2,-I{other},-I{include}"],
        ["-Xcompiler=-iquote,{include}"],
        ["-isystem{include}"],
        ["-idirafter", "{include}"],
        ["-Xcompiler=-include,{include}/own.h"],
        ["-imacros", "{include}/own.h"],
    ],
    ids=" ".join,
)
def test_the_key_follows_a_header_found_through(workspace, flags):
    folders = {name: workspace.root / name for name in ("include", "other")}
    kernel = scale_kernel(factor="2", jit=f"compile_flags={[f.format(**folders) for f in flags]}")
    prelude = """128, prelude='#include "own.h"') as"""
    workspace.write("kernel.py", IMPORTS + kernel.replace("128) as", prelude))

    def key_with(text):
        workspace.write("include/own.h", text)
        return workspace.json("check", "kernel.py")["kernels"][0]["key"]

    assert key_with("// one") != key_with("// two")
