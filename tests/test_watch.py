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
def watching(workspace):
    """Starts `tld watch`, and returns a function that waits for lines. Only events drive it."""
    processes = []

    def start():
        processes.append(process := workspace.start([*TLD, "watch"], stderr=subprocess.STDOUT))

        def expect(*texts):
            lines = iter(process.stdout)
            for text in texts:
                assert any(text in line for line in lines), f"the output ended before {text!r}"

        return expect

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_it_follows_saves_renames_deletions_and_new_folders(workspace, watching):
    root = workspace.root
    workspace.write("a.py", kernel_file("first"))
    expect = watching()
    expect("a.py:first(n=256)", "watching: 1 ")

    os.replace(workspace.write("a.py.tmp", kernel_file("saved")), root / "a.py")
    expect("a.py:saved(")
    (root / "a.py").rename(root / "b.py")
    expect("b.py:saved(")
    workspace.write("new/deep/c.py", kernel_file("fresh"))
    expect("new/deep/c.py:fresh(", "watching: 2 ")
    workspace.edit("new/deep/c.py", "T.Parallel", "T.Paralel")
    expect("error[", "1 failed")
    shutil.rmtree(root / "new")
    expect("watching: 1 cached")
    workspace.write("new/deep/c.py", kernel_file("again"))
    expect("new/deep/c.py:again(")
    workspace.write("tld.toml", "jbos = 1")
    expect("did you mean `jobs`")
    workspace.write("tld.toml", 'exclude = ["new/**"]')
    expect("watching: 1 cached")


def test_it_follows_a_module_outside_the_watched_folder(workspace, watching, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "sizes.py").write_text("SIZE = 128")
    head = f"import sys\nsys.path.append({str(outside)!r})\nfrom sizes import SIZE\n"
    workspace.write("a.py", head + kernel_file("first").replace("n=256", "n=SIZE"))
    expect = watching()
    expect("first(n=128)", "watching:")
    (outside / "sizes.py").write_text("SIZE = 384")
    expect("first(n=384)")


def test_it_keeps_up_with_a_branch_switch_that_touches_500_files(workspace, watching):
    workspace.run([*GIT, "init", "--initial-branch=one"])
    for branch in ("one", "two"):
        workspace.run([*GIT, "checkout", "-b", branch])
        for number in range(497):
            workspace.write(f"{branch}/part{number % 20}/m{number}.py", f"BRANCH = {branch!r}")
        for number in range(3):
            workspace.write(f"k{number}.py", kernel_file(f"{branch}{number}"))
        workspace.run([*GIT, "add", "."])
        workspace.run([*GIT, "commit", "-m", branch])
    workspace.tld("serve")
    workspace.counters()

    workspace.run([*GIT, "checkout", "one"])

    def served():
        kernels = workspace.json("status")["kernels"]
        return [
            k["name"] for k in kernels if k["file"].startswith(str(workspace.root)) and k["key"]
        ]

    wait_until(lambda: served() == ["one0", "one1", "one2"], "the other branch is built")


def test_venvs_and_hidden_ignored_and_excluded_paths_are_skipped(workspace):
    workspace.run([*GIT, "init"])
    workspace.write(".gitignore", "build/\ngen_*.py\n!gen_kept.py")
    workspace.write("tld.toml", 'exclude = ["third_party/**"]')
    workspace.write("env/pyvenv.cfg", "")
    for path in ("env/a", ".hidden/a", "build/a", "src/gen_a", "third_party/a", "src/gen_kept"):
        workspace.write(f"{path}.py", kernel_file("kernel"))

    def found(*place):
        return [
            os.path.relpath(k["file"], workspace.root)
            for k in workspace.json("check", *place)["kernels"]
        ]

    assert found() == found("src") == ["src/gen_kept.py"]
    assert found("build") == ["build/a.py"]


def test_on_a_terminal_it_shows_a_table_over_the_diagnostics(workspace):
    workspace.write("a.py", IMPORTS + scale_kernel("good", 2) + scale_kernel("bad", "[bold]"))
    tmux = ["tmux", "-S", workspace.root / "tmux.socket"]
    workspace.run([*tmux, "new-session", "-d", "-x", "110", "-y", "30", *TLD, "watch"])
    try:
        screen = wait_until(
            lambda: "watching" in (s := workspace.run([*tmux, "capture-pane", "-p"]).stdout) and s,
            "the table has settled",
        )
    finally:
        workspace.run([*tmux, "kill-server"])
    rows = [line.split() for line in screen.splitlines()]
    assert rows[0] == ["kernel", "arguments", "state", "time", "shared", "registers"]
    assert rows[1][:2] == ["a.py:good", "n=256"]
    assert rows[1][-1].isdigit()
    assert rows[2][0] == "a.py:bad"
    assert "* [bold]" in screen
