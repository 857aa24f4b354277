"""`tld profile` reads what Nsight Compute and compute-sanitizer reported on an H100."""

import json
import os
import sys

import pytest

from harness import DATA, IMPORTS, fresh_number, line_of, scale_kernel
from tld._cli.measuring import profile
from tld._client.profiling import nsight, sanitizer
from tld._errors import ToolchainFault, UsageError
from tld._protocol.benching import BenchCandidate, Sass
from tld._protocol.model import KernelReport, Site
from tld._protocol.requests import Fetched

REPORTS = DATA / "profiles"


@pytest.fixture
def contender_of(tmp_path):
    """The SASS that the tool ran, and the line of each site."""

    def load(name):
        kept, path = json.loads((REPORTS / f"{name}.json").read_text()), tmp_path / "k.py"
        path.write_text("".join(f"    statement_{line}\n" for line in range(1, 30)))
        sites = [Site(str(path), line) for line in kept["lines"]]
        report = KernelReport(str(path), name, "built")
        return BenchCandidate(report, 1, Fetched([]), sites, Sass(kept["sass"], kept["origins"]))

    return load


@pytest.fixture
def recorded():
    pages = (REPORTS / f"strided_lanes.{page}.csv" for page in ("metrics", "source"))
    return nsight.read(*(page.read_text() for page in pages))


def test_a_strided_load_is_the_hottest_line(contender_of, recorded):
    contender = contender_of("strided_lanes")
    measured = nsight.profile_of(contender.sass, recorded)

    printed = profile.as_json_of(contender, measured)

    hottest = max(printed["lines"], key=lambda line: line["share"])
    assert hottest["sectors"] == 8 * hottest["ideal_sectors"]
    assert printed["bound"] == "the caches and shared memory"
    text = profile.as_text(contender, measured)
    assert (
        "8× the ideal sectors" in text.partition(f"statement_{hottest['line']}")[2].split("\n")[1]
    )


def test_a_launch_of_other_code_is_not_taken_for_the_kernels(contender_of, recorded):
    ran, other = contender_of("strided_lanes").sass, contender_of("racecheck").sass
    resized = ran._replace(text=ran.text.replace("+0x4]", "+0x8]"))
    assert resized != ran

    assert nsight.launches_of(other, [], recorded) == []
    assert nsight.launches_of(resized, [ran, resized], recorded) == []
    assert nsight.launches_of(ran, [ran, resized], recorded) == recorded


@pytest.mark.parametrize(
    ("tool", "line", "related", "words"),
    [
        ("racecheck", 13, [12], "a read of shared memory races with a write"),
        ("initcheck", 22, [], "uninitialized global memory read"),
    ],
)
def test_the_sanitizers_reports_land_on_their_lines(contender_of, tool, line, related, words):
    (found,) = sanitizer.read(tool, (REPORTS / f"{tool}.log").read_text(), contender_of(tool))

    assert (found.line, [each.line for each in found.related]) == (line, related)
    assert found.message.startswith(f"{tool}: {words}")


