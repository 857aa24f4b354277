"""An exported archive serves its kernels in a home at another path that has no compiler."""

import io
import json
import os
import shutil
import sys
import tarfile

import pytest
import torch

import tld
from harness import EXAMPLES, IMPORTS, Workspace, scale_kernel
from tld._client import connection
from tld._errors import ToolchainFault
from tld._protocol import targets
from tld._protocol.model import Gpu, Gpus, Specialization
from tld._protocol.requests import Fetch, Fetched

KERNELS = (
    IMPORTS
    + """
import os
from factor import FACTOR

HERE = os.path.dirname(__file__)
HOPPER = {"kind": "cuda", "arch": "sm_90a"}
SHIFT = float(os.environ.get("SHIFT", 0))


# tld: n=64
@tilelang.jit(out_idx=[-1])
def scale(n, block=32):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block), threads=block) as chunk:
            for i in T.Parallel(block):
                y[chunk * block + i] = x[chunk * block + i] * FACTOR + SHIFT

    return main


# tld: cols=4
@tilelang.jit
def eager(x, factor: T.float32):
    rows, cols = T.dynamic("rows"), T.const("cols")
    x: T.Tensor((rows, cols), T.float32)
    y = T.empty((rows, cols), T.float32)
    with T.Kernel(rows, threads=1) as row:
        for col in T.serial(cols):
            y[row, col] = x[row, col] * factor
    return y


@tilelang.jit(out_idx=[-1], target=HOPPER, compile_flags=[f"-I{HERE}/../include"])
def twisted():
    @T.prim_func
    def main(x: T.Tensor((32,), "float32"), y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32, prelude='#include "twist.h"'):
            for i in T.Parallel(32):
                y[i] = T.call_extern("float32", "twist", x[i])

    return main
"""
)
TWIST = """\
#if __has_include("tuning.h")
#include "tuning.h"
#endif
__device__ float twist(float x) { return x + 1; }
"""
NO_COMPILERS = {"CXX": "/nowhere/g++", "CUDA_HOME": "/nowhere"}


@pytest.fixture(scope="module")
def exported(tmp_path_factory, shared_home):
    """The archive, a copy of the sources, and each kernel's key. The originals are gone."""
    folder = tmp_path_factory.mktemp("exported")
    builder = Workspace.at(folder / "original", shared_home)
    builder.write("tld.toml", 'target = "c"\nno-compile = true')
    builder.write("kernels/ops.py", KERNELS)
    builder.write("kernels/factor.py", "FACTOR = 3.25")
    builder.write("include/twist.h", TWIST)
    keys = {each["name"]: each["key"] for each in builder.json("build")["kernels"]}
    assert builder.json("cache", "export", folder / "kernels.tar.gz", ".")["libraries"] == 3
    builder.root.rename(folder / "sources")
    return folder / "kernels.tar.gz", folder / "sources", keys


@pytest.fixture(scope="module")
def image_home(tmp_path_factory, module_home, exported):
    image = Workspace.at(tmp_path_factory.mktemp("image"), module_home)
    assert image.json("cache", "import", exported[0])["libraries"] == 3
    return module_home


@pytest.fixture
def image(tmp_path, exported, image_home, monkeypatch):
    shutil.copytree(exported[1], tmp_path / "app")
    workspace = Workspace.at(tmp_path / "app", image_home)
    workspace.environ |= NO_COMPILERS
    for name in ("TLD_HOME", *NO_COMPILERS):
        monkeypatch.setenv(name, workspace.environ[name])
    monkeypatch.chdir(workspace.root)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return workspace


def fetch(image, name, **kwargs):
    """Without loading it, so that this works for CUDA too."""
    file, call = str(image.root / "kernels/ops.py"), Specialization("recorded", kwargs)
    return connection.ask(Fetch(connection.current_context(), file, name, call), Fetched)


def test_imported_kernels_run_with_no_compiler_started(image, exported):
    image.here("stop")
    image.here("cache", "prune", "--size", "0")
    image.here("cache", "clear")
    scale, x = tld.load("kernels/ops.py:scale"), torch.randn(3, 64)

    for kernel in (scale(64), scale(n=64), scale(64, block=32)):
        assert kernel.key == exported[2]["scale"]
        assert torch.equal(kernel(x[0]), x[0] * 3.25)
    x = torch.randn(5, 4)
    assert torch.equal(tld.load("kernels/ops.py:eager")(x, 2.0), x * 2)
    assert fetch(image, "twisted").key == exported[2]["twisted"]

    assert image.counters()["elaborations"] == 0
    assert "compilers" not in image.here("status").stdout


