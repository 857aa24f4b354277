"""However a kernel's Python reads an input, a change to it is noticed."""

import bz2
import gzip
import os
import sqlite3
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import IMPORTS, LIGHT_PYTHON, light_kernel, scale_kernel
from plain_workers import kernel, value_of

HEAD = (
    "import ctypes, glob, importlib.util, json, os, sys\n"
    "from pathlib import Path\n"
    "HERE = os.path.dirname(__file__)\n"
)


def text(name, template="{}"):
    def write(value):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(template.format(value))

    return write


def appears(name, contents=""):
    return lambda value: value == 3 and text(name, contents)(value)


def several(pattern):
    return lambda value: [text(pattern.format(n))(n) for n in range(value)]


def linked(name, inner="", template="{}"):
    def write(value):
        for each in (2, 3):
            if not os.path.exists(f"v{each}{inner}"):
                text(f"v{each}{inner}", template)(each)
        Path(name).unlink(missing_ok=True)
        Path(name).symlink_to(f"v{value}")

    return write


def packed(module, name):
    return lambda value: Path(name).write_bytes(module.compress(b"%d" % value))


def in_tar(value):
    text("f")(value)
    with tarfile.open("c.tar", "w") as archive:
        archive.add("f")


def in_zip(value):
    with zipfile.ZipFile("m.zip", "w") as archive:
        archive.writestr("zipped.py", f"F = {value}")


def in_database(value):
    with sqlite3.connect("c.db") as database:
        database.execute(f"pragma user_version = {value}")
    database.close()


def with_old_time(value):
    text("c.txt")(value)
    os.utime("c.txt", ns=(0, 0))


def with_time(name):
    return lambda value: (Path(name).exists() or text(name)(0), os.utime(name, (value, value)))


def as_program(value):
    text("tool")("")
    os.chmod("tool", 0o755 if value == 3 else 0o644)


def as_bytecode(value):
    if value == 3:
        text("source.py")("F = 3")
        __import__("py_compile").compile("source.py", "compiled.pyc")


def by_the_environment(value):
    pass


