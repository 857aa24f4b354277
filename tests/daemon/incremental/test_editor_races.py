"""An edit may arrive at any moment of a check, and no stale error may outlast it."""

import asyncio

from followers import mend_module_during_its_import, type_in
from harness import IMPORTS, scale_kernel
from rig import until
from tld._protocol.editing import Checked, Checking, KernelUpdate, Subscribe


def about(rig, kind, path):
    return [message for message in rig.received(kind) if message.path == str(path)]


async def test_an_error_does_not_outlast_an_edit_that_comes_as_its_check_gets_its_turn(rig):
    """The check of `waiting` goes on once `leading` has failed. Each moment near that is tried."""
    broken, mended = (IMPORTS + scale_kernel(factor=factor) for factor in ("misspelt", "2"))
    waiting, leading = rig.write("waiting.py", broken), rig.write("leading.py", broken)
    rig.ask(Subscribe())
    await type_in(rig, waiting, broken)
    await until(lambda: rig.received(Checked), "the error is in the store")
    for turns in range(12):
        rig.executor.gate.clear()
        rig.replies.clear()
        type_in(rig, waiting, broken)
        type_in(rig, leading, f"{broken}# {turns}")
        await until(lambda: len(rig.received(Checking)) == 2, "both checks have begun")
        rig.executor.gate.set()
        while not about(rig, KernelUpdate, leading):
            await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        await type_in(rig, waiting, mended)
        rig.replies.clear()
        await until(lambda: about(rig, Checked, waiting), "the mended text is checked")
        assert not any(about(rig, KernelUpdate, waiting)[-1].diagnostics)


async def test_nothing_is_reported_of_a_module_that_was_edited_while_it_was_imported(rig):
    user = await mend_module_during_its_import(rig)
    await until(lambda: about(rig, Checked, user), "the check ends")
    assert {any(update.diagnostics) for update in rig.received(KernelUpdate)} == {False}
