"""Code from a bad cut of the headers reaches no file, and is taken back from programs."""

import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import tld
from harness import IMPORTS, Workspace, light_kernel, scale_kernel, wait_until
from tld._client import connection, runtime, verification
from tld._errors import ToolchainFault
from tld._protocol.jobs import Library
from tld._store.store import LIBRARY, UNVERIFIED, Store
from tld_compiler.native.cutting import header_cache
from toolchain import native_tools

# These are added to a cut. With the first it gives other code, and with the second it accepts a
# kernel that nvcc rejects.
OTHER_CODE = "#define threadIdx blockIdx\n"
MORE_NAMES = "__attribute__((device)) float only_in_the_cut() { return 1; }\n"


@pytest.fixture
def light(tmp_path, module_home, monkeypatch):
    """A workspace whose cuts may be spoiled, with this process as a program in it."""
    workspace = Workspace.at(tmp_path / "work", module_home)
    workspace.use_light_compiler()
    shutil.rmtree(workspace.home / "headers/retired", ignore_errors=True)
    for cuts in workspace.home.glob("headers/indexes/*/cuts"):
        shutil.rmtree(cuts)
    monkeypatch.setenv("TLD_HOME", str(workspace.home))
    monkeypatch.setenv("TLD_TARGET", "sm_90a")
    monkeypatch.chdir(workspace.root)
    monkeypatch.setattr(connection, "_shared", connection._PerThread())
    monkeypatch.setattr(verification, "_POLL_SECONDS", 0)
    yield workspace
    if connection._shared.connection:
        connection._shared.connection.close()


@pytest.fixture
def launched(monkeypatch):
    """Loads libraries as usual, and lists the digest of each whose function is called."""
    digests, load = [], runtime.entry_point

    def entry_point(key, library, packages):
        load(key, library, packages)
        return lambda *_: digests.append(library.digest)

    monkeypatch.setattr(runtime, "entry_point", entry_point)
    return digests


def launch(kernel):
    kernel(torch.zeros(128))


def spoil_cuts(workspace, text, kernel=light_kernel):
    """Make the cut of such a kernel, spoil it, and write a new kernel that will use it."""
    workspace.write("kernel.py", kernel())
    workspace.here("check", "--full", "kernel.py")
    for cut in workspace.home.glob("headers/indexes/*/cuts/*"):
        header_cache._write(cut, header_cache._read(cut) + text)
    workspace.write("kernel.py", kernel())


def stored(workspace, key):
    return Store(str(workspace.home / "store")).record(LIBRARY, key, Library)


def built(workspace, *command, **options):
    (kernel,) = workspace.json(*command or ["build"], "kernel.py", **options)["kernels"]
    return stored(workspace, kernel["key"])


def verify_all(workspace):
    workspace.here("cache", "export", "all.tar", status=None)


@pytest.mark.parametrize(
    ("flags", "waits"),
    [
        ("-O3 -Iinclude -DENABLE_BF16 -DNDEBUG -U__CUDA_NO_HALF_OPERATORS__", False),
        ("-DNDEBUG -DA", True),
        ("-DENABLE_BF16=expf", True),
        ("-include stdint.h", True),
    ],
)
def test_a_build_waits_for_whole_nvcc_if_flags_change_macros(light, flags, waits):
    light.write("kernel.py", light_kernel())
    library = built(light, env={"NVCC_APPEND_FLAGS": flags})
    assert (library.compiler == "nvcc", library.verification == "pending") == (waits, not waits)


def with_prelude(prelude, factor=None):
    kernel = scale_kernel(factor=factor, jit="")
    return IMPORTS + kernel.replace("threads=128", f"threads=128, prelude={prelude!r}")


def test_with_a_prelude_a_check_takes_the_cut_and_a_build_has_it_verified(workspace):
    workspace.write("kernel.py", with_prelude("#define UNUSED 1\n"))
    assert built(workspace, "check", "--full").compiler == "nvcc on cut headers"
    assert built(workspace).verification == "same"


def test_a_macro_in_an_unroll_pragma_is_rejected_as_nvcc_rejects_it(workspace):
    prelude = "#define N 4\n__device__ void f(int *x) {\n#pragma unroll N\nwhile (*x) x++; }\n"
    workspace.write("kernel.py", with_prelude(prelude))
    assert '"N" is undefined' in workspace.here("check", "--full", status=1).stdout


