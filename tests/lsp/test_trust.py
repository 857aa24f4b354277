"""The language server runs a folder's code only after `tld trust`."""

import json
import shutil

import pytest

from harness import DATA, IMPORTS, scale_kernel
from lsp_harness import codes, until
from lsp_harness import editor as editor

RAISES = "raise RuntimeError('this file was run')\n"
TELLS = IMPORTS + scale_kernel().replace("    @T.prim", f"    {RAISES}\n    @T.prim")


def test_trust_is_granted_listed_and_revoked(own_workspace):
    root, tld = own_workspace.root, own_workspace.tld
    own_workspace.write("inner/k.py", "")
    (root / "link").symlink_to(root / "inner")
    tld("trust", "link")
    tld("trust", ".")
    assert tld("trust").stdout.split("\n") == [str(root), str(root / "inner"), ""]
    assert f"as a part of {root}" in tld("trust", "--revoke", "inner", status=2).stderr
    assert "not a folder" in tld("trust", "inner/k.py", status=2).stderr
    assert "no such folder" in tld("trust", "absent", status=2).stderr
    tld("trust", "--revoke", ".")
    assert tld("trust").stdout == ""
    assert sorted(each.name for each in root.iterdir()) == ["inner", "link"]


def test_a_list_of_the_first_format_is_read_and_extended(own_workspace):
    own_workspace.home.mkdir()
    stored = shutil.copy(DATA / "trust/format-1.json", own_workspace.home / "trust.json")
    own_workspace.here("trust", ".")
    folders = sorted(["/srv/kernels", "/srv/other work", str(own_workspace.root)])
    assert json.loads(stored.read_text()) == {"format": 1, "folders": folders}


@pytest.mark.parametrize(
    ("stored", "said"),
    [
        ("{", "cannot read"),
        ('{"format": 1, "folders": [""]}', "not a list"),
        ('{"format": 2}', "newer"),
    ],
)
def test_a_list_that_cannot_be_read_is_left_alone(own_workspace, stored, said):
    path = own_workspace.write(own_workspace.home / "trust.json", stored)
    assert said in own_workspace.here("trust", ".", status=3).stderr
    assert path.read_text() == stored


async def test_an_untrusted_folder_is_only_read_until_it_is_trusted(editor):
    workspace = editor.workspace
    workspace.write("tld.toml", "trusted = true")
    before = workspace.counters()
    await editor.start(trusted=False, target="c")
    buffer = editor.open("k.py", TELLS)
    assert await editor.settled() == "untrusted"
    (notice,) = buffer.shown
    assert notice.code == "untrusted" and f"tld trust {workspace.root}" in notice.message
    buffer.type("def scale(", "def scale((")
    assert codes(await buffer.diagnostics()) == ["syntax"]
    buffer.type("def scale((", "def scale(")
    assert workspace.counters() == before

    workspace.here("trust", ".")
    await until(lambda: codes(buffer.shown) == ["settings"], "the settings are read")
    (workspace.root / "tld.toml").unlink()
    await until(lambda: any("was run" in d.message for d in buffer.shown), "the file is run")
    workspace.here("trust", "--revoke", ".")
    await until(lambda: codes(buffer.shown) == ["untrusted"], "the trust is gone")

    assert f"Trust {workspace.root}" in await buffer.actions("def scale")
    await editor.command("tld.trust", buffer.uri)
    assert "was run" in (await buffer.diagnostics())[0].message


async def test_only_trusted_files_that_hold_kernels_are_run(editor, tmp_path):
    outside = editor.workspace.write(tmp_path / "work-2/k.py", TELLS)
    (editor.workspace.root / "link.py").symlink_to(outside)
    await editor.start(target="c")
    before = editor.workspace.counters().get("elaborations", 0)
    plain = editor.open("plain.py", RAISES)
    mention = editor.open("mention.py", IMPORTS + "# no prim_func here\n" + RAISES)
    assert codes(await editor.open("link.py").diagnostics()) == ["untrusted"]
    assert (plain.history, mention.shown) == ([], [])
    assert editor.workspace.counters()["elaborations"] == before
