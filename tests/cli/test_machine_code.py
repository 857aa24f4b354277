"""`tld inspect` shows a kernel's SASS and resources, and `tld diff` shows how they change."""

import json
import re
import shutil

import pytest

from harness import EXAMPLES, IMPORTS, REPOSITORY, commit, light_kernel, line_of, scale_kernel
from samples import kernel
from tld_compiler.native.cubins import machine_code

OLDEST = REPOSITORY / ".venv-tilelang" / "0.1.12" / "bin" / "python"


def test_sass_names_the_python_line_of_an_inlined_instruction(workspace):
    path = shutil.copy(EXAMPLES / "gemm.py", workspace.root)

    sass = workspace.here("inspect", "gemm.py", "--stage", "sass", "--target", "sm_90a").stdout

    lines = re.findall(r"// line (\d+)", sass[: sass.index("\n", sass.index("HGMMA"))])
    assert sass.startswith("main_kernel:\n") and int(lines[-1]) == line_of(path, "T.gemm")


def test_the_cubin_is_that_of_the_library(workspace):
    workspace.use_light_compiler()
    workspace.write("k.py", light_kernel())
    (built,) = workspace.json("build", "k.py")["kernels"]

    cubin = workspace.tld("inspect", "k.py", "--stage", "cubin", text=False).stdout

    with open(built["library"], "rb") as library:
        assert cubin in library.read()
    assert any(name == ".text.fill_kernel" for name, _, _ in machine_code(cubin))


def test_a_sweep_over_two_targets_has_a_row_for_each(workspace):
    shutil.copy(EXAMPLES / "gemm.py", workspace.root)
    flags = ("gemm.py", "--target", "sm_90a", "--target", "sm_86", "--arg", "stages=sweep(2, 4)")

    table = workspace.here("inspect", *flags, "--stage", "resources", status=1).stdout
    kernels = workspace.json("build", *flags, status=1)["kernels"]

    head, *rows = (re.split(r"  +", row) for row in table.splitlines())
    assert head[:3] == ["specialization", "fits", "shared memory"]
    assert [row[:2] for row in rows] == [
        *(["stages=2 for sm_90a", "yes"], ["stages=4 for sm_90a", "yes"]),
        *(["stages=2 for sm_86", "yes"], ["stages=4 for sm_86", "no"]),
    ]
    assert "WGMMA" in rows[0][-1] and "cp.async" in rows[2][-1] and "sm_86 allows" in rows[3][-1]
    (launch,) = kernels[0]["launches"]
    assert rows[0][2:4] == [f"{launch['shared_bytes'] // 1024} KiB", str(launch["registers"])]
    assert rows[0][5] == f"{launch['occupancy_percent']}%" and "WGMMA" in kernels[0]["instructions"]


def test_a_stage_of_one_kernel_takes_one_target(scripted):
    scripted.write("k.py", IMPORTS + scale_kernel())
    done = scripted.here("inspect", "k.py", "--target", "sm_80", "--target", "sm_90a", status=2)
    assert "one --target" in done.stderr


def test_diff_lists_what_an_edit_has_changed_and_leaves_the_work_tree_alone(workspace):
    body = 'line = T.alloc_shared((WIDTH,), "float32")\nline[tx] = x[tx]\ny[{}] = line[127 - tx]'
    head = IMPORTS + "from sizes import WIDTH\n"
    workspace.write("sizes.py", "WIDTH = 256\n")
    workspace.write("edited.py", head + kernel(body.format(0)))
    workspace.write("same.py", IMPORTS + scale_kernel("same", 2.0))
    commit(workspace)
    workspace.write("sizes.py", "WIDTH = 1024\n")
    workspace.write("edited.py", head + kernel(body.format("tx")))
    workspace.write(
        "same.py", IMPORTS + "# a comment\n" + scale_kernel("same", 2.0).replace("block", "b")
    )
    workspace.write("new|one.py", IMPORTS + kernel("y[tx] = x[256]"))
    status = workspace.run(["git", "status", "--porcelain"]).stdout

    found = workspace.json("diff", "--stage", "cuda")
    markdown = workspace.here("diff", "--format", "markdown").stdout

    edited, added = found["kernels"]
    assert (edited["change"], added["change"], found["unchanged"]) == ("changed", "added", 1)
    assert [edited[side]["launches"][0]["shared_bytes"] for side in ("before", "after")] == [
        1024,
        4096,
    ]
    assert re.search(r"(?m)^-  y\[0\] = .*\n\+  y\[", edited["diff"])
    assert [each["code"] for each in found["new_diagnostics"]] == ["out-of-bounds"]
    assert [each["code"] for each in found["mended_diagnostics"]] == ["data-race"]
    assert "| 1 KiB → 4 KiB |" in markdown and r"| new\|one.py:sample" in markdown
    assert workspace.run(["git", "status", "--porcelain"]).stdout == status


def test_diff_with_another_tilelang(workspace):
    shutil.copy(EXAMPLES / "gemm.py", workspace.root)

    found = workspace.json("diff", "--python", OLDEST, "--stage", "cuda", "--target", "sm_90a")

    (changed,) = found["kernels"]
    assert changed["before"]["key"] != changed["after"]["key"] and changed["diff"]
    assert "WGMMA" in changed["before"]["instructions"]


def test_diff_times_both_sides(workspace):
    workspace.write("k.py", IMPORTS + scale_kernel(factor=2.0))
    commit(workspace)
    workspace.edit("k.py", "2.0", "3.0")

    (changed,) = json.loads(workspace.tld("diff", "--bench", "--target", "c", "--json").stdout)[
        "kernels"
    ]

    assert changed["before"]["median_ms"] > 0 and changed["after"]["median_ms"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--rev", "--output=x"), "no such revision"),
        (("--python", "nowhere"), "no such interpreter"),
        (("/etc",), "outside the repository"),
    ],
)
def test_diff_names_what_is_wrong(scripted, flags, message):
    scripted.write("k.py", IMPORTS + scale_kernel())
    assert "in no repository" in scripted.here("diff", status=2).stderr
    commit(scripted)
    assert message in scripted.here("diff", *flags, status=2).stderr
