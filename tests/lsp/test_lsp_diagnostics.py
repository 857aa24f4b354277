"""The editor shows diagnostics in the right places and order, and keeps them up to date."""

import asyncio
import os
import signal
import sys

import pytest
from lsprotocol import types

from harness import IMPORTS, fresh_number, light_kernel, scale_kernel
from lsp_harness import Editor, codes, until
from lsp_harness import editor as editor

ERROR = types.DiagnosticSeverity.Error
# Elaborates and lowers; only the device compiler objects.
UNKNOWN_CALL = 'T.call_extern("float32", "no_such_function", 1.0)'
MACRO = f"""{IMPORTS}
@T.macro
def double(y, x, i):
    y[i] = x[i] * 2
"""
USES_MACRO = f"""{IMPORTS}from helpers import double

@tilelang.jit(out_idx=[-1])
def user(n=128):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(n):
                double(y, x, i)

    return main
"""


async def test_a_typed_mistake_appears_on_its_line_and_goes_when_mended(editor):
    await editor.start()
    buffer = editor.open("scale.py", IMPORTS + scale_kernel(factor="2.0"))
    assert await buffer.diagnostics() == []
    buffer.type("* 2.0", "* missing")
    (found,) = await buffer.diagnostics()
    assert (found.severity, found.source) == (ERROR, "tld")
    assert found.range.start.line == buffer.at("missing").line
    assert "missing" in found.message
    assert editor.workspace.json("check", "scale.py")["diagnostics"] == [], "the disk is its own"
    buffer.type("* missing", "* 2.0")
    assert await buffer.diagnostics() == []
    buffer.type("def scale(", "def scale((")
    assert codes(await buffer.diagnostics()) == ["syntax"]
    buffer.close()
    buffer = editor.open("scale.py", buffer.text)  # as when an editor reloads a file
    assert codes(await buffer.diagnostics()) == ["syntax"]
    buffer.close()
    await until(lambda: not buffer.shown, "a closed file's diagnostics are gone")


async def test_stages_arrive_in_order_and_do_not_flicker(editor):
    await editor.start()
    late = scale_kernel("late", f"{fresh_number()} * {UNKNOWN_CALL}")
    buffer = editor.open("two.py", IMPORTS + scale_kernel("early", "missing") + late)
    early, last = await buffer.diagnostics()
    assert last.range.start.line == buffer.at("no_such_function").line
    assert len(buffer.history[0].diagnostics) == 1, "elaboration does not wait for the compiler"
    seen = len(buffer.history)
    buffer.type(IMPORTS, IMPORTS + "# one\n# two\n")
    buffer.type("x[block * 128 + i] * missing", "x[block * 128 + i] * absent")
    moved = await buffer.diagnostics()
    assert [d.range.start.line - 2 for d in moved] == [d.range.start.line for d in (early, last)]
    assert "absent" in moved[0].message
    assert {len(each.diagnostics) for each in buffer.history[seen:]} == {2}


async def test_quick_edits_end_in_the_last_text_and_leave_no_jobs(editor):
    await editor.start(target="c")
    template = IMPORTS + scale_kernel(factor="FACTOR")
    buffer = editor.open("quick.py", template.replace("FACTOR", "2.0"))
    await buffer.diagnostics()
    for number in range(300):
        buffer.set(template.replace("FACTOR", f"name_{number}"))
        await asyncio.sleep(0.1 if number % 60 == 0 else 0)  # a typist's pauses
    (found,) = await buffer.diagnostics()
    assert "name_299" in found.message
    versions = [each.version for each in buffer.history]
    assert versions == sorted(versions)
    for each in buffer.history:
        assert all(f"name_{each.version - 2}" in d.message for d in each.diagnostics)
    assert editor.workspace.json("status")["jobs"] == {"running": 0, "queued": 0}


