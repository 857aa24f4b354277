"""A program's calls are recorded and built elsewhere, and `no-compile` forbids other builds."""

import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tld
from harness import DATA, EAGER, IMPORTS, Workspace, scale_kernel
from tld._client import connection
from tld._protocol import targets
from tld._protocol.model import Specialization
from tld._protocol.requests import Fetch, Fetched
from tld._settings import StatedKernel
from tld._store import records_file

RECORDS = "tld-kernels.toml"


@pytest.fixture
def project(workspace, monkeypatch):
    workspace.write("tld.toml", f'target = "c"\nrecords = "{RECORDS}"\n')
    workspace.write("ops.py", IMPORTS + scale_kernel(parameters="n, unused=1"))
    monkeypatch.setenv("TLD_HOME", str(workspace.home))
    monkeypatch.chdir(workspace.root)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return workspace


def recorded(workspace):
    return tomllib.loads((workspace.root / RECORDS).read_text())["kernel"]


def checkout(workspace):
    """The same files at another path, of which the daemon has recorded nothing."""
    root = shutil.copytree(workspace.root, workspace.root.parent / "checkout")
    return Workspace.at(root, workspace.home)


def test_calls_are_written_as_they_run_and_build_at_another_path(project):
    scale = tld.load("ops.py")
    keys = [scale(1024).key, scale(n=512).key, scale(n=1024).key]

    assert recorded(project) == [
        {"address": "ops.py:scale", "args": {"n": 512}, "target": "c"},
        {"address": "ops.py:scale", "args": {"n": 1024}, "target": "c"},
    ]
    elsewhere = checkout(project)
    elsewhere.edit("tld.toml", '"c"', '"sm_80"')
    for places in ([RECORDS], []):
        kernels = elsewhere.json("build", *places)["kernels"]
        assert {each["key"] for each in kernels} == set(keys)
        assert {each["args_from"] for each in kernels} == {"recorded"}


def test_a_default_is_not_pinned(project):
    tld.load("ops.py")(128)
    project.edit("ops.py", "unused=1", "unused=2")
    (kernel,) = project.json("check")["kernels"]
    assert kernel["args"] == {"n": "128", "unused": "2"}


def test_star_arguments_stay_positional(project):
    project.write("ops.py", IMPORTS + scale_kernel(parameters="n, *rest"))
    key = tld.load("ops.py")(128, 1, "two").key
    assert recorded(project)[0]["positional"] == [128, 1, "'two'"]
    assert project.json("build", RECORDS)["kernels"][0]["key"] == key


def test_an_eager_call_is_recorded_without_its_data(project):
    project.write("ops.py", IMPORTS + EAGER)
    keys = {tld.load("ops.py").compile(torch.ones(n, 4), float(n), offset=1).key for n in (1, 2)}
    assert [each["args"] for each in recorded(project)] == [{"cols": 4, "offset": 1}]
    assert {each["key"] for each in project.json("build", RECORDS)["kernels"]} == keys


def test_a_path_in_the_project_is_written_relative_to_it(project):
    tld.load("ops.py", compile_flags=[f"-I{project.root}/include"])(128)
    assert str(project.root) not in (project.root / RECORDS).read_text()
    elsewhere = checkout(project)
    (entry,) = records_file.read(str(elsewhere.root / RECORDS))
    assert entry.specialization.options == [{"compile_flags": f"['-I{elsewhere.root}/include']"}]


def test_a_kernel_outside_the_project_is_named_by_its_module(project, tmp_path, monkeypatch):
    library = Workspace.at(tmp_path / "library", project.home)
    library.write("far_away/__init__.py", "")
    library.write("far_away/ops.py", IMPORTS + scale_kernel())
    monkeypatch.syspath_prepend(library.root)
    tld.load("far_away.ops:scale")(128)
    assert recorded(project)[0]["address"] == "far_away.ops:scale"


def test_the_gpu_of_the_call_stands_in_for_the_missing_one(project):
    count = "torch.cuda.get_device_properties(0).multi_processor_count"
    project.write("ops.py", IMPORTS + "import torch\n" + scale_kernel(factor=f"({count} + 0.25)"))
    keys = set()
    for sm_count in (78, 114):
        device = targets.usual_card("sm_90a")._replace(sm_count=sm_count)
        context = connection.current_context()._replace(device=device)
        request = Fetch(context, str(project.root / "ops.py"), "scale", Specialization("recorded"))
        keys.add(connection.ask(request, Fetched).key)
    assert len(keys) == 2

    for places in ([RECORDS], []):
        kernels = project.json("build", *places)["kernels"]
        assert {each["key"] for each in kernels} == keys
        assert [each["target"] for each in kernels] == ["sm_90a"] * 2