@pytest.mark.parametrize(
    ("name", "args", "options", "words"),
    [
        ("scale", [96], {}, r"n=96 \(built: 64\)"),
        ("scale", [64, 16], {}, r"block=16 \(built: 32\)"),
        ("scale", [64], {"target": "sm_80"}, r"target=sm_80 \(built: c\)"),
        ("scale", [64], {"compile_flags": ["-DA"]}, "-DA"),
        ("eager", [torch.ones(2, 8), 1.0], {}, r"cols=8 \(built: 4\)"),
    ],
)
def test_a_miss_names_the_argument(image, name, args, options, words):
    with pytest.raises(tld.CompileError, match=words) as raised:
        tld.load(f"kernels/ops.py:{name}", **options).compile(*args)
    assert [each.code for each in raised.value.diagnostics] == ["no-compile"]


@pytest.mark.parametrize(
    ("file", "old", "new", "name", "words"),
    [
        ("kernels/ops.py", "+ SHIFT", "- SHIFT - 1", "scale", "ops.py has changed"),
        ("kernels/factor.py", "3.25", "4.25", "scale", "factor.py has changed"),
        ("include/twist.h", "+ 1", "+ 2", "twisted", "header twist.h has changed"),
    ],
)
def test_an_edit_misses(image, file, old, new, name, words):
    arguments = {"n": "64"} if name == "scale" else {}
    assert fetch(image, name, **arguments).library
    image.edit(file, old, new)
    fetched = fetch(image, name, **arguments)
    assert fetched.library is None
    assert words in fetched.diagnostics[0].message


def test_a_header_that_appears_misses_though_no_preprocessor_can_list_it(image):
    assert fetch(image, "twisted").library
    image.write("include/tuning.h", "#define TUNED")
    assert "header tuning.h has changed" in fetch(image, "twisted").diagnostics[0].message


def test_only_a_variable_that_was_read_matters(image, monkeypatch):
    monkeypatch.setenv("UNRELATED", "1")
    assert fetch(image, "scale", n="64").library
    monkeypatch.setenv("SHIFT", "1")
    assert "the variable SHIFT" in fetch(image, "scale", n="64").diagnostics[0].message


def test_a_new_module_that_hides_an_imported_one_misses(image):
    image.write("kernels/factor/__init__.py", "FACTOR = 7.0")
    assert fetch(image, "scale", n="64").library is None


def test_the_same_tir_from_other_text_still_hits(image, exported):
    image.edit("kernels/ops.py", "import os\n", "import os  # for the variable\n")
    assert fetch(image, "scale", n="2 * 32").key == exported[2]["scale"]


def test_the_runtime_is_that_of_the_importing_machine(image, tmp_path, monkeypatch):
    packages = fetch(image, "scale", n="64").packages
    site = tmp_path / "other/site-packages"
    shutil.copytree(packages["tilelang"], site / "tilelang/lib", copy_function=lambda *_: None)
    monkeypatch.setattr(sys, "path", [str(site), *sys.path])
    assert fetch(image, "scale", n="64").packages == {"tilelang": str(site / "tilelang/lib")}

    (site / "tilelang-0.0.1.dist-info").mkdir()
    (site / "tilelang-0.0.1.dist-info/METADATA").write_text("Name: tilelang\nVersion: 0.0.1\n")
    assert "tilelang is 0.0.1" in fetch(image, "scale", n="64").diagnostics[0].message


def test_an_unchanged_program_is_served_and_never_compiles(image):
    done = image.python("""
        import sys, tld
        tld.install()
        sys.path.insert(0, "kernels")
        import ops
        print("twist" in ops.twisted.compile().get_kernel_source())
        open("include/twist.h", "a").write("// edited")
        try:
            ops.twisted.compile()
        except tld.CompileError as error:
            print(error)
    """)
    assert done.stdout.startswith("True")
    assert "header twist.h has changed" in done.stdout


