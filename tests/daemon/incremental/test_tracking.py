"""The watcher, live kernels and the editor follow their inputs, over the scripted executor."""

import contextlib
import os
from pathlib import Path

import pytest

from followers import USER, editor, live, mend_module_during_its_import, new_key, type_in, watcher
from harness import IMPORTS, scale_kernel
from rig import until
from tld._daemon.incremental import inputs
from tld._protocol.editing import Checked, KernelUpdate, Subscribe
from tld._protocol.model import Specialization, Stage
from tld._protocol.requests import (
    Explain,
    Fetch,
    GetStatus,
    Selection,
    Serve,
    Snapshot,
)
from tld._source import scan


@pytest.fixture(params=[watcher, live, editor])
def follow(request):
    return request.param


@pytest.mark.parametrize(
    ("fault", "code"), [("crash()", "crash"), ("hang()", "timeout"), ("1 / 0", "elaboration")]
)
async def test_mending_a_module_ends_its_error(rig, follow, fault, code):
    rig.write("helper.py", fault)
    state = follow(rig, rig.write("k.py", USER))
    await until(lambda: state() == code, "the fault is shown")
    rig.write("helper.py", "FACTOR = 2")
    await new_key(state)


@pytest.mark.parametrize("folder", ["ml-packages", "link"])
async def test_a_module_elsewhere_is_followed(rig, follow, tmp_path, folder):
    helper = rig.write(tmp_path / "ml-packages/helper.py", "FACTOR = 2")
    (tmp_path / "link").mkdir()
    (tmp_path / "link/helper.py").symlink_to(helper)
    rig.context = rig.context._replace(search_path=[str(tmp_path / folder)])
    state = follow(rig, rig.write("k.py", USER))
    first = await new_key(state)
    helper.write_text("FACTOR = 3")
    await new_key(state, first)


def is_watched(folder):
    """As Linux reports it."""
    for descriptor in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            if f" ino:{folder.stat().st_ino:x} sdev:" in descriptor.read_text():
                return True
    return False


async def test_a_folder_is_watched_only_while_something_in_it_is_read(
    rig, follow, tmp_path, monkeypatch
):
    monkeypatch.setattr(inputs, "_RELEASE_SECONDS", 0.01)
    helper = rig.write(tmp_path / "far/helper.py", "FACTOR = 2")
    rig.context = rig.context._replace(search_path=[str(helper.parent)])
    state = follow(rig, rig.write("k.py", USER))
    first = await new_key(state)
    await until(lambda: is_watched(helper.parent), "the module's folder is watched")
    nearer = rig.write("helper.py", "FACTOR = 3")
    second = await new_key(state, first)
    await until(lambda: not is_watched(helper.parent), "the watch is removed")
    nearer.unlink()
    await new_key(state, second)
    helper.write_text("FACTOR = 3")
    assert await new_key(state, first) == second


async def test_explain_shows_no_unsaved_text(rig):
    path = rig.write("k.py", IMPORTS + scale_kernel(factor=111))
    await rig.build()
    state = editor(rig, path)
    saved = await new_key(state)
    await type_in(rig, path, path.read_text().replace("111", "777"))
    await new_key(state, saved)
    rig.edit("k.py", "111", "222")
    text = (await rig.ask(Explain(Selection(rig.context, ["k.py"])))).text
    assert "* 111" in text and "* 222" in text and "* 777" not in text


async def test_a_module_in_a_folder_that_is_made_later_is_found(rig, follow):
    state = follow(rig, rig.write("k.py", USER.replace("helper", "deep.helper")))
    await until(lambda: state() == "elaboration", "the import fails")
    rig.write("deep/helper.py", "FACTOR = 2")
    await new_key(state)


async def test_a_change_while_the_job_runs_is_not_missed(rig, follow):
    rig.write("helper.py", "1 / 0")
    rig.executor.gate.clear()
    state = follow(rig, rig.write("k.py", USER))
    await until(lambda: rig.executor.jobs, "the module has been read")
    rig.write("helper.py", "FACTOR = 2")
    rig.executor.gate.set()
    await new_key(state)


async def test_the_settings_are_followed(rig, follow):
    state = follow(rig, rig.write("k.py", IMPORTS + scale_kernel()))
    first = await new_key(state)
    rig.write("tld.toml", 'exclude = ["!"]')
    await until(lambda: state() == "settings", "the bad pattern is reported")
    rig.write("tld.toml", 'device-compiler = "nvcc"')
    await new_key(state, first)