# Each gives code that sets F, and a function that makes F equal its argument.
READERS = {
    "json": ("F = json.load(open(HERE + '/c.json'))", text("c.json")),
    "relative path": ("os.chdir(HERE); F = int(open('c.txt').read())", text("c.txt")),
    "same time and size": ("F = int(Path(HERE, 'c.txt').read_text())", with_old_time),
    "FileIO": ("import io; F = int(io.FileIO(HERE + '/c.txt').read())", text("c.txt")),
    "posix": ("import posix; F = int(posix.read(posix.open(HERE + '/c', 0), 9))", text("c")),
    "dir_fd": ("F = int(os.read(os.open('c', 0, dir_fd=os.open(HERE, 0)), 9))", text("c")),
    "linecache": ("import linecache; F = int(linecache.getline(HERE + '/c', 1))", text("c")),
    "configparser": (
        "import configparser; c = configparser.ConfigParser(); c.read(HERE + '/c.ini')\n"
        "F = c.getint('a', 'f', fallback=2)",
        appears("c.ini", "[a]\nf=3"),
    ),
    "loadtxt": ("import numpy; F = numpy.loadtxt(HERE + '/c.txt')[0]", text("c.txt", "{} 1")),
    "fromfile": (
        "import numpy; os.chdir(HERE); F = numpy.fromfile('c.bin')[0]",
        lambda value: np.array([value], float).tofile("c.bin"),
    ),
    "memmap": (
        "import numpy; F = numpy.load(HERE + '/c.npy', mmap_mode='r')[0]",
        lambda value: np.save("c.npy", [value]),
    ),
    "torch.load": (
        "import torch; F = torch.load(HERE + '/c.pt')",
        lambda value: torch.save(value, "c.pt"),
    ),
    "torch.from_file": (
        "import torch; F = torch.from_file(HERE + '/c', False, 1, dtype=torch.uint8).item() - 48",
        text("c"),
    ),
    "gzip": ("import gzip; F = int(gzip.open(HERE + '/c.gz').read())", packed(gzip, "c.gz")),
    "bz2": ("import bz2; F = int(bz2.open(HERE + '/c.bz2').read())", packed(bz2, "c.bz2")),
    "tar": (
        "import tarfile; F = int(tarfile.open(HERE + '/c.tar').extractfile('f').read())",
        in_tar,
    ),
    "sqlite": (
        "import sqlite3; database = sqlite3.connect(HERE + '/c.db')\n"
        "(F,) = database.execute('pragma user_version').fetchone()",
        in_database,
    ),
    "fopen": (
        "c = ctypes.CDLL(None); c.fopen.restype = ctypes.c_void_p\n"
        "F = c.fgetc(ctypes.c_void_p(c.fopen((HERE + '/c').encode(), b'r'))) - 48",
        text("c"),
    ),
    "in a thread": (
        "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "with Pool() as pool: F = int(pool.submit(Path(HERE, 'c').read_text).result())",
        text("c"),
    ),
    "listdir": ("F = len(os.listdir(HERE + '/d'))", several("d/{}")),
    "rglob": ("F = len(list(Path(HERE, 'd').rglob('*.json')))", several("d/a/{}.json")),
    "glob of a plain name": (
        "F = 2 + len(glob.glob(HERE + '/d/*/tuned.json'))",
        lambda value: text("d/h100/" + ("other" if value == 2 else "tuned.json"))(""),
    ),
    "exists": ("F = 2 + os.path.exists(HERE + '/flag')", appears("flag")),
    "access": ("F = 2 + os.access(HERE + '/flag', os.R_OK)", appears("flag")),
    "which": ("import shutil; F = 2 + bool(shutil.which('tool', path=HERE))", as_program),
    "getsize": ("F = os.path.getsize(HERE + '/c')", lambda value: text("c")("x" * value)),
    "getmtime": ("F = os.path.getmtime(HERE + '/c')", with_time("c")),
    "fstat": ("F = os.fstat(os.open(HERE + '/c', 0)).st_mtime", with_time("c")),
    "through a link": ("F = int(open(HERE + '/now').read())", linked("now")),
    "readlink": ("F = int(os.readlink(HERE + '/now')[1])", linked("now")),
    "resolve": ("F = int((Path(HERE, 'now').resolve() / 'c').read_text())", linked("now", "/c")),
    "linked package": ("from now.h import F", linked("now", "/h.py", "F = {}")),
    "module by path": (
        "spec = importlib.util.spec_from_file_location('c', HERE + '/d/a.py')\n"
        "c = importlib.util.module_from_spec(spec); spec.loader.exec_module(c); F = c.F",
        text("d/a.py", "F = {}"),
    ),
    "runpy": ("import runpy; F = runpy.run_path(HERE + '/c.py')['F']", text("c.py", "F = {}")),
    "zipped module": ("sys.path.append(HERE + '/m.zip'); from zipped import F", in_zip),
    "bytecode module": ("try: from compiled import F\nexcept ImportError: F = 2", as_bytecode),
    "hidden module": (
        "sys.path[:0] = [HERE + '/a', HERE + '/b']; from h import F",
        lambda value: text("b/h.py" if value == 2 else "a/h.py", "F = {}")(value),
    ),
    "find_spec": ("F = 2 + bool(importlib.util.find_spec('optional'))", appears("optional.py")),
    "package data": (
        "import pkgutil; F = int(pkgutil.get_data('pkg', 'c'))",
        lambda value: (text("pkg/__init__.py")(""), text("pkg/c")(value)),
    ),
    "metadata": (
        "import importlib.metadata as m; F = 2 + len(list(m.distributions(name='foo')))",
        appears("foo-3.dist-info/METADATA", "Name: foo\nVersion: 3\n"),
    ),
    "getenv": ("F = int(os.getenv('KNOB', 2))", by_the_environment),
    "environ.copy": ("F = int(os.environ.copy().get('KNOB', 2))", by_the_environment),
    "environb": ("F = int(os.environb.get(b'KNOB', 2))", by_the_environment),
    "posix.environ": ("import posix; F = int(posix.environ.get(b'KNOB', 2))", by_the_environment),
    "native getenv": ("F = 2 + bool(ctypes.CDLL('libc.so.6').getenv(b'KNOB'))", by_the_environment),
}


# Without the observer nothing is reused, so a few readers stand for all.
UNOBSERVED = ["json", "sqlite", "fopen", "exists", "native getenv"]


