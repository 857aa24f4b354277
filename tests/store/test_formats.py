"""What earlier versions wrote stays readable. The data that they wrote is never changed."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest

from harness import DATA, Workspace
from tld._client import connection
from tld._protocol import fingerprints, targets
from tld._protocol.jobs import Library
from tld._protocol.model import Specialization
from tld._protocol.requests import Fetch, Fetched
from tld._store import entries, records_file
from tld._store.records import RecordedCall, Records

FORMATS = DATA / "formats"
RELEASE = DATA / "first_release"  # written by commit a153a7b
KEY = "ab" * 32
CODE = b"stands in for a shared object"
CALL = Specialization(
    "recorded",
    {"n": "64"},
    options=[{"pass_configs": "{'tl.enable_fast_math': True}"}],
    default_target="sm_90a",
    device=targets.usual_card("sm_90a"),
)


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def test_a_store_entry_of_format_1():
    library = entries.decode("library", KEY, (FORMATS / "library-v1.entry").read_bytes(), Library)
    assert (library.code, library.target) == (CODE, "sm_90a")
    assert library.signature.parameters[0].shape == ["64"]


def test_the_home_s_records_of_format_1(tmp_path):
    name = fingerprints.digest(b"/src/ops.py")[:32]
    put(tmp_path / f"records/v1/{name}.json", (FORMATS / "records-v1.json").read_bytes())
    assert Records(str(tmp_path)).of("/src/ops.py") == [RecordedCall("scale", CALL)]


def test_a_records_file_of_format_1(tmp_path):
    (entry,) = records_file.read(str(FORMATS / "records-v1.toml"))
    assert (entry.address, entry.specialization) == ("ops.py:scale", CALL)
    records_file.merge(str(tmp_path / "again.toml"), [entry])
    assert (tmp_path / "again.toml").read_text() == (FORMATS / "records-v1.toml").read_text()


def test_an_archive_of_format_1_serves_its_kernel(own_workspace, monkeypatch):
    for name in ("ops.py", "factor.py"):
        shutil.copy(FORMATS / name, own_workspace.root)
    own_workspace.here("cache", "import", FORMATS / "archive-v1.tar.gz")
    monkeypatch.setenv("TLD_HOME", str(own_workspace.home))

    context = connection.current_context()._replace(device=CALL.device)
    call = Specialization("recorded", args=["64"])
    fetched = connection.ask(
        Fetch(context, str(own_workspace.root / "ops.py"), "scale", call), Fetched
    )
    assert (fetched.key, fetched.library.code) == (KEY, CODE)


@pytest.mark.parametrize("command", [["verify"], ["prune", "--size", "0"], ["clear", "--imported"]])
def test_entries_of_an_unknown_format_are_left_alone(own_workspace, command):
    names = (f"store/v2/library/{KEY}.so", f"imported/v2/library/{KEY}.so", "records/v2/any.json")
    paths = [put(own_workspace.home / name, b"from the future") for name in names]
    own_workspace.here("cache", *command)
    assert [path.read_bytes() for path in paths] == [b"from the future"] * 3
    assert own_workspace.json("cache", "stats")["entries"] == 0


@pytest.fixture
def image(tmp_path, module_home, workspace):
    shutil.copytree(RELEASE / "app", tmp_path / "app")
    image = Workspace.at(tmp_path / "app", module_home)
    image.write("tld.toml", "no-compile = true")
    image.here("cache", "import", RELEASE / "kernels.tar.gz")
    if os.uname().machine != "x86_64":
        recompile_for_this_processor(image, workspace)
    return image


def recompile_for_this_processor(image, builder):
    for path in image.home.glob("imported/v1/library/*.so"):
        old = entries.decode("library", path.stem, path.read_bytes(), Library)
        name, argument = (
            ("scale", "n=8") if "shift" in old.device_source else ("rounded", "dtype='float32'")
        )
        (built,) = builder.json("build", f"{RELEASE}/app/ops.py:{name}", "--arg", argument)[
            "kernels"
        ]
        code = Path(built["library"]).read_bytes()
        path.write_bytes(entries.encode("library", path.stem, old._replace(code=code)))


def test_an_archive_of_the_first_release_is_served_by_address_and_by_tir(image):
    image.python_with(
        "torch",
        """
        import tld, torch
        assert tld.load("ops.py:scale")(8)(torch.ones(8))[0] == 3.5
    """,
    )
    assert image.counters()["elaborations"] == 0
    image.write(
        "main.py",
        """
        import torch, tld, ops
        assert ops.scale(8)(torch.ones(8))[0] == 3.5
        assert ops.rounded("float32")(torch.full((4,), 2.5))[0] == 2
        try:
            ops.rounded("float64")
        except tld.CompileError as error:
            print(error.diagnostics[0].code)
        """,
    )
    done = image.tld("run", "main.py")
    assert done.stdout.split() == ["no-compile"], "a kernel that only prints the same is another"
    assert "2 cached" in done.stderr
    assert image.counters()["device_compiles"] == 0


def test_a_home_of_the_first_release_opens_whole(own_workspace):
    with tarfile.open(RELEASE / "home.tar.gz") as archive:
        archive.extractall(own_workspace.home, filter="data")
    count = len(list(own_workspace.home.glob("store/v1/*/*")))
    assert own_workspace.json("cache", "stats")["entries"] == count
    assert own_workspace.here("cache", "ls").stdout.count("ops.py:") == 2
    own_workspace.here("cache", "verify")
    assert len(list(own_workspace.home.glob("store/v1/*/*"))) == count
    assert "/srv/app" in own_workspace.here("trust").stdout
