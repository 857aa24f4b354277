"""Whatever happens to the store, what is served is right, and the store mends itself."""

import os
import shutil
from pathlib import Path

import pytest

from harness import IMPORTS, Workspace, scale_kernel, wait_until


@pytest.fixture(scope="module")
def victim(tmp_path_factory, module_home):
    workspace = Workspace.at(tmp_path_factory.mktemp("store"), module_home)
    workspace.write("kernel.py", IMPORTS + scale_kernel(factor=3, jit='out_idx=[-1], target="c"'))
    return workspace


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


def test_a_loaded_kernel_outlives_the_whole_store(victim):
    victim.python("""
        import os, shutil, torch, tld
        function, x = tld.load("kernel.py"), torch.ones(256)
        kernel = function.compile()
        for folder in ("store", "scratch"):
            shutil.rmtree(os.path.join(os.environ["TLD_HOME"], folder))
        assert torch.equal(kernel(x), x * 3)
        assert torch.equal(function.compile(128)(x[:128]), x[:128] * 3)
    """)


def test_a_store_that_cannot_be_written_costs_only_persistence(victim):
    build(victim)
    store = victim.home / "store"
    shutil.rmtree(store)
    store.write_text("not a folder, so that even root cannot write there")
    try:
        victim.python("""
            import torch, tld
            assert torch.equal(tld.load("kernel.py")(384)(torch.ones(384)), torch.full((384,), 3.0))
        """)
        assert "cannot write to the store" in victim.tld("logs").stdout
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
    victim.tld("cache", "verify")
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
