"""`tld cache` lists, verifies, prunes and clears the store."""

import os
import shutil
from pathlib import Path

import pytest

from harness import IMPORTS, Workspace, scale_kernel


@pytest.fixture(scope="module")
def libraries(tmp_path_factory, scripted_home):
    builder = Workspace.at(tmp_path_factory.mktemp("libraries"), scripted_home)
    builder.write("ops.py", IMPORTS + scale_kernel("older") + scale_kernel("newer"))
    return [Path(each["library"]) for each in builder.json("build", "--target", "c")["kernels"]]


@pytest.fixture
def stored(own_workspace, libraries):
    """The two libraries in a store of their own, the older first."""
    folder = own_workspace.home / "store/v1/library"
    folder.mkdir(parents=True)
    paths = [Path(shutil.copy(each, folder)) for each in libraries]
    os.utime(paths[0], (1e9, 1e9))
    return paths


def test_ls_names_a_library_by_its_kernel(libraries, scripted):
    assert "ops.py:older" in scripted.here("cache", "ls").stdout


def test_stats_and_ls_describe_the_store(own_workspace, stored):
    own_workspace.write("tld.toml", 'cache-size = "3 MiB"')
    stats = own_workspace.json("cache", "stats")
    totals = {"entries": 2, "bytes": sum(each.stat().st_size for each in stored)}
    assert (stats["kinds"], stats["limit"]) == ({"library": totals}, 3 << 20)
    assert "2 entries" in own_workspace.here("cache", "stats").stdout

    listed = own_workspace.json("cache", "ls")["libraries"]
    assert [each["library"] for each in listed] == [str(stored[1]), str(stored[0])]
    assert own_workspace.here("cache", "ls").stdout.startswith(stored[1].stem[:12])
    assert not own_workspace.json("status")["running"]


def test_verify_removes_only_what_is_damaged(own_workspace, stored):
    stored[0].write_bytes(b"!" + stored[0].read_bytes()[1:])
    assert own_workspace.json("cache", "verify", status=1) == {
        "sound": 1,
        "damaged": [{"path": str(stored[0]), "fault": "its checksum is wrong"}],
    }
    assert own_workspace.json("cache", "verify") == {"sound": 1, "damaged": []}


def test_prune_keeps_the_most_recently_used_and_clear_nothing(own_workspace, stored):
    assert own_workspace.json("cache", "prune")["removed"]["entries"] == 0
    own_workspace.here("cache", "prune", "--size", stored[1].stat().st_size)
    assert [each.exists() for each in stored] == [False, True]
    own_workspace.here("cache", "clear")
    assert not stored[1].exists()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["prune", "--size", "big"], "--size must be a size"),
        (["export", "out.tar"], "nothing to export"),
        (["export", "ops.py"], "the archive's name comes first"),
        (["import", "missing.tar"], "cannot read missing.tar"),
        (["record", "ops.py"], "must end in .toml"),
    ],
)
def test_a_mistake_gets_one_line(own_workspace, command, words):
    (line,) = own_workspace.here("cache", *command, status=2).stderr.splitlines()
    assert words in line