@pytest.mark.parametrize(
    ("reader", "without"),
    [*((name, []) for name in READERS), *((name, ["observer", "landlock"]) for name in UNOBSERVED)],
)
def test_a_change_is_noticed(plain, reader, without, monkeypatch):
    code, make = READERS[reader]
    plain.without = without
    monkeypatch.chdir(plain.root)
    make(2)
    before = plain.elaborate(HEAD + code + kernel("float(F)"))
    if make is by_the_environment:
        plain.client["environ"] = {"PATH": os.environ["PATH"], "KNOB": "3"}
    make(3)
    assert not plain.is_reusable(before)
    assert (value_of(before), plain.value()) == (2, 3)


def test_a_result_is_reusable_until_one_of_its_own_inputs_changes(plain):
    plain.write("c.json", "2")
    result = plain.elaborate(HEAD + READERS["json"][0] + kernel("F"))
    plain.write("other.json", "3")
    plain.client["environ"] = {"UNRELATED": "1"}
    assert plain.is_reusable(result)


@pytest.mark.parametrize("reader", ["fopen", "hidden module", "native getenv"])
def test_the_daemon_elaborates_again_after_a_change(workspace, reader, monkeypatch):
    code, make = READERS[reader]
    workspace.write("tld.toml", "rehearse = false")
    workspace.write("k.py", IMPORTS + HEAD + code + scale_kernel(factor="float(F)"))
    monkeypatch.chdir(workspace.root)
    make(2)
    assert workspace.factor() == 2
    make(3)
    assert workspace.factor(env={"KNOB": "3"} if make is by_the_environment else {}) == 3


def test_what_was_not_read_repeats_nothing(workspace):
    workspace.write("helper.py", "F = 2.0")
    workspace.write("c.json", "1")
    code = "from helper import F\njson.load(open('c.json'))\nos.environ['MINE'] = '1'"
    workspace.write("k.py", IMPORTS + HEAD + code + scale_kernel(factor="F"))
    workspace.here("check", "k.py")
    before = workspace.counters()["elaborations"]
    workspace.write("unrelated.py", "")
    workspace.here("check", "k.py", env={"UNRELATED": "1"})
    assert workspace.counters()["elaborations"] == before


def test_a_new_daemon_repeats_nothing(own_workspace):
    own_workspace.use_light_compiler()
    own_workspace.write("helper.py", "F = 2.0")
    own_workspace.write("k.py", light_kernel("F", "from helper import F"))
    own_workspace.here("check", "k.py")
    own_workspace.here("stop")
    assert "1 cached" in own_workspace.here("check", "k.py").stdout
    assert not own_workspace.counters().get("elaborations")


def test_a_read_that_cannot_be_keyed_is_repeated_and_named(workspace):
    reading = "F = bool(open('/proc/self/status').read())"
    workspace.write("k.py", IMPORTS + HEAD + reading + scale_kernel(factor="1.0 + F"))
    assert (
        "since it reads /proc/self/status"
        in workspace.here("inspect", "k.py", "--stage", "key").stdout
    )
    workspace.here("check", "k.py")
    before = workspace.counters()
    workspace.here("check", "k.py")
    assert workspace.counters() == before | {"elaborations": before["elaborations"] + 1}


def test_the_clients_module_path_decides(workspace):
    """Its own folders come before installed packages, as they do for the client itself."""
    workspace.write(
        "lib/k.py", IMPORTS + "import click\n" + scale_kernel(factor="getattr(click, 'F', 1.5)")
    )
    workspace.write("checkout/click.py", "F = 2.5")
    printed = workspace.python("""
        import sys, tld
        for _ in range(2):
            print("2.5" in tld.load("lib/k.py", target="c").compile().get_kernel_source())
            sys.path.insert(0, "checkout")
    """).stdout
    assert printed.split() == ["False", "True"]


@pytest.mark.slow
def test_an_editable_install_that_is_pointed_elsewhere_is_followed(own_workspace):
    workspace = own_workspace
    venv = workspace.root / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "base.pth").write_text(
        str(next(LIGHT_PYTHON.parent.parent.glob("lib/*/site-packages")))
    )
    workspace.write("app/k.py", light_kernel("F", "from mylib import F"))
    workspace.write("app/tld.toml", f"python.tvm = '{venv}/bin/python'")
    for value in (2.0, 3.0):
        checkout = workspace.write(f"v{value}/mylib.py", f"F = {value}").parent
        (packages / "__editable__.mylib.pth").write_text(str(checkout))
        assert (
            f"T.float32({value})" in workspace.here("inspect", "app/k.py", "--stage", "tir").stdout
        )
