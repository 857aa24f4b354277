"""What commit a153a7b stored still works. It wrote data/first_release, which never changes."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest

from harness import DATA, Workspace
from tld._protocol.jobs import Library
from tld._store import entries

RELEASE = DATA / "first_release"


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


def test_its_archive_is_served_by_address_and_by_tir(image):
    image.python("""
        import tld, torch
        assert tld.load("ops.py:scale")(8)(torch.ones(8))[0] == 3.5
    """)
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


def test_its_home_opens_whole(own_workspace):
    with tarfile.open(RELEASE / "home.tar.gz") as archive:
        archive.extractall(own_workspace.home, filter="data")
    count = len(list(own_workspace.home.glob("store/v1/*/*")))
    assert own_workspace.json("cache", "stats")["entries"] == count
    assert own_workspace.here("cache", "ls").stdout.count("ops.py:") == 2
    own_workspace.here("cache", "verify")
    assert len(list(own_workspace.home.glob("store/v1/*/*"))) == count
    assert "/srv/app" in own_workspace.here("trust").stdout
