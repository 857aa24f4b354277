"""The watcher keeps up with what editors and git do, and `tld watch` shows it."""

import os
import shutil
import subprocess

import pytest

from harness import IMPORTS, TLD, scale_kernel, wait_until

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]


def kernel_file(name):
    return IMPORTS + scale_kernel(name, factor=2, jit='target="c"')


@pytest.fixture
def watching(scripted):
    """Starts `tld watch`, and returns a function that waits for lines. Only events drive it."""
    processes = []

    def start():
        processes.append(process := scripted.start([*TLD, "watch"], stderr=subprocess.STDOUT))

        def expect(*texts):
            lines = iter(process.stdout)
            for text in texts:
                assert any(text in line for line in lines), f"the output ended before {text!r}"

        return expect

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_it_follows_saves_renames_deletions_and_new_folders(scripted, watching):
    root = scripted.root
    scripted.write("a.py", kernel_file("first"))
    expect = watching()
    expect("a.py:first(n=256)", "watching: 1 ")

    os.replace(scripted.write("a.py.tmp", kernel_file("saved")), root / "a.py")
    expect("a.py:saved(")
    (root / "a.py").rename(root / "b.py")
    expect("b.py:saved(")
    scripted.write("new/deep/c.py", kernel_file("fresh"))
    expect("new/deep/c.py:fresh(", "watching: 2 ")
    scripted.edit("new/deep/c.py", "T.Parallel", "T.Parallel_misspelt")
    expect("error[", "1 failed")
    shutil.rmtree(root / "new")
    expect("watching: 1 cached")
    scripted.write("new/deep/c.py", kernel_file("again"))
    expect("new/deep/c.py:again(")
    scripted.write("tld.toml", "jbos = 1")
    expect("did you mean `jobs`")
    scripted.write("tld.toml", 'exclude = ["new/**"]')
    expect("watching: 1 cached")


def test_it_keeps_up_with_a_branch_switch_that_touches_500_files(scripted, watching):
    scripted.run([*GIT, "init", "--initial-branch=one"])
    for branch in ("one", "two"):
        scripted.run([*GIT, "checkout", "-b", branch])
        for number in range(497):
            scripted.write(f"{branch}/part{number % 20}/m{number}.py", f"BRANCH = {branch!r}")
        for number in range(3):
            scripted.write(f"k{number}.py", kernel_file(f"{branch}{number}"))
        scripted.run([*GIT, "add", "."])
        scripted.run([*GIT, "commit", "-m", branch])
    scripted.here("serve")
    scripted.counters()

    scripted.run([*GIT, "checkout", "one"])

    def served():
        kernels = scripted.json("status")["kernels"]
        return [k["name"] for k in kernels if k["file"].startswith(str(scripted.root)) and k["key"]]

    wait_until(lambda: served() == ["one0", "one1", "one2"], "the other branch is built")


def test_venvs_and_hidden_ignored_and_excluded_paths_are_skipped(scripted):
    scripted.run([*GIT, "init"])
    scripted.write(".gitignore", "build/\ngen_*.py\n!gen_kept.py")
    scripted.write("tld.toml", 'exclude = ["third_party/**"]')
    scripted.write("env/pyvenv.cfg", "")
    for path in ("env/a", ".hidden/a", "build/a", "src/gen_a", "third_party/a", "src/gen_kept"):
        scripted.write(f"{path}.py", kernel_file("kernel"))

    def found(*place):
        return [
            os.path.relpath(k["file"], scripted.root)
            for k in scripted.json("check", *place)["kernels"]
        ]

    assert found() == found("src") == ["src/gen_kept.py"]
    assert found("build") == ["build/a.py"]


def test_on_a_terminal_it_shows_a_table_over_the_diagnostics(scripted):
    scripted.write("a.py", IMPORTS + scale_kernel("good", 2) + scale_kernel("bad", "[bold]"))
    tmux = ["tmux", "-S", scripted.root / "tmux.socket"]
    scripted.run([*tmux, "new-session", "-d", "-x", "110", "-y", "30", *TLD, "watch"])
    try:
        screen = wait_until(
            lambda: "watching" in (s := scripted.run([*tmux, "capture-pane", "-p"]).stdout) and s,
            "the table has settled",
        )
    finally:
        scripted.run([*tmux, "kill-server"])
    rows = [line.split() for line in screen.splitlines()]
    assert rows[0] == ["kernel", "arguments", "state", "time", "shared", "registers"]
    assert rows[1][:2] == ["a.py:good", "n=256"]
    assert rows[1][-1].isdigit()
    assert rows[2][0] == "a.py:bad"
    assert "* [bold]" in screen