async def test_importers_follow_a_module_saved_or_not(editor):
    await editor.start(target="c")
    helpers = editor.workspace.write("helpers.py", MACRO)
    user = editor.open("user.py", USES_MACRO)
    assert await user.diagnostics() == []

    editor.workspace.edit("helpers.py", "* 2", "* on_disk")
    (found,) = await until(lambda: editor.shown_in(helpers), "the change on disk is noticed")
    assert "on_disk" in found.message
    (echo,) = user.shown
    assert echo.range.start.line == user.at("double(y, x, i)").line
    assert echo.related_information[0].location.uri == helpers.as_uri()

    module = editor.open("helpers.py")
    module.type("on_disk", "unsaved")
    (found,) = await module.diagnostics()
    assert "unsaved" in found.message
    assert all(
        "unsaved" in d.message for p in module.history if p.version == 2 for d in p.diagnostics
    )
    assert found.range.start.line == module.at("unsaved").line
    assert user.uri in [each.location.uri for each in found.related_information]
    assert [each.range.start.line for each in user.shown] == [user.at("double(y, x, i)").line]

    module.type("i):", "i)")
    (found,) = await module.diagnostics()
    assert found.range.start.line == module.at("def double").line and "':'" in found.message
    assert [each.range.start.line for each in user.shown] == [user.at("from helpers").line]
    module.type("i)\n", "i):\n")
    module.type("unsaved", "3")
    assert await module.diagnostics() == user.shown == []
    module.close()
    await until(lambda: user.shown, "the text on disk counts again")


async def test_an_error_on_the_line_under_edit_comes_after_a_pause(editor):
    await editor.start(target="c")
    buffer = editor.open("pause.py", IMPORTS + scale_kernel(factor="2.0"))
    await buffer.diagnostics()
    buffer.type("* 2.0", "* missing")
    await until(lambda: buffer.shown, "the error is shown, with no save and no other edit")


async def test_an_open_file_is_checked_after_it_is_deleted(editor):
    await editor.start(target="c")
    buffer = editor.open("gone.py", IMPORTS + scale_kernel(factor="missing"))
    await buffer.diagnostics()
    buffer.path.unlink()
    buffer.type("missing", "2.0")
    assert await buffer.diagnostics() == []


async def test_the_status_names_what_is_not_checked(editor):
    async def message_with(name, text):
        buffer = editor.open(name, text)
        assert await editor.settled() == "ready"
        said = (await editor.request("tld/status")).message
        buffer.close()
        return said

    await editor.start(target="c")
    sound = IMPORTS + scale_kernel(factor="2.0")
    assert await message_with("k.py", sound) == "every open kernel is checked"
    assert await message_with("k.py", sound + "(") == "not checked: k.py (it does not parse)"
    assert "big.py (it is over 8 MiB)" in await message_with("big.py", sound + "#" * (9 << 20))


async def test_a_plain_editor_gets_only_what_it_has_declared(editor):
    hover = types.HoverClientCapabilities(content_format=[types.MarkupKind.PlainText])
    declared = types.ClientCapabilities(
        text_document=types.TextDocumentClientCapabilities(hover=hover),
        general=types.GeneralClientCapabilities(),
    )
    await editor.start(capabilities=declared, target="c")
    editor.workspace.write("helpers.py", MACRO)
    buffer = editor.open("user.py", USES_MACRO)
    await buffer.diagnostics()
    shown = await buffer.hover("double(y")
    assert "\nTIR\ny[i] = x[i] * T.float32(2.0)" in shown and "`" not in shown
    found = await editor.client.text_document_document_symbol_async(
        types.DocumentSymbolParams(buffer.id)
    )
    assert isinstance(found[0], types.SymbolInformation)
    assert await buffer.actions("def user") == {}
    editor.workspace.edit("helpers.py", "* 2", "* missing")
    (found,) = await until(lambda: buffer.shown, "the error is shown")
    assert not found.related_information and "helpers.py:6" in found.message


async def test_saving_finds_the_work_done(editor):
    await editor.start()
    buffer = editor.open("saved.py", IMPORTS + scale_kernel(factor="2.0"))
    buffer.type("2.0", str(fresh_number()))
    await buffer.diagnostics()
    before = editor.workspace.counters()
    editor.workspace.write("saved.py", buffer.text)
    editor.workspace.here("build", "saved.py", "--target", "sm_90a")
    assert editor.workspace.work_since(before) == (0, 0)