def test_the_users_c_is_told_from_generated_code(workspace):
    message = scale_kernel("message", jit="").replace(
        "            for i", "            T.device_assert(x[0] > 0, 'bad; (x)')\n            for i"
    )
    call = scale_kernel("call", 'T.call_extern("float32", "[] { return 2.f; }")', jit="")
    workspace.write("kernel.py", IMPORTS + message + call)
    callback = "tilelang.register_cuda_postproc(lambda code, _: code + '// more')"
    workspace.write("callback.py", IMPORTS + callback + scale_kernel("callback", jit=""))
    kernels = workspace.json("build")["kernels"]
    assert {each["name"]: stored(workspace, each["key"]).compiler for each in kernels} == {
        "message": "nvcc on cut headers",
        "call": "nvcc",
        "callback": "nvcc",
    }


def test_no_file_holds_a_bad_cuts_code(light):
    spoil_cuts(light, OTHER_CODE)
    (kernel,) = light.json("build")["kernels"]
    wrong = stored(light, kernel["key"])

    light.here("build", "--output", "out")

    right = stored(light, kernel["key"])
    assert (light.root / "out/fill.so").read_bytes().startswith(right.code)
    assert (right.verification, right.compiler) == ("replaced", "nvcc")
    assert right.digest != wrong.digest
    light.write("tld.toml", 'device-compiler = "nvcc"\n' + (light.root / "tld.toml").read_text())
    assert built(light).digest == right.digest


def test_a_pickle_holds_verified_code(light, launched):
    spoil_cuts(light, OTHER_CODE)
    kernel = tld.load("kernel.py").compile()
    with pytest.warns(RuntimeWarning):
        launch(pickle.loads(pickle.dumps(kernel)))
    assert launched == [stored(light, kernel.key).digest] != [kernel._library.digest]


@pytest.mark.parametrize("live", [False, True])
def test_a_program_is_warned_and_gets_the_right_library_at_its_next_call(light, launched, live):
    spoil_cuts(light, OTHER_CODE)
    function = tld.load("kernel.py", live=live)
    kernel = function.compile()
    launch(kernel)
    verify_all(light)

    with pytest.warns(RuntimeWarning, match="`fill` has run a fast build whose code differs"):
        launch(kernel)
    launch(function.compile())

    right = stored(light, kernel.key).digest
    assert launched[0] != right
    assert launched[1:] == [right, right]


def test_a_capture_waits_for_the_result(light, launched):
    spoil_cuts(light, OTHER_CODE)
    kernel = tld.load("kernel.py").compile()
    with (
        mock.patch.object(verification, "is_capturing", return_value=True),
        pytest.warns(RuntimeWarning),
    ):
        launch(kernel)
    assert launched == [stored(light, kernel.key).digest]


def test_a_program_needs_neither_the_store_nor_the_source_to_be_told(light, launched):
    spoil_cuts(light, OTHER_CODE)
    kernel = tld.load("kernel.py").compile()
    light.here("cache", "clear")
    light.write("kernel.py", "# gone")
    with pytest.warns(RuntimeWarning):
        launch(kernel)
    assert launched == [stored(light, kernel.key).digest]


def test_a_kernel_that_only_a_cut_accepts_is_withdrawn(light, launched):
    spoil_cuts(light, MORE_NAMES)
    light.write("kernel.py", light_kernel("1) * T.call_extern('float32', 'only_in_the_cut'"))
    kernel = tld.load("kernel.py").compile()

    said = light.here("cache", "export", "all.tar", status=1).stderr

    assert "cannot export kernel.py:fill: the fast build of `fill` for sm_90a is withdrawn" in said
    assert not (light.root / "all.tar").exists()
    with pytest.raises(ToolchainFault, match=r"withdrawn.*only_in_the_cut"):
        launch(kernel)
    assert launched == []
    assert "only_in_the_cut" in light.here("build", status=1).stdout
    (light.root / "kernel.py").unlink()


def test_verifications_and_notices_outlive_the_daemon(light, launched):
    spoil_cuts(light, OTHER_CODE)
    kernel = tld.load("kernel.py").compile()
    os.kill(light.json("status")["pid"], 9)
    light.here("cache", "record", "records.toml")  # starts a daemon, and builds nothing
    listing = Store(str(light.home / "store")).path(UNVERIFIED, kernel.key)
    wait_until(lambda: not os.path.exists(listing), "the new daemon has verified it")
    light.stop()

    with pytest.warns(RuntimeWarning):
        launch(kernel)
    assert launched == [stored(light, kernel.key).digest]
    light.here("cache", "record", "records.toml")
    assert "`fill` for sm_90a is replaced" in light.json("status")["failures"][-1]


