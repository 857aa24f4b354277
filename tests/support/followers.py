"""Starts the three clients that follow a file's inputs: `tld watch`, a live kernel and an editor.

Each takes a `Rig` and a path, and returns a function that gives the `summary` of its latest result.
"""

from harness import IMPORTS, scale_kernel
from rig import until
from tld._protocol.editing import Buffer, Checked, Edit, KernelUpdate, Subscribe
from tld._protocol.model import Specialization
from tld._protocol.requests import (
    Fetch,
    Follow,
    Rebuilt,
    Snapshot,
    Watch,
)

USER = IMPORTS + "from helper import FACTOR" + scale_kernel(factor="FACTOR")


def watcher(rig, path):
    rig.ask(Watch(rig.context, ["."]))

    def state():
        last = rig.received(Snapshot)[-1:]
        return (
            last and last[0].settled and summary(last[0].report.diagnostics, last[0].report.kernels)
        )

    return state


def live(rig, path):
    rig.ask(Follow(1, Fetch(rig.context, str(path), "scale", Specialization("recorded")), ""))

    def state():
        last = [rebuilt.fetched for rebuilt in rig.received(Rebuilt)[-1:]]
        return last and summary(last[0].diagnostics, last)

    return state


def editor(rig, path):
    rig.ask(Subscribe())
    type_in(rig, path, path.read_text())

    def state():
        if not (rig.replies and isinstance(rig.replies[-1], Checked)):
            return None
        update = rig.received(KernelUpdate)[-1]
        found = [diagnostic for listed in update.diagnostics for diagnostic in listed]
        return summary([*rig.replies[-1].faults, *found], update.reports)

    return state


def type_in(rig, path, text):
    return rig.ask(Edit([Buffer(str(path), text.encode(), rig.context)]))


def summary(diagnostics, kernels):
    """The first diagnostic's code, or else the first kernel's key."""
    return diagnostics[0].code if diagnostics else kernels and kernels[0].key


async def new_key(state, old=None):
    return await until(lambda: len(now := state() or "") == 64 and now != old and now, "a new key")


async def mend_module_during_its_import(rig):
    """Mends a module after a check has read its broken text, and returns the importing file."""
    helper, user = rig.write("helper.py", "FACTOR = 2"), rig.write("k.py", USER)
    rig.executor.gate.clear()
    rig.ask(Subscribe())
    await type_in(rig, helper, "FACTOR = misspelt")
    await type_in(rig, user, USER)
    await until(lambda: rig.executor.jobs, "the module has been read")
    await type_in(rig, helper, "FACTOR = 3")
    rig.executor.gate.set()
    return user