def test_the_command_writes_what_ran_without_the_setting(project):
    project.write("tld.toml", 'target = "c"')
    project.write(RECORDS, 'format = 1\n[[kernel]]\naddress = "gone.py:old"\n')
    tld.load("ops.py")(128)
    assert len(recorded(project)) == 1

    assert project.json("cache", "record")["added"] == 1
    assert [each["address"] for each in recorded(project)] == ["gone.py:old", "ops.py:scale"]
    assert project.json("cache", "record")["added"] == 0


def test_an_entry_whose_kernel_is_gone_stops_only_a_build_of_the_file(project):
    project.write(RECORDS, 'format = 1\n[[kernel]]\naddress = "ops.py:scaled"\n')
    tld.load("ops.py")(128)
    project.here("build")
    report = project.json("build", RECORDS, status=1)
    assert [each["status"] for each in report["kernels"]] == ["cached"]
    (diagnostic,) = report["diagnostics"]
    assert diagnostic["code"] == "stale-record"
    assert "did you mean `scale`" in diagnostic["message"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<<<<<<< ours\n", "not valid TOML"),
        ("format = 2\n", "is of format 2"),
        ('format = 1\n[[kernel]]\naddress = "ops.py"\nargz = {}\n', "unknown key `argz`"),
        ('format = 1\n[[kernel]]\naddress = "ops.py"\ndevice = "X"\n', 'no table [device."X"]'),
    ],
)
def test_a_file_that_cannot_be_read_is_left_alone_and_stops_no_program(
    project, capsys, text, words
):
    project.write(RECORDS, text)
    assert tld.load("ops.py")(128).key
    assert words in capsys.readouterr().err
    assert (project.root / RECORDS).read_text() == text
    assert words in project.here("build", RECORDS, status=2).stderr


def test_writers_at_once_lose_nothing(tmp_path):
    folder = tmp_path / """it's "odd" \\"""
    path = str(folder / RECORDS)
    entries = [
        StatedKernel("k.py:f", Specialization("recorded", {"n": str(n), "é": repr('"\\\x7f\n')}))
        for n in range(32)
    ]
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda each: records_file.merge(path, [each]), entries)) == 32
    assert list(records_file.read(path)) == entries


def test_no_compile_names_the_argument_and_tld_build_mends_it(project):
    built = tld.load("ops.py")(128).key
    project.write("tld.toml", f'target = "c"\nrecords = "{RECORDS}"\nno-compile = true')
    scale, before = tld.load("ops.py"), project.counters()

    assert scale(128).key == built
    with pytest.raises(tld.CompileError, match=r"`no-compile` is set: n=384 \(built: 128\)"):
        scale(384)
    assert project.work_since(before) == (0, 0)

    project.here("build")
    assert scale(384).key != built


@pytest.mark.slow
def test_load_builds_in_a_subprocess_when_no_daemon_can_listen(own_workspace):
    own_workspace.use_light_compiler()
    shutil.copy(DATA / "tvmscript/portable.py", own_workspace.root)
    own_workspace.home.mkdir()
    (own_workspace.home / "run").write_text("a file where the sockets' folder should be")
    program = """
        import torch, tld
        assert tld.load("portable.py:double", target="c", out_idx=1)(8)(torch.ones(8))[0] == 2
    """
    own_workspace.python_with("torch", program)
    own_workspace.use_light_compiler("no-compile = true")
    own_workspace.python_with("torch", program)  # from the store
    assert own_workspace.json("check", "portable.py:double")["kernels"][0]["status"] == "cached"
    assert not own_workspace.json("status")["running"]
    assert "cannot use" in own_workspace.here("serve", status=3).stderr


def test_an_unchanged_program_is_recorded_and_then_kept_from_compiling(project):
    kernel = scale_kernel(parameters="n", jit='target={"kind": "cuda", "arch": "sm_90a"}')
    project.write("ops.py", IMPORTS + kernel)
    done = project.python_with(
        "tilelang",
        """
        import tld, ops
        tld.install()
        ops.scale(128)
        open("tld.toml", "a").write("no-compile = true")
        try:
            ops.scale(384)
        except tld.CompileError as error:
            print(error)
    """,
    )
    assert "n=384 (built: 128)" in done.stdout
    kernels = project.json("build", RECORDS)["kernels"]
    assert [(each["args"], each["status"]) for each in kernels] == [
        ({"n": "128"}, "cached"),
        ({"n": "384"}, "built"),
    ]
