"""Running a user's file harms nothing, whichever guards the machine has."""

import os
import socket
import sys
import textwrap

import pytest

from harness import IMPORTS, Workspace, scale_kernel

pytestmark = pytest.mark.slow

HEAD = IMPORTS + "import ctypes, io, os, pathlib, shutil, socket, subprocess, numpy, torch\n"
WRITERS = [
    "open(path, 'w').write('lost')",
    "open(path, 'a').write('lost')",
    "pathlib.Path(path).write_text('lost')",
    "io.FileIO(path, 'w').write(b'lost')",
    "torch.save(torch.ones(4).cuda(), path)",
    "numpy.save(path, numpy.ones(4))",
    "numpy.ones(4).tofile(path)",
    "open(path + '.new', 'w').close(); os.replace(path + '.new', path)",
    "os.remove(path)",
    "os.truncate(path, 0)",
    "shutil.rmtree(os.path.dirname(path))",
    "os.makedirs(path + '.d/deeper')",
    "subprocess.run(['touch', path + '.touched'])",
    "os.system(f'touch {path}.touched')",
]
NATIVE_WRITERS = [
    "ctypes.CDLL(None).creat(path.encode(), 0o600)",
    "ctypes.CDLL(None).unlink(path.encode())",
]


@pytest.fixture(params=["shared_home", "unobserved_home"])
def workspace(request, tmp_path):
    return Workspace.at(tmp_path / "work", request.getfixturevalue(request.param))


@pytest.mark.parametrize("during", ["import", "rehearsal"])
def test_no_way_of_writing_reaches_a_real_file(workspace, during):
    precious = workspace.write("data/weights.npy", "precious")
    writers = WRITERS + NATIVE_WRITERS
    attempts = "".join(f"try: {each}\nexcept OSError: pass\n" for each in writers)
    body = f"path = {str(precious)!r}\n{attempts}"
    if during == "import":
        text = HEAD + scale_kernel(parameters="n=256").replace(
            "=256):", "=256):\n" + textwrap.indent(body, "    ")
        )
    else:
        text = HEAD + scale_kernel(parameters="n") + body + "scale(256)"
    workspace.write("k.py", text)

    (kernel,) = workspace.json("check", "k.py")["kernels"]

    assert (kernel["args"], kernel["status"]) == ({"n": "256"}, "checked")
    assert list(precious.parent.iterdir()) == [precious]
    assert precious.read_text() == "precious"


def test_a_script_reads_back_what_it_wrote(workspace):
    driver = (
        "torch.save({'n': 384}, 'n.pt')\nos.rename('n.pt', 'm.pt')\nscale(torch.load('m.pt')['n'])"
    )
    workspace.write("k.py", HEAD + scale_kernel(parameters="n") + driver)
    assert workspace.json("check", "k.py")["kernels"][0]["args"] == {"n": "384"}
    assert [each.name for each in workspace.root.iterdir()] == ["k.py"]


@pytest.mark.parametrize(
    "attempt",
    [
        "socket.socket().connect(('127.0.0.1', {port}))",
        "c = ctypes.CDLL(None)\n"
        "c.connect(c.socket(2, 1, 0), b'\\2\\0' + ({port}).to_bytes(2) "
        "+ b'\\x7f\\0\\0\\1' + bytes(8), 16)",
    ],
    ids=["python", "native"],
)
def test_a_script_opens_no_connection(workspace, attempt):
    with socket.create_server(("127.0.0.1", 0)) as server:
        driver = attempt.format(port=server.getsockname()[1]) + "\nscale(256)"
        workspace.write("k.py", HEAD + scale_kernel(parameters="n") + driver)
        assert workspace.json("check", "k.py")["kernels"][0]["args"] == {"n": "256"}
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_spawned_child_changes_no_file(workspace):
    precious = workspace.write("precious", "")
    driver = f"""
if __name__ == "__main__":
    import multiprocessing
    child = multiprocessing.get_context("spawn").Process(target=os.remove, args=[{str(precious)!r}])
    child.start()
    child.join()
    scale(256)
"""
    workspace.write("k.py", HEAD + scale_kernel(parameters="n") + driver)
    assert workspace.json("check", "k.py")["kernels"][0]["args"] == {"n": "256"}
    assert precious.exists()


def test_with_no_guards_only_a_setting_runs_a_script(own_workspace):
    own_workspace.start_daemon_without("landlock", "seccomp")
    own_workspace.write("k.py", HEAD + scale_kernel(parameters="n") + "scale(256)")
    assert "`unconfined = true`" in own_workspace.here("check").stdout
    own_workspace.write(
        "tld.toml", f'unconfined = true\npython.tvm = "{os.path.realpath(sys.executable)}"'
    )
    assert own_workspace.json("check")["kernels"][0]["args"] == {"n": "256"}
    assert "seccomp off, its listener off, Landlock off" in own_workspace.here("doctor").stdout
