"""`tld check` takes all that a project uses, and `--strict` fails on what it has left out."""

import re

import pytest

import scripted as scripted_executor
from harness import IMPORTS, Workspace, line_of, scale_kernel
from tld._daemon.diagnostics import device_findings
from tld._protocol.jobs import CompilerMessage, DeviceBinary, Lowered
from tld._protocol.model import Launch, Stage
from tld._protocol.remote import Notice
from tld._protocol.requests import Build, Selection

TESTS = """
import pytest
import ops

@pytest.mark.parametrize("n", {sizes})
def test_scale(n):
    ops.scale(n)
"""


def kernel_with(statement, **options):
    return IMPORTS + scale_kernel(**options).replace("for i", f"{statement}\n            for i")


def sizes_in(report):
    return sorted(int(kernel["args"]["n"]) for kernel in report["kernels"])


@pytest.fixture(scope="module")
def library(tmp_path_factory, shared_home):
    """A kernel with a directive and two files of tests. It fails for one size in the middle."""
    workspace = Workspace.at(tmp_path_factory.mktemp("gate"), shared_home)
    workspace.write("pyproject.toml", "")
    kernel = scale_kernel(parameters="n", factor="(1 / (n - 384))")
    workspace.write("ops.py", f"{IMPORTS}# tld: n=1024{kernel}")
    workspace.write("tests/test_small.py", TESTS.format(sizes=[128, 384, 256]))
    workspace.write("tests/test_large.py", TESTS.format(sizes=[256, 512]))
    workspace.write("tests/test_other.py", "def test_other():\n    open('absent')")
    return workspace


def test_every_call_of_every_test_is_checked_beside_a_directive(library):
    assert sizes_in(library.json("check", status=1)) == [128, 256, 384, 512, 1024]
    before = library.counters()
    summary = library.here("check", status=1).stdout.splitlines()[-1]
    assert summary == "1 of 1 kernel checked (5 specializations), 1 failed; 1 error"
    assert library.counters()["rehearsals"] == before["rehearsals"]


def test_a_quick_check_says_that_it_is_one(library):
    assert "only a few of the tests' calls" in library.here("check", "--quick").stdout
    assert "--strict" in library.here("check", "--quick", "--strict", status=2).stderr


def test_named_tests_stand_for_their_own_calls(library):
    report = library.json("check", "tests", status=1)
    assert sizes_in(report) == [128, 256, 384, 512, 1024]
    assert [found["code"] for found in report["diagnostics"]] == ["elaboration"]
    assert sizes_in(library.json("check", "tests/test_large.py")) == [256, 512, 1024]


def test_strict_fails_where_a_limit_leaves_calls_out(workspace):
    workspace.write("tld.toml", 'max-specializations = 2\ntarget = "c"')
    workspace.write("ops.py", IMPORTS + scale_kernel(parameters="n"))
    workspace.write("test_ops.py", TESTS.format(sizes=[128, 256, 384]))
    shown = workspace.here("check", "--strict", "--no-full", status=1).stdout
    assert "`scale` is called in more than 2 ways" in shown
    assert "1 of 1 kernel checked (2 specializations), 1 only in part" in shown


@pytest.mark.parametrize("where", ["ops.py", "test_ops.py"])
def test_a_test_that_crashes_is_a_warning_on_its_line(workspace, where):
    workspace.write("ops.py", IMPORTS + scale_kernel(parameters="n", factor=2))
    crash = "import os\ndef test_more():\n    os.abort()\n    ops.scale(512)"
    path = workspace.write("test_ops.py", TESTS.format(sizes=[256]) + crash)
    (found,) = workspace.json("check", where)["diagnostics"]
    assert (found["code"], found["line"]) == ("calls-left-out", line_of(path, "abort"))


def test_a_test_that_only_shares_a_name_with_a_kernel_is_not_run(own_scripted):
    own_scripted.write("pyproject.toml", "")
    own_scripted.write("demos/ops.py", f"{IMPORTS}# tld: n=128{scale_kernel(parameters='n')}")
    own_scripted.write("test_ops.py", "def test_it():\n    print('ops.py:scale')")
    own_scripted.write("test_more.py", "import demos\ndef test_it():\n    demos.x().scale()")
    own_scripted.here("check")
    assert own_scripted.counters()["rehearsals"] == 0


def test_strict_fails_if_there_is_nothing_to_check(scripted):
    scripted.here("check")
    assert "finding no kernel" in scripted.here("check", "--strict", status=1).stdout


def test_strict_runs_the_device_compiler(scripted):
    scripted.write("k.py", kernel_with("T.device_error()"))
    scripted.here("check")
    scripted.here("check", "--strict", "--no-full")
    assert "error[device-compile]" in scripted.here("check", "--strict", status=1).stdout


async def test_strict_only_lowers_where_there_is_no_device_compiler(rig, monkeypatch):
    info = scripted_executor.INFO._replace(problems={"nvcc": "no nvcc", "nvrtc": "no NVRTC"})
    monkeypatch.setattr(scripted_executor, "INFO", info)
    rig.write("k.py", kernel_with("T.device_error()"))
    report = await rig.ask(Build(Selection(rig.context, ["."]), Stage.LINK, may_skip_link=True))
    assert [kernel.status for kernel in report.kernels] == ["checked"]
    assert "not compiled: no nvcc" in rig.received(Notice)[0].message