def test_a_tvmscript_kernel_needs_no_tvm(workspace, image, tmp_path):
    shutil.copy(EXAMPLES / "tvmscript/layers.py", workspace.root)
    archive = tmp_path / "tvm.tar"
    workspace.here("cache", "export", archive, "layers.py:Layers.rms_norm", "--target", "c")
    shutil.copy(workspace.root / "layers.py", image.root)
    image.write("tld.toml", 'target = "c"\npython = { tvm = "not-in-the-image/bin/python" }')
    image.here("cache", "import", archive)

    x, y = torch.randn(2, 256), torch.empty(2, 256)
    tld.load("layers:Layers.rms_norm")(x, y)
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, [256], eps=1e-6))

    image.edit("layers.py", "1e-6", "1e-5")
    with pytest.raises(ToolchainFault, match=r"layers\.py has changed.*no such interpreter"):
        tld.load("layers:Layers.rms_norm")(x, y)


def test_export_takes_all_that_is_current(own_scripted):
    workspace = own_scripted
    workspace.write("ops.py", IMPORTS + "from factor import FACTOR" + scale_kernel(factor="FACTOR"))
    workspace.write("factor.py", "FACTOR = 1.75")
    (built,) = workspace.json("build", "ops.py:scale", "--arg", "n=96", "--target", "c")["kernels"]

    def export(name):
        done = workspace.here("cache", "export", name, status=None)
        if done.returncode:
            return done, []
        with tarfile.open(workspace.root / name) as archive:
            return done, archive.getnames()

    assert f"library/{built['key']}" in export("first.tar")[1]
    workspace.write("factor.py", "FACTOR = 2.75")
    done, names = export("second.tar")
    assert f"library/{built['key']}" not in names
    assert "left out ops.py:scale" in done.stderr


def repacked(archive, path, change):
    with tarfile.open(archive) as source:
        members = {each.name: source.extractfile(each).read() for each in source}
    change(members)
    with tarfile.open(path, "w") as target:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            target.addfile(member, io.BytesIO(data))


def flip_a_bit(members):
    name = list(members)[-1]
    members[name] = bytes([members[name][0] ^ 1]) + members[name][1:]


def add_a_stray(members):
    contents = json.loads(members["tld-archive.json"])
    contents["members"].append("../../stray")
    members |= {"tld-archive.json": json.dumps(contents).encode(), "../../stray": b"text"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (flip_a_bit, "its checksum is wrong"),
        (dict.popitem, "it lacks origin/"),
        (add_a_stray, "'../../stray' does not belong"),
        (lambda members: members.update({"tld-archive.json": b'{"format": 2}'}), "format 2"),
        (lambda members: members.update({"tld-archive.json": b"{"}), "cannot be read"),
        (lambda members: members.pop("tld-archive.json"), "is not an archive from"),
    ],
)
def test_nothing_is_taken_from_a_faulty_archive(own_workspace, exported, tmp_path, change, words):
    repacked(exported[0], tmp_path / "bad.tar", change)
    assert words in own_workspace.here("cache", "import", tmp_path / "bad.tar", status=2).stderr
    assert [each.name for each in tmp_path.rglob("*") if each.is_file()] == ["bad.tar"]


@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_an_archive_that_is_cut_short_is_refused(own_workspace, exported, share):
    data = exported[0].read_bytes()
    own_workspace.write("cut.tar.gz", data[: int(len(data) * share)])
    assert "is damaged" in own_workspace.here("cache", "import", "cut.tar.gz", status=2).stderr


def test_a_kernel_that_reads_a_time_or_a_rank_is_not_served_for_another(workspace, image):
    head = IMPORTS + "import os, torch\n"
    time = "os.path.getmtime(__file__[:-2] + 'txt')"
    workspace.write("tld.toml", 'target = "c"\nno-compile = true')
    workspace.write("dated.py", f"{head}F = {time}" + scale_kernel(factor="F"))
    rank = "torch.cuda.current_device() + 2.0"
    workspace.write("ranked.py", f"{head}F = {rank}" + scale_kernel(factor="F"))
    stamp = workspace.write("dated.txt", "")
    os.utime(stamp, (5, 5))
    workspace.json("cache", "export", "more.tar.gz", "dated.py", "ranked.py")
    image.json("cache", "import", workspace.root / "more.tar.gz")

    def is_served(name, gpu=0):
        card = targets.usual_card(targets.CPU)
        context = connection.current_context()._replace(gpus=Gpus([Gpu(card, "", [])] * 2, gpu))
        request = Fetch(context, str(workspace.root / name), "scale", Specialization("recorded"))
        return connection.ask(request, Fetched).library is not None

    assert is_served("dated.py") and is_served("ranked.py")
    os.utime(stamp, (6, 6))
    assert not is_served("dated.py") and not is_served("ranked.py", gpu=1)
