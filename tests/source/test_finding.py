"""Kernels are found, and their files imported, however they are spelled and laid out."""

import textwrap

import pytest

from harness import IMPORTS, line_of, scale_kernel
from tld._source.discovery import may_hold_kernels, read_source

BODY = "def k(x):\n    with T.Kernel(1): pass\n"
FACTORY = "def k(n):\n    @T.prim_func\n    def main(): pass\n    return main\n"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("import tilelang as tl\n@tl.jit\n" + BODY, ["k"]),
        ("from tilelang import jit as fast\n@fast(out_idx=1)\n" + BODY, ["k"]),
        ("from tilelang import *\n@jit\n" + BODY, ["k"]),
        ("from .compat import jit\n@jit\n" + BODY, ["k"]),
        ("import tilelang\nfast = tilelang.jit(out_idx=1)\n@fast\n" + BODY, ["k"]),
        ("import tilelang\n@tilelang.autotune(configs=[])\n@tilelang.jit\n" + BODY, ["k"]),
        ("from tilelang.language import prim_func as pf\n@pf\ndef k(): pass", ["k"]),
        (IMPORTS + FACTORY, ["k"]),
        (IMPORTS + "def outer():\n" + textwrap.indent(FACTORY, "    "), ["outer"]),
        (IMPORTS + "class Ops:\n" + textwrap.indent(FACTORY, "    "), ["Ops.k"]),
        (IMPORTS + "def k():\n    def main(): pass\n    return T.prim_func(main)", ["k"]),
        (IMPORTS + "try: pass\nexcept OSError:\n" + textwrap.indent(FACTORY, "    "), ["k"]),
        (IMPORTS + "import triton\n@triton.jit\ndef k(): pass", []),
    ],
)
def test_spellings(text, names):
    assert may_hold_kernels(text.encode())
    assert [each.name for each in read_source("/k.py", text.encode()).kernels] == names


def checked(workspace, *places):
    report = workspace.json("check", *places)
    assert report["diagnostics"] == []
    assert all(each["key"] for each in report["kernels"])
    return report["kernels"]


def needing(statement):
    return f"{IMPORTS}{statement}\n{scale_kernel(factor='FACTOR')}"


def test_layouts(workspace):
    workspace.write("pyproject.toml", "")
    for folder in ("plain", "src/installed", "spaced/inner"):
        workspace.write(f"{folder}/constants.py", "FACTOR = 2.0")
    for package in ("plain", "plain/sub", "src/installed"):
        workspace.write(f"{package}/__init__.py", "")
    files = {
        "plain/sub/relative.py": "from ..constants import FACTOR",
        "plain/sibling.py": "from constants import FACTOR",
        "src/installed/absolute.py": "from installed.constants import FACTOR",
        "tests/outside.py": "from installed.constants import FACTOR",
        "spaced/inner/relative.py": "from .constants import FACTOR",
        "spaced/inner/absolute.py": "from spaced.inner.constants import FACTOR",
    }
    for name, statement in files.items():
        workspace.write(name, needing(statement))
    for skipped in (".hidden/k.py", "env/k.py", "ignored/k.py"):
        workspace.write(skipped, needing("import absent"))
    workspace.write("env/pyvenv.cfg", "")
    workspace.write(".gitignore", "ignored/")

    found = {each["file"] for each in checked(workspace, ".")}

    assert found == {str(workspace.root / name) for name in files}


@pytest.mark.parametrize("fault", ["FACTOR = 1 / 0", "FACTOR = (", "import absent_module"])
def test_a_module_that_fails_is_reported_on_the_import_that_leads_to_it(workspace, fault):
    workspace.write("package/__init__.py", "")
    deep = workspace.write("package/deep.py", f"\n{fault}")
    workspace.write("package/middle.py", "from .deep import FACTOR")
    path = workspace.write(
        "package/k.py", needing("from .middle import FACTOR") + scale_kernel("sound")
    )

    report = workspace.json("check", path, status=1)

    (error,) = report["diagnostics"]
    assert (error["file"], error["line"], error["code"]) == (str(path), 3, "import")
    assert (error["related"][0]["file"], error["related"][0]["line"]) == (str(deep), 2)
    assert [each["status"] == "failed" for each in report["kernels"]] == [True, False]