def test_strict_compiles_a_kernel_that_may_not_be_built(workspace):
    factor = "torch.ones(1, device='cuda').item()"
    kernel = scale_kernel(factor="FACTOR")
    workspace.write("k.py", f"{IMPORTS}import torch\nFACTOR = {factor}{kernel}")
    (checked,) = workspace.json("check", "--strict")["kernels"]
    assert checked["launches"][0]["registers"] > 0
    assert "error[pretence]" in workspace.here("build", status=1).stdout


@pytest.mark.parametrize(
    ("statement", "status"),
    [("T.gather()", 0), ("T.foreign()", 1), ("T.foreign()  # tld: ignore[not-covered]", 0)],
)
def test_strict_fails_if_the_dry_run_gave_up(scripted, statement, status):
    path = scripted.write("k.py", kernel_with(statement))
    report = scripted.json("check", "--strict", status=status)
    assert len(report["kernels"][0]["dry_run"]["not_covered"]) == 1
    assert report["summary"]["partly_checked"] == status
    places = [(found["code"], found["line"]) for found in report["diagnostics"]]
    assert places == [("not-covered", line_of(path, statement))] * status


def test_on_github_all_that_fails_the_job_is_an_error(scripted):
    scripted.write("racy.py", kernel_with("T.race()"))
    scripted.write("uncalled.py", IMPORTS + scale_kernel(parameters="n"))

    def levels(*flags, status):
        lines = scripted.here("check", "--format", "github", *flags, status=status).stdout
        return [line.split()[0] for line in lines.splitlines()]

    assert levels(status=0) == ["::warning", "::notice"]
    assert levels("--strict", status=1) == ["::error"] * 3


def test_an_oversize_file_spares_the_others(scripted):
    large = scripted.write("large.py", IMPORTS + scale_kernel() + "#" * (9 << 20))
    scripted.write("small.py", IMPORTS + scale_kernel())
    for places in ([], ["large.py", "small.py"]):
        report = scripted.json("check", *places, status=1)
        assert [(d["code"], d["file"]) for d in report["diagnostics"]] == [
            ("unreadable", str(large))
        ]
        assert report["summary"]["checked"] == 1


def test_an_expression_that_python_can_run_is_no_syntax_error(scripted):
    total = " + ".join(["1"] * 2000)
    scripted.write("k.py", f"{IMPORTS}N = {total}{scale_kernel(parameters=f'n={total}')}")
    assert sizes_in(scripted.json("check")) == [2000]


@pytest.mark.parametrize(
    ("said", "need"),
    [
        (
            "(C7602) Insufficient registers (96) to compile instruction at line 1580 in function "
            "second. Try to compile with register target of 154 or higher.",
            "needs 154 registers a thread for one instruction",
        ),
        ("Register allocation failed with register count of '96'.", "runs out of registers"),
    ],
)
def test_ptxas_running_out_of_registers_is_explained(said, need):
    launches = [Launch("second", ["1"], ["640", "1", "1"], 0, site=7)]
    binary = DeviceBinary("nvcc", messages=[CompilerMessage("error", said, 0)])
    (found,) = device_findings.findings(Lowered(launches=launches), binary, launches)
    assert (found.message, found.site) == (f"`second` {need}, and each thread has only 96", 7)
    assert "640 threads" in found.notes[0] and "or fewer threads" in found.notes[-1]


DYNAMIC = """
@tilelang.jit(out_idx=[-1])
def copy(width):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n, width), "float32"), y: T.Tensor((n, width), "float32")):
        with T.Kernel(n // 4, threads=128) as block:
            for i, j in T.Parallel(4, width):
                y[block * 4 + i, j] = x[block * 4 + i, j]

    return main
"""


def test_the_smallest_and_largest_launch_are_dry_run_with_an_odd_size_too(workspace):
    call = "import torch\nif __name__ == '__main__':\n    for n in (32, 16, 64, 8, 128, 40):"
    call += "\n        copy(64)(torch.ones(n, 64).cuda())"
    workspace.write("k.py", f"{IMPORTS}# tld: width=64{DYNAMIC}{call}")
    report = workspace.json("check")
    assert [found["code"] for found in report["diagnostics"]] == ["unwritten-output"]
    (kernel,) = report["kernels"]
    assert re.findall(r"n=(\d+)", kernel["dry_run"]["covered"]) == ["389", "8", "7", "128", "127"]


@pytest.mark.parametrize(
    ("package", "kernel"),
    [
        ("torch", "tld.load('k.py:copy', target='c')(8)"),
        ("tilelang", "tld.install() or __import__('k').copy(8)"),
    ],
)
def test_a_recorded_call_gives_the_sizes_of_its_first_launch(workspace, package, kernel):
    text = DYNAMIC.replace("n // 4", "T.ceildiv(n, 4)").replace("T.Parallel", "T.grid")
    workspace.write("k.py", IMPORTS + text)
    program = (
        f"import tld, torch\nkernel = {kernel}\nkernel(torch.ones(44, 8))\nkernel(torch.ones(4, 8))"
    )
    workspace.python_with(package, program, env={"TILELANG_DEFAULT_TARGET": "c"})
    (checked,) = workspace.json("check", "--target", "sm_90a")["kernels"]
    assert "the sizes n=44" in checked["dry_run"]["covered"]
