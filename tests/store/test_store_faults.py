"""Whatever happens to the store, what is served is right, and the store mends itself."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import tld
from harness import IMPORTS, scale_kernel, wait_until
from tld._client import connection
from tld._protocol.model import Specialization
from tld._protocol.requests import Fetch, Fetched


@pytest.fixture
def victim(own_scripted):
    own_scripted.write("kernel.py", IMPORTS + scale_kernel(factor=3))
    return own_scripted


def build(workspace):
    (kernel,) = workspace.json("build", "kernel.py", "--arg", "n=256")["kernels"]
    return kernel


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [truncate, flip, Path.unlink])
def test_every_entry_is_rebuilt_after(victim, harm):
    before = build(victim)
    sound = Path(before["library"]).read_bytes()
    for path in [each for each in (victim.home / "store").rglob("*") if each.is_file()]:
        harm(path)

    after = build(victim)

    assert (after["status"], after["key"]) == ("built", before["key"])
    assert Path(after["library"]).read_bytes() == sound


def test_a_library_planted_under_another_key_is_not_served(victim):
    right = build(victim)
    sound = Path(right["library"]).read_bytes()
    other = victim.json("build", "kernel.py", "--arg", "n=128")["kernels"][0]
    shutil.copyfile(other["library"], right["library"])
    assert Path(build(victim)["library"]).read_bytes() == sound


def test_a_loaded_kernel_outlives_its_library(workspace, monkeypatch):
    monkeypatch.setenv("TLD_HOME", str(workspace.home))
    path = workspace.write("kernel.py", IMPORTS + scale_kernel(factor=3))
    kernel = tld.load(path, target="c").compile()
    truncate(Path(workspace.json("build", "--target", "c")["kernels"][0]["library"]))
    assert kernel(torch.ones(256))[0] == 3


def test_a_store_that_cannot_be_written_costs_only_persistence(victim, monkeypatch):
    build(victim)
    store = victim.home / "store"
    shutil.rmtree(store)
    store.write_text("not a folder, so that even root cannot write there")
    try:
        (kernel,) = victim.json("build", "kernel.py", "--arg", "n=384")["kernels"]
        assert (kernel["status"], kernel["library"]) == ("built", None)
        call = Specialization("recorded", {"n": "384"})
        monkeypatch.setenv("TLD_HOME", str(victim.home))
        request = Fetch(connection.current_context(), str(victim.root / "kernel.py"), "scale", call)
        assert connection.ask(request, Fetched).library
        assert "cannot write to the store" in victim.here("logs").stdout
    finally:
        store.unlink()
    assert Path(
        victim.json("build", "kernel.py", "--arg", "n=384")["kernels"][0]["library"]
    ).exists()


def test_what_a_killed_writer_left_is_swept_away(victim):
    library = Path(build(victim)["library"])
    dead = victim.start(["true"])
    dead.communicate()
    leftover = library.with_name(f".{library.name}.{dead.pid}.tmp")
    leftover.write_bytes(b"half")
    victim.here("cache", "verify")
    assert not leftover.exists()


def test_the_least_recently_used_go_when_the_store_is_full(victim):
    def size():
        return sum(
            each.stat().st_size for each in (victim.home / "store").rglob("*") if each.is_file()
        )

    oldest = Path(build(victim)["library"])
    os.utime(oldest, (1, 1))
    limit = size()
    victim.write("tld.toml", f"cache-size = {limit}")
    try:
        newest = Path(victim.json("build", "kernel.py", "--arg", "n=640")["kernels"][0]["library"])
        wait_until(lambda: victim.counters() and size() <= limit, "the store is within its size")
    finally:
        (victim.root / "tld.toml").unlink()
    assert newest.exists()
    assert not oldest.exists()
