"""A file that is reached through a symbolic link is imported at the link's place, as by Python."""

import os
import random
import shutil
from pathlib import Path

import pytest

from followers import USER, live, new_key, summary
from followers import editor as scripted_editor
from harness import IMPORTS, scale_kernel
from lsp_harness import codes
from lsp_harness import editor as editor
from rig import until
from tld import _paths
from tld._protocol.model import Specialization
from tld._protocol.requests import Fetch, GetStatus, Resolve, Snapshot, Watch, WriteRecords

FOR_CPU = 'out_idx=[-1], target="c"'
RELATIVE = IMPORTS + "from .c import V" + scale_kernel(factor="V", jit=FOR_CPU)


def link(path, target):
    """Makes or moves a link in one step, as a deployment does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name("new link").symlink_to(target)
    path.with_name("new link").replace(path)


def releases(workspace, kernel=USER):
    for number in (1, 2):
        workspace.write(f".releases/r{number}/k.py", kernel)
        workspace.write(f".releases/r{number}/helper.py", f"FACTOR = {number}.0")
    link(workspace.root / "current", ".releases/r1")
    return workspace.root / "current/k.py"


def linked_layouts(workspace):
    """Python gives V = 1 for each of the modules that it returns, and their targets see 2."""
    root = workspace.root
    for folder, value in [("pk", 1.0), (".shared", 2.0)]:
        workspace.write(f"{folder}/__init__.py", "")
        workspace.write(f"{folder}/c.py", f"V = {value}")
    link(root / "pk/k.py", workspace.write(".shared/k.py", RELATIVE))
    workspace.write(".shared/sub/__init__.py", "")
    workspace.write(".shared/sub/k.py", RELATIVE.replace("from .c", "from ..c"))
    link(root / "pk/sub", "../.shared/sub")
    link(root / "snapshots/0a1b/k.py", workspace.write(".blobs/9f8e", RELATIVE))
    link(root / "snapshots/0a1b/c.py", workspace.write(".blobs/e69d", "V = 1.0"))
    return ["pk/k.py", "pk/sub/k.py", "snapshots/0a1b/k.py"]


def test_paths_keep_their_links_and_mean_what_the_system_says(tmp_path):
    draw, root = random.Random(0), tmp_path.resolve()
    (root / "a/b/c").mkdir(parents=True)
    for name, target in {"l": "a/b", "a/l": "../l/c", "a/b/l": root / "a", "loop": "loop"}.items():
        (root / name).symlink_to(target)
    names = ["a", "b", "c", "l", "l", "..", ".", ""]
    paths = {"/".join([str(root), *draw.choices(names, k=draw.randrange(7))]) for _ in range(3000)}
    existing = list(filter(os.path.exists, paths))
    assert len(existing) > 200
    for path in existing:
        assert os.path.samefile(_paths.absolute(path), path)
        assert ".." in path or _paths.absolute(path) == os.path.normpath(path)
        assert _paths.deciding_entries(path)[-1] == os.path.realpath(path)
    expected = [root / "l", root / "a/b/l", root / "a/absent"]
    assert _paths.deciding_entries(f"{root}/l/l/absent/k.py") == list(map(str, expected))
    assert set(_paths.deciding_entries(f"{root}/loop/k.py")) == {f"{root}/loop", str(root)}


def test_every_interface_imports_at_the_links_place(workspace):
    files = linked_layouts(workspace)
    workspace.write("tld.toml", 'records = "calls.toml"')
    workspace.write(
        "run.py",
        f"""
        import importlib, torch, tld
        for file in {files}:
            module = file.removesuffix(".py").replace("/", ".")
            kernels = [importlib.import_module(module).scale(128), tld.load(file).compile(384)]
            if file.startswith("pk"):
                kernels.append(tld.load(module + ":scale").compile(384))
            for kernel, n in zip(kernels, [128, 384, 384]):
                print(float(kernel(torch.ones(n))[0]))
        """,
    )
    assert workspace.tld("run", "run.py").stdout.split() == ["1.0"] * 8

    for places in ["pk", "snapshots"], ["calls.toml"]:
        kernels = workspace.json("build", *places)["kernels"]
        assert {(k["file"], k["args"]["n"], k["status"]) for k in kernels} == {
            (str(workspace.root / file), n, "cached") for file in files for n in ("128", "384")
        }


def test_the_tests_of_a_linked_file_give_it_arguments(workspace):
    linked_layouts(workspace)
    workspace.edit(".shared/k.py", "n=256", "n")
    workspace.write("tld.toml", "")
    test = "from pk.k import scale\ndef test_scale():\n    scale(640)\n"
    link(workspace.root / "test_k.py", workspace.write(".blobs/77aa", test))
    (kernel,) = workspace.json("check", "pk/k.py")["kernels"]
    assert (kernel["args"], kernel["file"]) == ({"n": "640"}, str(workspace.root / "pk/k.py"))


async def test_the_editor_imports_at_the_links_place(editor):
    files = linked_layouts(editor.workspace)
    editor.workspace.write(".shared/c.py", "V = 1 / 0")
    await editor.start(target="c")
    for file in files:
        assert await editor.open(file).diagnostics() == []
    editor.open("snapshots/0a1b/c.py").type("V =", "W =")
    snapshot = editor.workspace.root / files[-1]
    await until(lambda: codes(editor.shown_in(snapshot)) == ["import"], "the unsaved text counts")


async def test_a_link_to_a_trusted_file_does_not_run_its_own_neighbours(editor, tmp_path):
    trusted = editor.workspace.write(tmp_path / "trusted/k.py", RELATIVE)
    editor.workspace.here("trust", trusted.parent)
    link(editor.workspace.root / "k.py", trusted)
    await editor.start(trusted=False, target="c")
    (notice,) = await editor.open("k.py").diagnostics()
    assert notice.code == "untrusted" and f"tld trust {editor.workspace.root}" in notice.message


async def test_a_loaded_function_compiles_what_its_link_leads_to_now(rig):
    releases(rig)
    resolved = await rig.ask(Resolve(rig.context, "current/k.py"))
    fetch = Fetch(rig.context, resolved.file, resolved.name, Specialization("recorded"))
    assert b"* 1.0" in (await rig.ask(fetch)).library.code
    link(rig.root / "current", ".releases/r2")
    assert b"* 2.0" in (await rig.ask(fetch)).library.code


def watching(address):
    def watcher(rig, path):
        rig.ask(Watch(rig.context, [address]))

        def state():
            last = rig.received(Snapshot)[-1:]
            return last and last[0].settled and summary([], last[0].report.kernels)

        return state

    return watcher


@pytest.mark.parametrize(
    "follow", [watching("current"), watching("current/k.py"), live, scripted_editor]
)
async def test_a_link_that_is_moved_is_followed(rig, follow):
    path = releases(rig)
    link(rig.root / ".releases/latest", "r1")
    link(rig.root / "current", ".releases/latest")
    state = follow(rig, path)
    first = await new_key(state)
    link(rig.root / ".releases/latest", "r2")
    second = await new_key(state, first)
    rig.write(".releases/r2/helper.py", "FACTOR = 3.0")
    third = await new_key(state, second)

    shutil.copytree(rig.root / ".releases/r2", rig.root / ".releases/r3")
    link(rig.root / "current", ".releases/r3")
    await rig.ask(GetStatus(wait=True))
    rig.write(".releases/r3/helper.py", "FACTOR = 1.0")
    assert await new_key(state, third) == first


async def test_a_folder_is_searched_through_links_to_packages_only(rig):
    def found():
        last = rig.received(Snapshot)[-1:]
        kernels = last[0].report.kernels if last and last[0].settled else []
        return {str(Path(kernel.file).relative_to(rig.root)) for kernel in kernels}

    for folder in ("pk", ".package", ".data"):
        rig.write(f"{folder}/k.py", IMPORTS + scale_kernel())
    rig.write("pk/__init__.py", "")
    rig.write(".package/__init__.py", "")
    for name, target in {"pk/alias.py": "k.py", "data": ".data", ".package/up": "../pk"}.items():
        link(rig.root / name, target)
    rig.ask(Watch(rig.context, ["."]))
    await until(lambda: found() == {"pk/k.py"}, "the plain file is built")
    link(rig.root / "pk/sub", "../.package")
    await until(lambda: found() == {"pk/k.py", "pk/sub/k.py"}, "the linked package is built")
    (rig.root / "pk/sub").unlink()
    await until(lambda: found() == {"pk/k.py"}, "the linked package is forgotten")


async def test_a_project_has_the_same_calls_and_settings_by_any_way_to_it(rig, tmp_path):
    rig.write("tld.toml", '[[kernel]]\naddress = "ops/k.py"\nargs = { n = 384 }')
    rig.write("ops/k.py", IMPORTS + scale_kernel(parameters="n"))
    link(tmp_path / "project", rig.root)
    link(tmp_path / "ops", rig.root / "ops")
    inside, rig.context = rig.context, rig.context._replace(cwd=str(tmp_path))
    call = Specialization("recorded", {"n": "64"})
    await rig.ask(Fetch(rig.context, f"{tmp_path}/project/ops/k.py", "scale", call))
    for address in ("work/ops/k.py", "project/ops/k.py", "ops/k.py"):
        assert {k.args["n"] for k in (await rig.build(address)).kernels} == {"64", "384"}
    written = await rig.ask(WriteRecords(inside, None))
    assert 'address = "ops/k.py:scale"' in Path(written.path).read_text()


def test_an_archive_is_held_against_what_the_link_leads_to_now(workspace, tmp_path):
    reads = "import pathlib\nV = float((pathlib.Path(__file__).resolve().parent / 'v').read_text())"
    releases(workspace, IMPORTS + reads + scale_kernel(factor="V", jit=FOR_CPU))
    workspace.write(".releases/r1/v", "1")
    workspace.write(".releases/r2/v", "2")
    workspace.here("cache", "export", tmp_path / "a.tar", "current/k.py")
    workspace.here("cache", "import", tmp_path / "a.tar")
    program = """
        import os, torch, tld
        function = tld.load("current/k.py")
        print(float(function.compile()(torch.ones(256))[0]))
        os.unlink("current")
        os.symlink(".releases/r2", "current")
        print(float(function.compile()(torch.ones(256))[0]))
    """
    try:
        assert workspace.python_with("torch", program).stdout.split() == ["1.0", "2.0"]
    finally:
        shutil.rmtree(workspace.home / "imported")
