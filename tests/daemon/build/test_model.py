"""After any sequence of edits, renames, reverts and restarts, tld serves a clean build.

The model is the text of three files. What is served is compared with what the model says it should
be, and its key with that of every other time the model was in the same state.
"""

import os
import random
import shutil
import tempfile
from pathlib import Path

import torch

import tld
from harness import IMPORTS, scale_kernel

HEADER = 'extern "C" float from_header() {{ return {header} + FLAG * 8; }}'


def walk(workspace, steps, factor, parts, restart=None):
    """Yields the kernel's file and the state after each step."""
    chance, root, name = random.Random(1), Path(tempfile.mkdtemp(dir=workspace.root)), "kernel.py"
    history = [{"own": 2, "module": 2, "header": 2, "flag": 2, "comments": 0}]
    for _ in range(steps):
        state = history[-1]
        match chance.choice(["edit"] * 4 + ["revert", "rename", "move", "restart"]):
            case "edit":
                part = chance.choice(parts)
                state = state | {part: 3 if state[part] == 2 else 2}
            case "revert":
                state = chance.choice(history[-3:])
            case "rename":
                (root / name).unlink(missing_ok=True)
                name = chance.choice(["kernel.py", "other.py"])
            case "move":
                root = root.rename(tempfile.mkdtemp(dir=workspace.root))
            case "restart" if restart and chance.random() < 0.3:
                restart(clean=chance.random() < 0.5)
        history.append(state)
        head = "#\n" * state["comments"] + IMPORTS + "from part import FROM_MODULE\n"
        files = {
            name: head + scale_kernel(factor=factor.format(**state), jit=""),
            "part.py": f"FROM_MODULE = {state['module']}",
            "part.h": HEADER.format(**state),
        }
        for file, text in files.items():
            (root / file).write_text(text)
            os.utime(root / file, ns=(0, 0))
        yield root / name, state


def test_what_is_served_computes_what_the_files_say(workspace, monkeypatch):
    monkeypatch.setenv("TLD_HOME", str(workspace.home))
    factor, keys = 'T.call_extern("float32", "from_header") * FROM_MODULE * {own}', {}
    for path, state in walk(workspace, 20, factor, ["own", "module", "header", "flag"]):
        flags = [f"-DFLAG={state['flag']}", f"-include {path.parent}/part.h"]
        kernel = tld.load(path, target="c", out_idx=-1, compile_flags=flags)()
        expected = (state["header"] + 8 * state["flag"]) * state["module"] * state["own"]
        assert kernel(torch.ones(256))[0] == expected
        assert keys.setdefault(tuple(state.values()), kernel.key) == kernel.key
    assert len(keys) > 3, "the run reached too few states to mean anything"


def test_a_long_walk_with_restarts_serves_what_the_files_say(own_scripted):
    keys, restarts = {}, []

    def restart(clean):
        restarts.append(clean)
        own_scripted.stop()
        if clean:
            shutil.rmtree(own_scripted.home / "store")
        own_scripted.start_scripted_daemon()

    parts = ["own", "module", "comments"]
    for path, state in walk(own_scripted, 150, "FROM_MODULE * {own}", parts, restart):
        (kernel,) = own_scripted.json("build", path)["kernels"]
        expected = f"* {state['module']}) * {state['own']})"
        assert expected.encode() in Path(kernel["library"]).read_bytes()
        assert keys.setdefault(expected, kernel["key"]) == kernel["key"]
    assert (len(keys), set(restarts)) == (4, {False, True})
