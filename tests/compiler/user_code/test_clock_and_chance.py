"""A kernel that the clock or random numbers may reach is elaborated again. No other is."""

import random
import subprocess
import textwrap
import zipfile

import pytest
import torch

from harness import IMPORTS, scale_kernel
from plain_workers import kernel

HEAD = "import ctypes, datetime, logging, os, random, sys, time, uuid, numpy, torch\n"
PACKAGES = {
    "noisy/__init__.py": "import random, psutil\nSTART = psutil.Process().create_time()\n"
    "SEED = random.random()\ndef seed(): return SEED",
    "library/__init__.py": "import time, noisy\nSTART = time.time()",
}
# Top-level statements that set F
REACHING = {
    "random": "F = random.random()",
    "a generator of its own": "F = random.Random().random()",
    "a shuffle": "tiles = [1, 2]\nrandom.shuffle(tiles)\nF = tiles[0]",
    "numpy": "F = numpy.random.rand()",
    "default_rng": "F = numpy.random.default_rng().random()",
    "torch": "F = torch.rand(1).item()",
    "torch's seed": "F = torch.initial_seed()",
    "a seed from the clock": "torch.manual_seed(time.time_ns())\nF = torch.rand(1).item()",
    "uuid": "F = uuid.uuid4().int",
    "urandom": "F = open('/dev/urandom', 'rb').read(1)[0]",
    "time": "from time import time\nF = time()",
    "strftime": "F = int(time.strftime('%S'))",
    "datetime": "F = datetime.datetime.now().second",
    "date": "F = datetime.date.today().day",
    "pid": "F = os.getpid()",
    "ctypes": "F = ctypes.CDLL(None).time(None)",
    "a native library": "F = ctypes.CDLL('./now.so').now()",
    "free memory": "F = len(open('/proc/meminfo').read())",
    "a branch not taken": "F = 1\nif time.time() < 0:\n    F = 2",
    "a helper": "def start():\n    global F\n    F = time.time()\nstart()",
    "a class": "t = time.time()\nclass Config:\n    seed = t\nF = Config.seed",
    "a zipped module": "sys.path.append('m.zip')\nfrom zipped import F\nprint()",
    "a package's value": "from noisy import SEED as F",
    "a package's function": "import noisy\ntable = {}\ntable['f'] = noisy.seed()\nF = table['f']",
}
UNREACHED = {
    "test data": "x, n, y = torch.randn(8), random.randrange(9), numpy.random.rand(4)\nF = 1",
    "a timing": "F = 1\nt = time.perf_counter()\nscale()\nprint(time.perf_counter() - t)",
    "a log": "logging.basicConfig()\nlogging.warning('at %s', datetime.datetime.now())\nF = 1",
    "seeded": "random.seed(0)\nnumpy.random.seed(0)\ntorch.manual_seed(0)\n"
    "F = random.random() + numpy.random.rand() + torch.rand(1).item() + random.Random(1).random()",
    "a temporary file": "import tempfile\nF = len(tempfile.mkdtemp()) * 0",
    "a package": "try:\n    import noisy\n    F = 1\nexcept ImportError:\n    F = 2",
    "dynamo": "import torch._dynamo\nF = 1",
    "psutil": "import psutil\nused = psutil.Process().memory_info().rss\nF = 1",
}
# Statements inside the kernel's function
REACHING_INSIDE = {
    "a draw inside": "F = random.random()",
    "a time that is also printed": "F = time.time()\nprint(F)",
    "a time that is handed on": "F = float(str(time.time()))",
    "a late import": "import noisy\nF = noisy.SEED",
}
UNREACHED_INSIDE = {
    "a log inside": "logging.getLogger('k').warning('building')\nF = 1",
    "a timing inside": "t = time.time()\nF = 1\nprint(f'{(time.time() - t) * 1e3:.1f} ms')",
}


def kernel_with(inside=""):
    """Every F gives the same TIR, so that one library serves all of these tests."""
    text = scale_kernel(factor="float(2 + 0 * F)")
    return text.replace("=256):\n", "=256):\n" + textwrap.indent(inside, "    ") + "\n")


@pytest.fixture
def is_volatile(plain):
    for name, text in PACKAGES.items():
        plain.write(f"site-packages/{name}", text)
    with zipfile.ZipFile(plain.root / "m.zip", "w") as archive:
        archive.writestr("zipped.py", "import random\nF = random.random()")

    def is_never_reused(text):
        if "now.so" in text:
            source = plain.write("now.c", "#include <time.h>\nint now() { return time(0); }")
            library = plain.root / "now.so"
            subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
        result = plain.elaborate(HEAD + "sys.path.append('site-packages')\n" + text)
        assert result.unit, result.findings
        return not plain.is_reusable(result)

    return is_never_reused


@pytest.mark.parametrize("case", REACHING | UNREACHED)
def test_a_script_is_repeated_only_if_the_value_may_reach_its_kernel(is_volatile, case):
    assert is_volatile(kernel("F") + (REACHING | UNREACHED)[case]) == (case in REACHING)


@pytest.mark.parametrize("case", REACHING_INSIDE | UNREACHED_INSIDE)
def test_a_factory_is_repeated_unless_it_only_shows_the_value(is_volatile, case):
    text = kernel("F", inside=(REACHING_INSIDE | UNREACHED_INSIDE)[case])
    assert is_volatile(text) == (case in REACHING_INSIDE)


@pytest.fixture
def repeats(workspace):
    workspace.write("tld.toml", 'rehearse = false\ntarget = "c"')
    for name, text in PACKAGES.items():
        workspace.write(f"site-packages/{name}", text)

    def is_elaborated_again(text, name="k.py"):
        workspace.write(name, IMPORTS + HEAD + "sys.path.append('site-packages')\n" + text)
        counts = []
        for _ in range(2):
            workspace.here("inspect", name, "--stage", "tir")
            counts.append(workspace.json("status")["counters"]["elaborations"])
        return counts[1] > counts[0]

    return is_elaborated_again


@pytest.mark.parametrize("case", ["a class", "a timing"])
def test_the_daemon_repeats_a_jit_function_only_if_the_value_may_reach_it(repeats, case):
    assert repeats(kernel_with() + (REACHING | UNREACHED)[case]) == (case in REACHING)


def test_the_clock_is_seen_inside_a_prim_func(repeats):
    assert repeats(scale_kernel(factor="float(2 + 0 * time.time())"))


def test_an_installed_library_is_followed_like_a_checkout(repeats):
    assert not repeats(kernel_with() + "F = 1", "site-packages/library/k.py")
    assert repeats(kernel_with() + "from . import START as F", "site-packages/library/k.py")


@pytest.mark.parametrize("draw", ["random.random()", "numpy.random.rand()", "torch.rand(1).item()"])
def test_each_worker_draws_anew(plain, draw):
    plain.write("k.py", HEAD + f"F = {draw}" + kernel("F"))
    assert plain.value() != plain.value()


def test_seeded_numbers_are_those_of_a_real_run(workspace):
    """Neither a fork for each specialization nor a draw on the GPU disturbs them."""
    seeding = "random.seed(3)\ntorch.manual_seed(3)\ntorch.rand(4, device='cuda')\n"
    drawing = kernel_with("F = random.randrange(99) + torch.randint(99, ()).item()")
    text = drawing.replace("2 + 0 * F", "F").replace("@til", "# tld: n=sweep(128, 256)\n@til")
    workspace.write("k.py", IMPORTS + HEAD + seeding + text)
    of_torch = torch.randint(99, (), generator=torch.Generator().manual_seed(3)).item()
    assert workspace.factor() == random.Random(3).randrange(99) + of_torch