@pytest.mark.parametrize("tool", [nsight, sanitizer])
def test_a_missing_tool_is_named_with_the_fix(tool, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(ToolchainFault, match=r"is not on PATH or in the CUDA toolkit; .*conda"):
        tool.program()


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Put a program on PATH that writes a log where `--log-file` says, as NVIDIA's tools do."""

    def install(name, log, status=0, exports=False):
        (tmp_path / name).write_text(f"""#!{sys.executable} -S
import sys
if {log is not None}:
    open(sys.argv[sys.argv.index("--log-file") + 1], "w").write({log!r})
if {exports}:
    open(sys.argv[sys.argv.index("--export") + 1], "w").close()
sys.exit({status})
""")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return install


def sanitizer_log(*rows):
    return "".join(f"========= {row}\n" for row in ["COMPUTE-SANITIZER", *rows])


CLEAN = "ERROR SUMMARY: 0 errors"
UNTRACKED = (
    "Internal Sanitizer Error: The Sanitizer encountered an error while launching main_kernel "
    "and did not track the launch. Errors might go undetected."
)


@pytest.mark.parametrize(
    ("log", "status", "words"),
    [
        (sanitizer_log("Error: Device not supported.", "", "ERROR SUMMARY: 1 error"), 0, "Device"),
        (sanitizer_log(UNTRACKED, "", "ERROR SUMMARY: 1 error"), 0, "did not track the launch"),
        (sanitizer_log(UNTRACKED, "", CLEAN), 0, "did not track the launch"),
        (sanitizer_log("Warning: Results might be incorrect.", CLEAN), 0, "might be incorrect"),
        (sanitizer_log("Leaked 4 bytes", "", "ERROR SUMMARY: 1 error"), 0, "Leaked 4 bytes"),
        (sanitizer_log(CLEAN), 9, "status 9"),
        (sanitizer_log(), 0, "no summary"),
        (None, 0, "no summary"),
    ],
)
def test_a_sanitizer_that_did_not_check_is_no_pass(stand_in, contender_of, log, status, words):
    stand_in("compute-sanitizer", log, status)
    with pytest.raises(ToolchainFault, match=f"did not check the kernel: .*{words}"):
        sanitizer.check(contender_of("racecheck"), {})


@pytest.mark.parametrize(
    ("log", "faults"),
    [
        (sanitizer_log(CLEAN), 0),
        (sanitizer_log("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"), 0),
        ((REPORTS / "racecheck.log").read_text(), 1),
    ],
)
def test_a_sanitizer_that_has_checked_gives_its_faults(stand_in, contender_of, log, faults):
    stand_in("compute-sanitizer", log)
    assert len(sanitizer.run("racecheck", contender_of("racecheck"), {})) == faults


@pytest.mark.parametrize(
    ("log", "exports", "words"),
    [
        (None, False, "exited with status 1 before it ran the program"),
        ("==WARNING== No kernels were profiled.\n", False, "No kernels were profiled"),
        ("==ERROR== LaunchFailed\n", True, "failed to profile the kernel: LaunchFailed"),
    ],
)
def test_a_failure_of_ncu_is_named(stand_in, tmp_path, capfd, log, exports, words):
    stand_in("ncu", log, 1, exports)
    with pytest.raises(ToolchainFault, match=words):
        nsight.record(["k"], ["true"], str(tmp_path / "report"))


def test_a_script_may_fail_after_its_launch_is_profiled(stand_in, tmp_path, capfd):
    stand_in("ncu", "==ERROR== The application returned an error code (1).\n", 1, exports=True)
    nsight.record(["k"], ["true"], str(tmp_path / "report"))
    assert (tmp_path / "report").exists()


def test_a_report_with_parts_missing_is_refused():
    metrics = (REPORTS / "strided_lanes.metrics.csv").read_text()
    for pages in (("", ""), (metrics, "")):
        with pytest.raises(ToolchainFault, match="lacks"):
            nsight.read(*pages)


def test_the_setting_line_info_names_python_lines_in_the_code(workspace):
    path = workspace.write("k.py", IMPORTS + scale_kernel(factor=fresh_number()))
    workspace.write("tld.toml", "line-info = true")
    program = "import k, tld; tld.install(); print(k.scale().get_kernel_source())"

    code = workspace.python_with(
        "tilelang", program, env={"TILELANG_DEFAULT_TARGET": '{"kind": "cuda", "arch": "sm_90a"}'}
    ).stdout

    assert f'#line {line_of(path, "y[block")} "{path}"' in code


@pytest.mark.parametrize(("script", "words"), [("'open", "cannot read"), (" ", "no such script")])
def test_a_script_that_cannot_be_read_is_a_usage_error(script, words):
    with pytest.raises(UsageError, match=words):
        profile.profile.main(["k.py:k", "--run", script], standalone_mode=False)