def test_a_killed_cicc_is_no_verdict(light):
    tools = native_tools(light.root)
    toolkit, home = Path(tools.nvcc).parent.parent, light.root / "cuda"
    shutil.copytree(toolkit, home, copy_function=os.symlink)
    (home / "bin/nvcc").unlink()
    shutil.copy(toolkit / "bin/nvcc", home / "bin")  # it looks for cicc beside its real self
    (home / "nvvm/bin/cicc").unlink()
    script = f"""#!/bin/sh
    [ -e {light.root}/kill ] && kill -9 $$
    exec {toolkit}/nvvm/bin/cicc "$@"
    """
    light.write("cuda/nvvm/bin/cicc", script).chmod(0o755)
    light.write("kernel.py", light_kernel())
    env = {"CUDA_HOME": str(home)}
    (kernel,) = light.json("build", "kernel.py", env=env)["kernels"]

    light.write("kill", "")
    said = light.here("cache", "export", "all.tar", "kernel.py", env=env, status=3).stderr
    assert "nvcc was cut short" in said
    assert stored(light, kernel["key"]).verification == "pending"
    assert not (light.home / "headers/retired").exists()

    (light.root / "kill").unlink()
    light.here("cache", "export", "all.tar", "kernel.py", env=env)
    assert stored(light, kernel["key"]).verification == "same"


INSTALLED = """
import pathlib, subprocess, sys, warnings
import tld
tld.install()
from kernel import scale

kernel, unused = scale(), scale(512)
held = kernel.adapter.executable
unused.export_library("exported.so")
subprocess.run([sys.executable, "-m", "tld", "cache", "export", "all.tar"], check=True)
with warnings.catch_warnings(record=True) as caught:
    try:
        kernel()  # with no tensors, it gets as far as choosing its library
    except (TypeError, ValueError):
        pass
print(*(warning.message for warning in caught))
assert kernel.adapter.executable is not held
kernel.export_library("called.so")
"""


def test_an_installed_program_switches_too_and_exports_only_verified_code(own_tilelang):
    workspace, text = own_tilelang, lambda: IMPORTS + scale_kernel(factor=1234.5, jit="")
    spoil_cuts(workspace, "#define blockIdx threadIdx\n", text)
    workspace.edit("kernel.py", "1234.5", "2345.5")
    workspace.write("main.py", INSTALLED)
    env = {"TILELANG_DEFAULT_TARGET": '{"kind": "cuda", "arch": "sm_90a"}'}

    said = workspace.python_with("tilelang", "import main", env=env).stdout

    assert "has run a fast build whose code differs" in said
    libraries = [
        stored(workspace, one["key"]) for one in workspace.json("cache", "ls")["libraries"]
    ]
    replaced = {library.code for library in libraries if library.verification == "replaced"}
    assert replaced == {
        (workspace.root / name).read_bytes() for name in ("exported.so", "called.so")
    }


def test_export_fails_and_says_why_if_it_cannot_take_a_named_kernel(own_scripted):
    workspace = own_scripted
    kernels = scale_kernel("good") + scale_kernel("unspecialized", parameters="n")
    workspace.write("kernel.py", IMPORTS + kernels)
    said = workspace.here("cache", "export", "all.tar", "kernel.py", status=1).stderr
    assert "cannot export kernel.py:unspecialized: " in said
    assert not (workspace.root / "all.tar").exists()

    workspace.here("cache", "export", "all.tar", "kernel.py:good")
    (library,) = workspace.home.glob("store/*/library/*")
    library.unlink()
    said = workspace.here("cache", "export", "all.tar", status=2).stderr
    assert "left out kernel.py:good: the store has not kept its build" in said


ON_A_GPU = """
import pytest, torch, tld

kernel, graph = tld.load("kernel.py").compile(), torch.cuda.CUDAGraph()
x, y = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda")
kernel(x, y)
assert y.count_nonzero() == 2

with pytest.warns(RuntimeWarning), torch.cuda.graph(graph):
    kernel(x, y)
graph.replay()
assert y.count_nonzero() == 256
"""


@pytest.mark.gpu
def test_on_a_gpu_a_rejected_kernel_computes_rightly_from_its_next_call(own_tilelang):
    major, minor = torch.cuda.get_device_capability()
    own_tilelang.environ["TLD_TARGET"] = f"sm_{major}{minor}{'a' if major >= 9 else ''}"
    spoil_cuts(own_tilelang, OTHER_CODE, lambda: IMPORTS + scale_kernel(jit=""))
    own_tilelang.python(ON_A_GPU)
