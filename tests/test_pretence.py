"""Running a user's file harms nothing, and what rests on the pretend GPU is never served."""

import socket
import textwrap

import pytest

from harness import IMPORTS, scale_kernel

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
NATIVE_WRITERS = ["ctypes.CDLL(None).creat(path.encode(), 0o600)"]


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


def test_a_script_opens_no_connection(workspace):
    with socket.create_server(("127.0.0.1", 0)) as server:
        driver = f"socket.socket().connect({server.getsockname()})\nscale(256)"
        workspace.write("k.py", HEAD + scale_kernel(parameters="n") + driver)
        assert workspace.json("check", "k.py")["kernels"][0]["status"] == "checked"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "setup",
    [
        "FACTOR = torch.rand(4, device='cuda').sum().item()",
        "FACTOR = float(len(torch.ones(4).cuda().nonzero()))",
        "from helper import FACTOR",
        "try: FACTOR = float(subprocess.check_output(['echo', '2']))\nexcept OSError: FACTOR = 1.0",
    ],
)
def test_tir_that_rests_on_pretence_is_checked_and_never_served(workspace, setup):
    workspace.write("helper.py", "import torch\nFACTOR = torch.rand(1, device='cuda').item()")
    workspace.write("k.py", HEAD + setup + scale_kernel(factor="FACTOR") + scale_kernel("sound"))
    assert workspace.json("check", "k.py")["diagnostics"] == []

    report = workspace.json("build", "k.py", "--target", "c", status=1)

    assert [bool(each["library"]) for each in report["kernels"]] == [False, True]
    assert [(each["kernel"], each["code"]) for each in report["diagnostics"]] == [
        ("scale", "pretence")
    ]


def test_the_shape_of_a_gpu_tensor_is_no_pretence(workspace):
    setup = "TABLE = torch.ones(1 << 30, device='cuda')\nFACTOR = float(TABLE.numel())"
    workspace.write("k.py", HEAD + setup + scale_kernel(factor="FACTOR"))
    assert workspace.json("build", "k.py", "--target", "c")["kernels"][0]["library"]


def test_a_kernel_that_only_a_rehearsal_can_make_is_not_built(workspace):
    driver = "if __name__ == '__main__':\n    FACTOR = 2.0\n    scale()"
    workspace.write("k.py", HEAD + scale_kernel(factor="FACTOR") + driver)
    report = workspace.json("build", "k.py", "--target", "c")
    assert [(each["library"], bool(each["key"])) for each in report["kernels"]] == [(None, True)]
    assert [(each["severity"], each["code"]) for each in report["diagnostics"]] == [
        ("info", "pretence")
    ]
