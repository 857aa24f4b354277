"""`tld watch --run` reruns a script after each change."""

import contextlib
import subprocess

import psutil
import pytest

from harness import IMPORTS, TLD, scale_kernel, wait_until

FROM_FILE = 'factor = float(open("factor.txt").read())'
SCRIPT = """
import subprocess, sys
preloaded = "tilelang" in sys.modules
import torch
from kernel import scale
from options import HANGS

def say(*words):  # in one write, since the watcher prints too
    print(" ".join(map(str, words)) + "\\n", end="", flush=True)

say("result", scale()(torch.ones(256, device=sys.argv[1]))[0].item(), preloaded)
if HANGS:
    say("child", subprocess.Popen(["sleep", "600"]).pid)
    say("read", input())
    input()
"""


@contextlib.contextmanager
def watching(workspace, device, env, script=SCRIPT):
    workspace.write("kernel.py", IMPORTS + scale_kernel(factor=3.25))
    workspace.write("options.py", "HANGS = 0")
    workspace.write("check.py", script)
    command = [*TLD, "watch", "--run", f"check.py {device}"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with workspace.start(command, env, **pipes) as watcher:
        try:
            yield watcher
        finally:
            watcher.terminate()


def next_line(watcher, *starts):
    lines = []
    for line in watcher.stdout:
        lines.append(line)
        if line.startswith(starts):
            return line.strip()
        assert "exited with status" not in line, "".join(lines)
    raise AssertionError("".join(lines))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_change_reruns_the_script_and_stops_the_run_before(workspace):
    with watching(workspace, "cpu", {"TILELANG_DEFAULT_TARGET": "c"}) as watcher:
        assert next_line(watcher, "result") == "result 3.25 True"
        assert "1 kernel" in next_line(watcher, "tld: check.py finished")

        workspace.edit("kernel.py", "3.25", "4.25")
        assert next_line(watcher, "result") == "result 4.25 True"

        workspace.write("factor.txt", "5.25")
        workspace.write("kernel.py", IMPORTS + FROM_FILE + scale_kernel(factor="factor"))
        assert next_line(watcher, "result") == "result 5.25 True"
        next_line(watcher, "tld: check.py finished")
        workspace.counters()
        workspace.write("factor.txt", "6.25")
        assert next_line(watcher, "result") == "result 6.25 True"

        workspace.edit("options.py", "0", "1")
        child = int(next_line(watcher, "child").split()[1])
        print("typed", file=watcher.stdin, flush=True)
        assert next_line(watcher, "read") == "read typed"

        workspace.write("check.py", "1 / 0")
        assert next_line(watcher, "tld: check.py").startswith("tld: check.py was stopped")
        assert is_gone(child)
        assert "check.py" in next_line(watcher, "  File")  # and no frame of tld's before it
        assert "exited with status 1" in next_line(watcher, "tld: check.py")
        (server,) = psutil.Process(watcher.pid).children()
    wait_until(lambda: is_gone(server.pid), "the warm process has left")


def test_a_variable_that_the_script_sets_before_its_imports_takes_effect(workspace):
    script = """
        import os
        os.environ["TL_TEMPLATE_PATH"] = "/my/templates"
        from tilelang.contrib import nvcc
        print(f"result {nvcc.TILELANG_TEMPLATE_PATH}\\n", end="", flush=True)
    """
    with watching(workspace, "cpu", {"TILELANG_DEFAULT_TARGET": "c"}, script) as watcher:
        assert next_line(watcher, "result") == "result /my/templates"


def test_a_script_that_is_not_there(workspace):
    assert (
        "no such script: absent.py" in workspace.tld("watch", "--run", "absent.py", status=2).stderr
    )


@pytest.mark.gpu
def test_each_run_has_the_gpu(workspace):
    with watching(workspace, "cuda", {}) as watcher:
        assert next_line(watcher, "result") == "result 3.25 True"
        workspace.edit("kernel.py", "3.25", "4.25")
        assert next_line(watcher, "result") == "result 4.25 True"
