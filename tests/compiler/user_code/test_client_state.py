"""A kernel's file sees the state of the client's process, and a change of it is noticed."""

import os
import re
import shutil
import sys

import pytest

from harness import IMPORTS, LIGHT_PYTHON, TLD, light_kernel, scale_kernel

HEAD = IMPORTS + "import ctypes, datetime, os, signal, threading, time, torch\n"


def write_kernel(workspace, code):
    workspace.write("tld.toml", "rehearse = false")
    workspace.write("k.py", HEAD + code + scale_kernel(factor="float(100 + F)"))


def seen(workspace, **variables):
    return workspace.factor(env=variables) - 100


@pytest.mark.parametrize(
    "hours",
    [
        "-time.timezone // 3600",
        "time.localtime(0).tm_hour",
        "datetime.datetime.fromtimestamp(0).hour",
    ],
)
def test_the_time_zone_is_the_clients(workspace, hours):
    write_kernel(workspace, f"F = {hours}")
    assert [seen(workspace, TZ=zone) for zone in ("XXX-1", "XXX-2")] == [1, 2]


def test_a_time_zone_that_was_not_read_repeats_nothing(workspace):
    write_kernel(workspace, "F = 1")
    seen(workspace, TZ="XXX-1")
    before = workspace.counters()
    seen(workspace, TZ="XXX-2")
    assert workspace.counters()["elaborations"] == before["elaborations"]


def test_the_cpu_affinity_is_the_clients(workspace):
    write_kernel(workspace, "F = sum(core + 1 for core in os.sched_getaffinity(0))")
    cores = os.sched_getaffinity(0)
    assert seen(workspace) == sum(core + 1 for core in cores)
    try:
        os.sched_setaffinity(0, {max(cores)})
        assert seen(workspace) == max(cores) + 1
    finally:
        os.sched_setaffinity(0, cores)


def test_torch_has_as_many_threads_as_the_clients_would(workspace):
    write_kernel(workspace, "F = torch.get_num_threads()")
    asking = [sys.executable, "-c", "import torch; print(torch.get_num_threads())"]
    variables = {"OMP_NUM_THREADS": "2"}
    with workspace.start(asking, variables) as real:
        assert seen(workspace, **variables) == int(real.stdout.read())
    assert seen(workspace, OMP_NUM_THREADS="1") == 1


def test_a_signal_makes_no_system_call_fail(workspace):
    code = """
signal.signal(signal.SIGPROF, lambda *_: None)
main, done = threading.get_ident(), threading.Event()
def interrupt():
    while not done.wait(0.0002):
        signal.pthread_kill(main, signal.SIGPROF)
thread = threading.Thread(target=interrupt)
thread.start()
F = sum(not os.path.exists(__file__) for _ in range(3000))
done.set()
thread.join()
"""
    write_kernel(workspace, code)
    assert seen(workspace) == 0


def light_value(workspace, *options, **variables):
    command = [TLD[0], *options, *TLD[1:], "inspect", "k.py", "--stage", "tir"]
    return float(re.search(r"T.float32\((.*)\)", workspace.run(command, env=variables).stdout)[1])


@pytest.mark.slow
def test_the_interpreter_starts_as_the_clients_did(own_workspace):
    """With its `-O`, and with the variables that the compiler's packages read as they load."""
    own_workspace.use_light_compiler()
    releases_gil = "tvm_ffi.get_global_func('ffi.Array').release_gil"
    head = f"import tvm_ffi\nF = 1.0 + __debug__ + 10 * {releases_gil}"
    own_workspace.write("k.py", light_kernel("F", head))
    assert light_value(own_workspace) == 12
    assert light_value(own_workspace, TVM_FFI_RELEASE_GIL_BY_DEFAULT="0") == 2
    assert light_value(own_workspace, "-O") == 11


@pytest.mark.slow
def test_an_edit_inside_a_package_that_the_compiler_has_loaded_is_noticed(own_workspace):
    """Both of a module that the server has imported, and of one that only the kernel imports."""
    own_workspace.use_light_compiler()
    installed = next(LIGHT_PYTHON.parent.parent.glob("lib/*/site-packages/tvm_ffi"))
    copy = shutil.copytree(installed, own_workspace.root / "site-packages/tvm_ffi")
    own_workspace.environ["PYTHONPATH"] = str(copy.parent)
    head = "import tvm_ffi.error, tvm_ffi.late\nF = tvm_ffi.error.F + tvm_ffi.late.F"
    own_workspace.write("k.py", light_kernel("F", head))
    early = (copy / "error.py").read_text()
    (copy / "error.py").write_text(early + "F = 10.0")
    for late in (1, 200):
        (copy / "late.py").write_text(f"F = {late}")
        assert light_value(own_workspace) == 10 + late
    (copy / "error.py").write_text(early + "F = 3000.0")
    assert light_value(own_workspace) == 3200


@pytest.mark.parametrize("folder", ["tempfile.gettempdir()", "os.environ['TMPDIR']"])
def test_a_file_in_the_clients_temporary_folder_is_read(workspace, folder):
    head = f"import os, pathlib, tempfile\nFILE = pathlib.Path({folder}, 'factor')\n"
    factor = "float(FILE.read_text()) if FILE.exists() else 9.0"
    workspace.write("k.py", IMPORTS + head + f"F = {factor}" + scale_kernel(factor="F"))
    factors = []
    for name, text in (("one", "2"), ("one", "3"), ("other", "4")):
        workspace.write(f"{name}/factor", text)
        factors.append(workspace.factor(env={"TMPDIR": str(workspace.root / name)}))
    assert factors == [2, 3, 4]