@pytest.mark.parametrize("follow", [watcher, editor])
async def test_the_records_file_and_new_records_give_arguments(rig, follow):
    rig.write("tld.toml", 'records = "calls.toml"')
    rig.write("calls.toml", 'format = 1\n[[kernel]]\naddress = "k.py:scale"\nargs = { n = 384 }')
    path = rig.write("k.py", IMPORTS + scale_kernel(parameters="n"))
    state = follow(rig, path)

    def sizes():
        reports = [s.report.kernels for s in rig.received(Snapshot)] + [
            v.reports for v in rig.received(KernelUpdate)
        ]
        return state() and [report.args["n"] for report in reports[-1]]

    assert await until(sizes, "it is checked") == ["384"]
    rig.edit("calls.toml", "384", "512")
    await until(lambda: sizes() == ["512"], "the edited entry counts")
    rig.write("tld.toml", "")
    await rig.ask(Fetch(rig.context, str(path), "scale", Specialization("recorded", {"n": "64"})))
    await until(lambda: state() != "unspecialized" and sizes() == ["64"], "the new call counts")


async def test_a_watcher_that_fails_says_so_and_goes_on(rig, monkeypatch):
    path = rig.write("k.py", IMPORTS + scale_kernel())
    with monkeypatch.context() as patch:
        patch.setattr(scan, "walk", lambda *_: 1 / 0)
        state = watcher(rig, path)
        await until(lambda: state() == "toolchain", "the failure is shown")
    await rig.ask(GetStatus(wait=True))
    await new_key(state)


async def test_a_build_never_gets_the_fate_of_unsaved_text(rig):
    helper = rig.write("helper.py", "FACTOR = 2")
    rig.executor.gate.clear()
    rig.ask(Subscribe())
    await type_in(rig, helper, "hang()")
    await type_in(rig, rig.write("k.py", USER), USER)
    await until(lambda: rig.executor.jobs, "the editor's job runs")
    build = rig.build("k.py")
    await rig.ask(GetStatus())
    rig.executor.gate.set()
    assert (await build).diagnostics == []
    await until(lambda: rig.received(KernelUpdate), "the editor has its result")
    assert rig.received(KernelUpdate)[-1].diagnostics[0][0].code == "timeout"


async def test_a_check_does_not_end_on_a_module_edited_meanwhile(rig):
    user = await mend_module_during_its_import(rig)
    await until(lambda: str(user) in [end.path for end in rig.received(Checked)], "the check ends")
    end = next(end for end in rig.received(Checked) if end.path == str(user))
    updates = [
        one for one in rig.replies[: rig.replies.index(end)] if isinstance(one, KernelUpdate)
    ]
    assert not any(updates[-1].diagnostics)


async def test_the_kernel_under_edit_goes_first(rig):
    text = (
        IMPORTS
        + "SIZES = [2] * 5"
        + "".join(scale_kernel(f"k{n}", f"SIZES[{n}]") for n in range(5))
    )
    path = rig.write("k.py", text)
    await new_key(editor(rig, path))
    rig.replies.clear()
    await type_in(rig, path, text.replace("[2] * 5", "[3] * 5").replace("SIZES[4]", "SIZES[4] * 2"))
    await until(lambda: rig.received(Checked), "the check ends")
    lowered = [
        update.kernel for update in rig.received(KernelUpdate) if update.through >= Stage.LOWER
    ]
    assert lowered[0] == "k4" and len(set(lowered)) == 5


async def test_twenty_kernels_rebuild_only_what_an_edit_changes(rig):
    rig.write("helper.py", "FACTOR = 2")
    rig.write("one.py", IMPORTS + "".join(scale_kernel(f"a{n}", 100 + n) for n in range(10)))
    users = "".join(scale_kernel(f"user{n}", f"FACTOR * 10 + {n}") for n in range(3))
    others = "".join(scale_kernel(f"b{n}") for n in range(7))
    rig.write("two.py", IMPORTS + "from helper import FACTOR" + users + others)
    for step, lowerings in [
        (lambda: rig.ask(Serve(rig.context, ["."])), 20),
        (lambda: rig.edit("one.py", "* 100", "* 200"), 1),
        (lambda: rig.edit("one.py", "* 200", "* 100"), 0),
        (lambda: rig.edit("one.py", "import", "# words\nimport"), 0),
        (lambda: rig.edit("helper.py", "2", "3"), 3),
        (lambda: os.rename(rig.root / "one.py", rig.root / "uno.py"), 0),
    ]:
        before = rig.counters.copy()
        step()
        await rig.ask(GetStatus(wait=True))
        done = rig.counters - before
        assert (done["lowerings"], done["device_compiles"]) == (lowerings, lowerings)

    before = rig.counters.copy()
    assert {kernel.status for kernel in (await rig.build()).kernels} == {"cached"}
    assert rig.counters - before == {"hits": 20}
