"""A header is in the key, and is compiled, however it is found."""

import struct
from pathlib import Path

import pytest
import torch

import tld
from harness import IMPORTS, light_kernel, scale_kernel

VALUE = 'extern "C" float value() {{ return {}; }}'


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("sm_90a", "-I{other},{include}"),
        ("sm_90a", "-Xcompiler -O2,-I{other},-I{include}"),
        ("sm_90a", "-Xcompiler=-iquote,{include}"),
        ("sm_90a", "-Xcompiler=-include,{include}/own.h"),
        ("c", "-isystem{include}"),
        ("c", "-idirafter {include}"),
        ("c", "-imacros {include}/own.h -I{include}"),
    ],
)
def test_the_key_follows_a_header_found_through(workspace, target, flags):
    flags = flags.format(**{name: workspace.root / name for name in ("include", "other")})
    kernel = scale_kernel(factor="2", jit=f"compile_flags={flags.split()}")
    prelude = """128, prelude='#include "own.h"') as"""
    workspace.write("kernel.py", IMPORTS + kernel.replace("128) as", prelude))

    def key_with(text):
        workspace.write("include/own.h", text)
        return workspace.json("check", "kernel.py", "--target", target)["kernels"][0]["key"]

    assert key_with("// one") != key_with("// two")


def test_headers_that_only_a_preprocessor_finds_are_followed(workspace, monkeypatch):
    monkeypatch.setenv("TLD_HOME", str(workspace.home))
    path = workspace.write(
        "k.py", IMPORTS + scale_kernel(factor='T.call_extern("float32", "value")')
    )
    first = (
        '#define NAME <linked/value.hh>\n#include NAME\n#if __has_include("more.h")\n#error\n#endif'
    )
    workspace.write("include/first.h", first.encode("utf-8-sig"))
    (workspace.root / "include/linked").symlink_to(workspace.root / "real")
    flags = [f"-I{workspace.root}/include", "-include", "first.h"]
    for value in (2, 3):
        workspace.write("real/value.hh", VALUE.format(value))
        assert tld.load(path, target="c", compile_flags=flags)()(torch.ones(256))[0] == value
    workspace.write("include/more.h", "")
    with pytest.raises(tld.CompileError, match="#error"):
        tld.load(path, target="c", compile_flags=flags)()


def test_the_users_folder_comes_before_the_toolkits_cccl(workspace):
    workspace.write("include/cuda/barrier", "#error this is the user's")
    kernel = scale_kernel(jit='compile_flags=["-Iinclude"]')
    prelude = "128, prelude='#include <cuda/barrier>') as"
    workspace.write("kernel.py", IMPORTS + kernel.replace("128) as", prelude))
    assert "this is the user's" in workspace.here("build", status=1).stdout


def test_a_header_on_the_systems_include_path_is_followed(own_workspace):
    """The compiler here searches two more folders, as it does /usr/local/include."""
    workspace, root = own_workspace, own_workspace.root
    workspace.use_light_compiler()
    script = f'#!/bin/sh\nexec g++ -isystem {root}/first -isystem {root}/second "$@"'
    workspace.write("bin/g++-here", script).chmod(0o755)
    (root / "first").mkdir()
    workspace.write("second/outer.h", "#include <inner.h>")
    kernel = light_kernel("1) * T.call_extern('float32', 'value'")
    prelude = "        T.attr(0, 'pragma_import_c', '#include <outer.h>')\n        A[tx] ="
    workspace.write("kernel.py", kernel.replace("        A[tx] =", prelude))

    for header, value in [
        ("second/inner.h", 1.25),
        ("second/inner.h", 2.25),
        ("first/inner.h", 3.25),
    ]:
        workspace.write(header, f"__device__ float value() {{ return 1000 + {value}; }}")
        (built,) = workspace.json("build", env={"CXX": f"{root}/bin/g++-here"})["kernels"]
        assert struct.pack("<f", 1000 + value) in Path(built["library"]).read_bytes()

    workspace.write("first/inner.h", "// another")
    said = workspace.here("cache", "export", "all.tar", status=2).stderr
    assert "inner.h has changed since it was built" in said