@pytest.mark.parametrize(("encoding", "width"), [("utf-8", 6), ("utf-16", 3), ("utf-32", 2)])
async def test_columns_are_in_the_negotiated_units(editor, encoding, width):
    await editor.start(encoding=encoding, target="c")
    assert editor.initialized.capabilities.position_encoding == encoding
    # Neither a form feed nor U+2028 ends a line.
    text = IMPORTS + "# \f \u2028\n" + scale_kernel(factor='len("é😀") * n * missing')
    buffer = editor.open("wide.py", text.replace("\n", "\r\n").encode())
    (found,) = await buffer.diagnostics()
    place = buffer.at("missing")
    assert found.range.end == types.Position(place.line, place.character - 2 + width + 7)
    buffer.type("missing", "2")
    await buffer.diagnostics()
    place = buffer.at("$0n * 2")
    assert "n = 256" in await buffer.hover(types.Position(place.line, place.character - 2 + width))


async def test_paths_through_a_link_keep_the_editors_spelling(editor):
    root = editor.workspace.root
    editor.workspace.write("real/helpers.py", MACRO.replace("* 2", "* missing"))
    editor.workspace.write("real/user.py", USES_MACRO)
    (root / "a link é").symlink_to(root / "real")
    await editor.start([root / "a link é"], target="c")
    assert await editor.open("a link é/user.py").diagnostics()
    assert editor.shown_in(root / "a link é/helpers.py")
    assert not [each.uri for each in editor.published if "/real/" in each.uri]


async def test_settings_come_from_the_disk_and_the_editor(editor):
    await editor.start(target="c")
    buffer = editor.open("set.py", IMPORTS + scale_kernel(factor="missing"))
    assert await buffer.diagnostics()
    editor.workspace.write("tld.toml", "taget = 'c'")
    await until(lambda: codes(buffer.shown) == ["settings"], "the bad settings are reported")
    assert "did you mean `target`" in buffer.shown[0].message
    editor.workspace.write("tld.toml", "exclude = ['set.py']")
    await until(lambda: not buffer.shown, "the file is excluded")
    editor.client.set_configuration({"jobs": 0}, section="tld")
    editor.client.workspace_did_change_configuration(types.DidChangeConfigurationParams(None))
    (found,) = await until(lambda: buffer.shown, "the editor's bad settings are reported")
    assert "the editor's settings: `jobs`" in found.message


async def test_each_folder_has_its_own_interpreter(editor):
    root = editor.workspace.root
    lost = root / "second/lost/python"
    editor.client.set_configuration(
        {"interpreter": sys.executable}, section="tld", scope_uri=(root / "first").as_uri()
    )
    editor.client.set_configuration(
        {"interpreter": "lost/python"}, section="tld", scope_uri=(root / "second").as_uri()
    )
    for folder in ("first", "second"):
        editor.workspace.write(f"{folder}/k.py", IMPORTS + scale_kernel(factor="2.0"))
    await editor.start([root / "first"], target="c")
    first, second = editor.open("first/k.py"), editor.open("second/k.py")
    assert await first.diagnostics() == []
    assert codes(second.shown) == ["untrusted"], "the editor vouches only for its folders"
    added = [types.WorkspaceFolder((root / "second").as_uri(), "second")]
    editor.client.workspace_did_change_workspace_folders(
        types.DidChangeWorkspaceFoldersParams(types.WorkspaceFoldersChangeEvent(added, []))
    )
    (found,) = await second.diagnostics()
    assert found.code == "toolchain" and str(lost) in found.message
    assert first.shown == []


@pytest.mark.slow
async def test_it_reconnects_and_respects_a_stop(own_workspace):
    own_workspace.use_light_compiler()
    own_workspace.write("values.py", "")
    editor = await Editor(own_workspace).start()
    try:
        buffer = editor.open("k.py", light_kernel("missing", "from values import *"))
        pid = await until(lambda: own_workspace.json("status")["pid"], "the daemon is up")
        os.kill(pid, signal.SIGKILL)
        (found,) = await buffer.diagnostics()
        assert "missing" in found.message
        own_workspace.here("stop")

        async def is_idle():
            return await editor.settled() == "idle"

        await until(is_idle, "the loss is noticed")
        assert not own_workspace.json("status")["running"]
        own_workspace.write("values.py", "missing = 1")
        await until(lambda: not buffer.shown, "the change on disk is noticed")
        buffer.type("def fill(", "def fill((")
        assert codes(await buffer.diagnostics()) == ["syntax"]
        begun, *_, ended = next(iter(editor.client.progress_reports.values()))
        assert "k.py" in begun.message and ended.kind == "end"
    finally:
        await editor.stop()
