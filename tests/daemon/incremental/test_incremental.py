"""After an edit, only the stages whose inputs have changed run again."""

import os
from pathlib import Path

import torch

import tld
from harness import IMPORTS, fresh_number, line_of, scale_kernel


def extern_kernel(flags):
    prelude = """threads=128, prelude='#include "twist.h"'"""
    text = scale_kernel(jit=f"out_idx=[-1], compile_flags={flags}").replace("threads=128", prelude)
    return IMPORTS + text.replace(
        "= x[block * 128 + i]", '= T.call_extern("float32", "twist", x[block * 128 + i])'
    )


def library_of(workspace, *arguments, **options):
    (kernel,) = workspace.json("build", *arguments, **options)["kernels"]
    return Path(kernel["library"]).read_bytes()


def test_a_comment_lowers_nothing_and_moves_the_diagnostic(workspace):
    text = scale_kernel().replace("= x[block * 128 + i]", '= T.call_extern("float32", "nowhere")')
    path = workspace.write("kernel.py", IMPORTS + text)

    def reported_line():
        (diagnostic,) = workspace.json("check", "--full", status=1)["diagnostics"]
        return diagnostic["line"]

    assert (line := reported_line()) == line_of(path, "nowhere")
    before = workspace.counters()
    workspace.edit("kernel.py", "        with T", "        # one\n        # two\n        with T")
    assert reported_line() == line + 2
    assert workspace.work_since(before)[0] == 0


def test_the_watcher_follows_an_included_header(workspace):
    workspace.write("kernel.py", extern_kernel(["-Iinclude"]))
    workspace.write(
        "include/twist.h",
        '#include "deep/amount.h"\n__device__ float twist(float x) { return x + AMOUNT; }',
    )
    workspace.write("include/deep/amount.h", "#define AMOUNT 1.0f")
    workspace.here("serve", ".")
    before, first = workspace.counters(), library_of(workspace)

    workspace.edit("include/deep/amount.h", "1.0f", "2.0f")

    assert workspace.work_since(before) == (0, 1)
    assert library_of(workspace) != first
    assert "amount.h changed" in workspace.here("explain", "kernel.py").stdout


def test_a_header_that_appears_earlier_on_the_path_is_used(workspace):
    workspace.write("kernel.py", extern_kernel(["-I", "near", "-Ifar"]))
    workspace.write("far/twist.h", "__device__ float twist(float x) { return x + 1; }")
    first = library_of(workspace)
    workspace.write("near/twist.h", "__device__ float twist(float x) { return x + 2; }")
    assert library_of(workspace) != first


def test_a_fetch_straight_after_a_write_gets_the_new_kernel(workspace, monkeypatch):
    """Each write has the same size, and they come faster than a clock tick can be relied on."""
    workspace.write(
        "kernel.py", IMPORTS + "from factor import FACTOR\n" + scale_kernel(factor="FACTOR")
    )
    monkeypatch.setenv("TLD_HOME", str(workspace.home))
    for factor in (2, 3, 2, 4):
        os.utime(workspace.write("factor.py", f"FACTOR = {factor}"), ns=(0, 0))
        kernel = tld.load(workspace.root / "kernel.py", target="c").compile()
        assert kernel(torch.ones(256))[0] == factor


def test_a_change_of_flags_compiles_again_but_does_not_lower(workspace):
    workspace.write("kernel.py", IMPORTS + scale_kernel(jit='target="c", compile_flags=["-DA=1"]'))
    workspace.here("build")
    before = workspace.counters()
    workspace.edit("kernel.py", "-DA=1", "-DA=2")
    workspace.here("build")
    assert workspace.work_since(before) == (0, 1)


def test_explain_names_what_changed(workspace):
    factor = fresh_number()
    workspace.write("kernel.py", IMPORTS + scale_kernel(factor=factor))

    def explanation(*flags):
        return workspace.here("explain", "kernel.py", *flags).stdout

    assert "first build" in explanation()
    workspace.edit("kernel.py", f"* {factor}", "* 7.25")
    assert [line.strip()[0] for line in explanation().splitlines() if "7.25" in line] == ["+"]
    assert "argument n changed: 256 -> 512" in explanation("--arg", "n=512")
    said = explanation("--pass-config", "tl.enable_fast_math=true")
    assert "pass config tl.enable_fast_math changed: unset -> true" in said
    assert "TIR" not in said
