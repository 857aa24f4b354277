"""After any sequence of edits, renames, reverts, options and restarts, tld serves a clean build.

The model is the text of three files. What the served kernel computes is compared with what the
model says it should, and its key with that of every other time the model was in the same state.
"""

import os
import shutil
import tempfile
from pathlib import Path

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import tld
from harness import IMPORTS, scale_kernel

FACTOR = 'T.call_extern("float32", "from_header") * FROM_MODULE * {own}'
HEADER = 'extern "C" float from_header() {{ return {header} + FLAG * 8; }}'
small = st.integers(2, 3)


def machine_in(workspace, keys):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.root = Path(tempfile.mkdtemp(dir=workspace.root))
            self.name = "kernel.py"
            self.history = []
            self.write({"own": 2, "module": 2, "header": 2, "flag": 2, "comments": 0})

        def write(self, state):
            self.history.append(state)
            kernel = scale_kernel(factor=FACTOR.format(**state), jit="")
            files = {
                self.name: "#\n" * state["comments"]
                + IMPORTS
                + "from part import FROM_MODULE\n"
                + kernel,
                "part.py": f"FROM_MODULE = {state['module']}",
                "part.h": HEADER.format(**state),
            }
            for name, text in files.items():
                (self.root / name).write_text(text)
                os.utime(self.root / name, ns=(0, 0))

        @rule(part=st.sampled_from(["own", "module", "header", "flag", "comments"]), value=small)
        def edit(self, part, value):
            self.write(self.history[-1] | {part: value})

        @rule(steps=small)
        def revert(self, steps):
            self.write(self.history[max(-steps, -len(self.history))])

        @rule(name=st.sampled_from(["kernel.py", "other.py"]))
        def rename(self, name):
            (self.root / self.name).rename(self.root / name)
            self.name = name

        @rule()
        def move_the_folder(self):
            self.root = self.root.rename(tempfile.mkdtemp(dir=workspace.root))

        @rule(clean=st.booleans())
        def restart(self, clean):
            """Each costs the start of a compiler, so there are only a few."""
            if keys.setdefault(("restarts", clean), 0) < 2:
                keys["restarts", clean] += 1
                workspace.tld("stop")
                if clean:
                    shutil.rmtree(workspace.home / "store")

        @invariant()
        def serves_what_the_files_say(self):
            state = self.history[-1]
            flags = [f"-DFLAG={state['flag']}", f"-include {self.root}/part.h"]
            kernel = tld.load(self.root / self.name, target="c", out_idx=-1, compile_flags=flags)()
            expected = (state["header"] + 8 * state["flag"]) * state["module"] * state["own"]
            assert torch.equal(kernel(torch.ones(256)), torch.full((256,), float(expected)))
            inputs = tuple(value for part, value in state.items() if part != "comments")
            assert keys.setdefault(inputs, kernel.key) == kernel.key

    return Machine


def test_what_is_served_equals_a_clean_build(own_workspace, monkeypatch):
    monkeypatch.setenv("TLD_HOME", str(own_workspace.home))
    keys = {}
    seeded = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=5,
        stateful_step_count=15,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine_in(own_workspace, keys), settings=seeded)
    assert len(keys) > 5, "the run reached too few states to mean anything"