def test_a_package_that_fails_before_the_file_is_reported_on_its_own_import(workspace):
    init = workspace.write("package/__init__.py", "\nfrom . import other")
    workspace.write("package/other.py", "1 / 0")
    workspace.write("package/k.py", IMPORTS + scale_kernel())
    (error,) = workspace.json("check", "package/k.py", status=1)["diagnostics"]
    assert (error["file"], error["line"]) == (str(init), 2)


def test_a_broken_prim_func_spares_its_neighbour_with_two_launches(workspace):
    launch = "    with T.Kernel(1, threads=32):\n        x[T.get_thread_binding()] = {}\n"
    head = "@T.prim_func\ndef {}(x: T.Tensor((32,), 'float32')):\n"
    text = (
        head.format("broken")
        + launch.format("absent")
        + head.format("both")
        + launch.format(1.0) * 2
    )
    workspace.write("k.py", IMPORTS + text)
    report = workspace.json("check", "k.py", status=1)
    assert [each["status"] == "failed" for each in report["kernels"]] == [True, False]
    assert (
        workspace.here("inspect", "k.py:both", "--stage", "cuda").stdout.count("threadIdx.x") >= 2
    )


def test_directives_reach_methods_nested_functions_and_autotuned_kernels(workspace):
    tiled = scale_kernel(parameters="n, tile").replace("128", "tile").lstrip()
    method = tiled.replace("scale(n, ", "scale(self, n, ").replace(
        "@tilelang.jit(out_idx=[-1])", "# tld: n=128, tile=32"
    )
    text = "class Ops:\n" + textwrap.indent(method, "    ")
    text += "# tld: n=256, tile=64\ndef make(n):\n" + textwrap.indent(
        tiled.replace("n, tile):", "tile):"), "    "
    )
    text += (
        "    return scale\n# <typecheck> n=384\n@tilelang.autotune(configs=[{'tile': 128}])\n"
        + tiled
    )
    workspace.write("k.py", IMPORTS + text)
    assert [(k["name"], k["args"], k["args_from"]) for k in checked(workspace, "k.py")] == [
        ("Ops.scale", {"n": "128", "tile": "32"}, "directive"),
        ("make", {"n": "256", "tile": "64"}, "directive"),
        ("scale", {"n": "384", "tile": "128"}, "directive"),
    ]


def test_typecheck_comments_may_stand_anywhere_and_name_a_kernel_and_a_target():
    text = IMPORTS + "# <typecheck> n=1, kernel=two, target=c" + scale_kernel("one")
    text += "# <typecheck> n=2" + scale_kernel("two").replace("main\n", "main  # <typecheck> n=3\n")
    one, two = read_source("/k.py", text.encode()).kernels
    assert one.directives == []
    assert [(each.kwargs["n"], each.options) for each in two.directives] == [
        ("1", [{"target": "'c'"}]),
        ("2", [{}]),
        ("3", [{}]),
    ]


def test_encodings_and_paths_change_no_kernel_and_no_position(workspace):
    broken = scale_kernel("größe", factor="nöthing", parameters="n")
    text = IMPORTS + scale_kernel(factor=2.0, parameters="n") + broken + "scale(256)\ngröße(128)\n"
    files = {
        "plain.py": text.encode(),
        "crlf.py": text.replace("\n", "\r\n").encode(),
        "bom.py": text.encode("utf-8-sig"),
        "tabs.py": text.replace("    ", "\t").encode(),
        "latin.py": f"# coding: latin-1\n{text}".encode("latin-1"),
        "with space/and ünicode.py": text.encode(),
        ".elsewhere/linked.py": text.encode(),
    }
    paths = [workspace.write(name, data) for name, data in files.items()]
    (workspace.root / "link.py").symlink_to(paths[-1])
    paths[-1] = workspace.root / "link.py"

    report = workspace.json("check", ".", status=1)

    assert len({each["key"] for each in report["kernels"] if each["name"] == "scale"}) == 1
    line = line_of(paths[0], "nöthing")
    for path in paths:
        kernels = [(k["name"], k["args"]) for k in report["kernels"] if k["file"] == str(path)]
        assert kernels == [("scale", {"n": "256"}), ("größe", {"n": "128"})]
        (error,) = (each for each in report["diagnostics"] if each["file"] == str(path))
        lines = path.read_text("latin-1" if path.name == "latin.py" else "utf-8-sig").split("\n")
        assert error["line"] == line + (path.name == "latin.py")
        marked = lines[error["line"] - 1][error["column"] - 1 : error["end_column"] - 1]
        assert marked in ("nöthing", lines[error["line"] - 1].strip())
