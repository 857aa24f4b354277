"""What earlier versions have written must stay readable. The files in data/formats never change."""

import shutil

import pytest

from harness import DATA
from tld._client import connection
from tld._protocol import fingerprints, targets
from tld._protocol.jobs import Library
from tld._protocol.model import Specialization
from tld._protocol.requests import Fetch, Fetched
from tld._store import entries, records_file
from tld._store.records import Records, Remembered

FORMATS = DATA / "formats"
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
    assert Records(str(tmp_path)).of("/src/ops.py") == [Remembered("scale", CALL)]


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
