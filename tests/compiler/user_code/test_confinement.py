"""Running a user's file harms nothing, whichever guards the machine has."""

import os
import socket
import subprocess
import sys

import pytest

from harness import IMPORTS, SUPPORT, scale_kernel
from plain_workers import kernel, value_of

HEAD = "import ctypes, io, os, pathlib, shutil, socket, subprocess, numpy, torch\n"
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


# By layer: what the machine lacks anyway, code that sets F, and F with the layer and without it.
# "pretence" means that tld has noticed a refusal, and will not serve the kernel.
ONLY_THIS_LAYER = {
    "mirror": ([], "open('new', 'w').write('kept'); F = open('new').read()", "kept", "pretence"),
    "observer": ([], "F = libc.creat(b'new', 0o600)", "pretence", -1),
    "landlock": (
        ["observer"],
        "F = libc.creat(os.environ['TMPDIR'].encode() + b'/compiled', 0o600) > 0",
        True,
        False,
    ),
    "seccomp": (["observer"], "F = libc.chmod(b'precious', 0o600)", -1, 0),
    "audit": (
        ["observer", "landlock", "seccomp"],
        "F = os.truncate('precious', 0)",
        "pretence",
        None,
    ),
}


@pytest.fixture(params=[[], ["observer", "landlock"]], ids=["observed", "seccomp alone"])
def confined(request, plain):
    plain.without = request.param
    return plain


def attempts_on(path):
    attempts = "".join(f"try: {each}\nexcept OSError: pass\n" for each in WRITERS + NATIVE_WRITERS)
    return f"path = {str(path)!r}\n{attempts}"


@pytest.mark.parametrize("during", ["import", "rehearsal"])
def test_no_way_of_writing_reaches_a_real_file(confined, during):
    precious = confined.write("data/weights.npy", "precious")
    if during == "import":
        assert confined.value(HEAD + kernel("n", "n=256", inside=attempts_on(precious))) == 256
    else:
        text = HEAD + kernel("n", "n") + attempts_on(precious) + "scale(256)"
        assert confined.rehearsed_values(text) == [256]
    assert list(precious.parent.iterdir()) == [precious]
    assert precious.read_text() == "precious"


def test_a_check_of_a_script_that_writes_changes_no_file(workspace):
    precious = workspace.write("data/weights.npy", "precious")
    script = attempts_on(precious) + "scale(256)"
    workspace.write("k.py", IMPORTS + HEAD + scale_kernel(parameters="n") + script)

    (checked,) = workspace.json("check", "k.py")["kernels"]

    assert (checked["args"], checked["status"]) == ({"n": "256"}, "checked")
    assert list(precious.parent.iterdir()) == [precious]
    assert precious.read_text() == "precious"


@pytest.mark.parametrize("layer", ONLY_THIS_LAYER)
def test_each_layer_is_needed(plain, layer):
    lacking, code, with_it, without_it = ONLY_THIS_LAYER[layer]
    plain.write("precious", "precious")
    attempt = f"libc = ctypes.CDLL(None)\ntry: {code}\nexcept OSError: F = 'refused'"
    plain.write("k.py", HEAD + kernel("F", inside=attempt))
    outcomes = []
    for plain.without in (lacking, [*lacking, layer]):
        result = plain.elaborate()
        outcomes.append("pretence" if result.unservable else value_of(result))
    assert outcomes == [with_it, without_it]


@pytest.mark.parametrize(
    ("lacking", "guards"),
    [(["listener"], "False True True"), (["landlock", "listener"], "False False True")],
)
def test_the_guards_of_a_machine_are_found(tmp_path, lacking, guards):
    probe = "from tld_compiler.user_code.sandbox.guards import Sandbox; print(*Sandbox('.').guards)"
    command = [
        sys.executable,
        SUPPORT / "restricted.py",
        *lacking,
        "--",
        sys.executable,
        "-c",
        probe,
    ]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == guards


def test_a_script_reads_back_what_it_wrote(confined):
    driver = (
        "torch.save({'n': 384}, 'n.pt')\nos.rename('n.pt', 'm.pt')\nscale(torch.load('m.pt')['n'])"
    )
    assert confined.rehearsed_values(HEAD + kernel("n", "n") + driver) == [384]
    assert [each.name for each in confined.root.iterdir()] == ["k.py"]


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
def test_a_script_opens_no_connection(confined, attempt):
    with socket.create_server(("127.0.0.1", 0)) as server:
        driver = attempt.format(port=server.getsockname()[1]) + "\nscale(256)"
        assert confined.rehearsed_values(HEAD + kernel("n", "n") + driver) == [256]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_spawned_child_changes_no_file(confined):
    precious = confined.write("precious", "")
    driver = f"""
if __name__ == "__main__":
    import multiprocessing
    child = multiprocessing.get_context("spawn").Process(target=os.remove, args=[{str(precious)!r}])
    child.start()
    child.join()
    scale(256)
"""
    assert confined.rehearsed_values(HEAD + kernel("n", "n") + driver) == [256]
    assert precious.exists()


@pytest.mark.slow
def test_with_no_guards_only_a_setting_runs_a_script(own_workspace):
    own_workspace.start_shared_daemon(without=("landlock", "seccomp"))
    own_workspace.write("k.py", IMPORTS + HEAD + scale_kernel(parameters="n") + "scale(256)")
    assert "`unconfined = true`" in own_workspace.here("check").stdout
    own_workspace.write(
        "tld.toml", f'unconfined = true\npython.tvm = "{os.path.realpath(sys.executable)}"'
    )
    assert own_workspace.json("check")["kernels"][0]["args"] == {"n": "256"}
    assert "seccomp off, its listener off, Landlock off" in own_workspace.here("doctor").stdout
