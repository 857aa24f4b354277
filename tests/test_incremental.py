"""Edit scripts: after each step, the counters say what was done again."""

import os
from pathlib import Path

from harness import IMPORTS, fresh_number, line_of, scale_kernel

MACROS = """
import tilelang.language as T

@T.macro
def scaled(x, y, i):
    y[i] = x[i] * {factor}
"""


def macro_user(name):
    text = scale_kernel(name, factor=1)
    body = f"scaled(x, y, block * 128 + i)\n                y[block * 128 + i] += {fresh_number()}"
    return text.replace("y[block * 128 + i] = x[block * 128 + i] * 1", body)


def extern_kernel(flags):
    prelude = """threads=128, prelude='#include "twist.h"'"""
    text = scale_kernel(jit=f"out_idx=[-1], compile_flags={flags}").replace("threads=128", prelude)
    return IMPORTS + text.replace(
        "= x[block * 128 + i]", '= T.call_extern("float32", "twist", x[block * 128 + i])'
    )


def library_of(workspace, *arguments, **options):
    (kernel,) = workspace.json("build", *arguments, **options)["kernels"]
    return Path(kernel["library"]).read_bytes()


def test_twenty_kernels_rebuild_only_what_an_edit_changes(workspace):
    factor, shared = fresh_number(), fresh_number()
    workspace.write("macros.py", MACROS.format(factor=shared))
    first = scale_kernel("first", factor) + "".join(scale_kernel(f"a{n}") for n in range(9))
    workspace.write("one.py", IMPORTS + first)
    users = "".join(macro_user(f"user{n}") for n in range(3))
    others = "".join(scale_kernel(f"b{n}") for n in range(7))
    workspace.write("two.py", IMPORTS + "from macros import scaled\n" + users + others)

    def work_after(step):
        before = workspace.counters()
        step()
        return workspace.work_since(before)

    assert work_after(lambda: workspace.tld("serve", ".")) == (20, 20)
    edited = fresh_number()
    assert work_after(lambda: workspace.edit("one.py", f"* {factor}", f"* {edited}")) == (1, 1)
    assert work_after(lambda: workspace.edit("one.py", f"* {edited}", f"* {factor}")) == (0, 0)
    assert work_after(lambda: workspace.edit("one.py", "import", "# words\nimport")) == (0, 0)
    new = str(fresh_number())
    assert work_after(lambda: workspace.edit("macros.py", str(shared), new)) == (3, 3)
    assert work_after(lambda: os.rename(workspace.root / "one.py", workspace.root / "uno.py")) == (
        0,
        0,
    )

    before = workspace.counters()
    assert {kernel["status"] for kernel in workspace.json("build")["kernels"]} == {"cached"}
    assert workspace.counters() == before | {"hits": before["hits"] + 20}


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
    workspace.tld("serve", ".")
    before, first = workspace.counters(), library_of(workspace)

    workspace.edit("include/deep/amount.h", "1.0f", "2.0f")

    assert workspace.work_since(before) == (0, 1)
    assert library_of(workspace) != first
    assert "amount.h changed" in workspace.tld("explain", "kernel.py").stdout


def test_a_header_that_appears_earlier_on_the_path_is_used(workspace):
    workspace.write("kernel.py", extern_kernel(["-I", "near", "-Ifar"]))
    workspace.write("far/twist.h", "__device__ float twist(float x) { return x + 1; }")
    first = library_of(workspace)
    workspace.write("near/twist.h", "__device__ float twist(float x) { return x + 2; }")
    assert library_of(workspace) != first


def test_a_fetch_straight_after_a_write_gets_the_new_kernel(workspace):
    """Each write has the same size, and they come faster than a clock tick can be relied on."""
    workspace.write(
        "kernel.py", IMPORTS + "from factor import FACTOR\n" + scale_kernel(factor="FACTOR")
    )
    workspace.python("""
        import os, pathlib, torch, tld
        x = torch.ones(256)
        for factor in (2, 3, 2, 4):
            pathlib.Path("factor.py").write_text(f"FACTOR = {factor}")
            os.utime("factor.py", ns=(0, 0))
            kernel = tld.load("kernel.py", target="c").compile()
            assert torch.equal(kernel(x), x * factor), factor
    """)


def test_a_change_of_flags_compiles_again_but_does_not_lower(workspace):
    workspace.write("kernel.py", IMPORTS + scale_kernel(jit='target="c", compile_flags=["-DA=1"]'))
    workspace.tld("build")
    before = workspace.counters()
    workspace.edit("kernel.py", "-DA=1", "-DA=2")
    workspace.tld("build")
    assert workspace.work_since(before) == (0, 1)


def test_explain_names_what_changed(workspace):
    factor = fresh_number()
    workspace.write("kernel.py", IMPORTS + scale_kernel(factor=factor))

    def explanation(*flags):
        return workspace.tld("explain", "kernel.py", *flags).stdout

    assert "first build" in explanation()
    workspace.edit("kernel.py", f"* {factor}", "* 7.25")
    assert [line.strip()[0] for line in explanation().splitlines() if "7.25" in line] == ["+"]
    assert "argument n changed: 256 -> 512" in explanation("--arg", "n=512")
    said = explanation("--pass-config", "tl.enable_fast_math=true")
    assert "pass config tl.enable_fast_math changed: unset -> true" in said
    assert "TIR" not in said
