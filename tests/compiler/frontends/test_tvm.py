"""TVMScript files get what TileLang files get, from apache-tvm here or in another interpreter."""

import json
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
import tvm_ffi

import tld
from harness import DATA, EXAMPLES, IMPORTS, REPOSITORY, fresh_number, line_of, scale_kernel
from lsp_harness import Editor

SAMPLES = DATA / "tvmscript"
INTERPRETERS = {"0.25": sys.executable, "0.27": REPOSITORY / ".venv-tvm" / "bin" / "python"}
TVM_IMPORTS = "import tvm\nfrom tvm.script import ir as I\nfrom tvm.script import tirx as T\n"


@pytest.fixture(params=INTERPRETERS)
def version(request, workspace):
    """Makes the workspace use this version of apache-tvm, and puts the samples in it."""
    if request.param != "0.25":
        workspace.write("tld.toml", f'python = {{ tvm = "{INTERPRETERS[request.param]}" }}')
    for folder in (SAMPLES, EXAMPLES / "tvmscript"):
        shutil.copytree(folder, workspace.root, dirs_exist_ok=True)
    return request.param


def fill(name="fill", value=None, indent=""):
    lines = [
        "@T.prim_func(s_tir=True)",
        f'def {name}(A: T.Buffer((128,), "float32")):',
        '    for tx in T.thread_binding(128, thread="threadIdx.x"):',
        f"        A[tx] = {value or f'T.float32({fresh_number()})'}",
    ]
    return "\n" + "".join(f"{indent}{line}\n" for line in lines)


def problems(report):
    serious = (each for each in report["diagnostics"] if each["severity"] != "info")
    return [(each["code"], each["line"]) for each in serious]


def test_one_daemon_builds_both_kinds_of_file_on_the_fast_path(workspace, version):
    workspace.write("tiles.py", IMPORTS + scale_kernel())
    files = ["tiles.py", "layers.py", "shared_matmul.py", "vector_add.py", "bound.py"]
    report = workspace.json("build", *files, "ok_unscheduled.py", "ok_vector_add.py")
    assert all(kernel["library"] for kernel in report["kernels"])
    assert {kernel["name"] for kernel in report["kernels"]} == {
        *("scale", "Layers.linear", "Layers.rms_norm", "matmul", "vector_add", "matmul_blocks"),
        *("Module.reversed_squares", "Module.flip"),
    }
    assert {(each["code"], each["kernel"]) for each in report["diagnostics"]} == {
        ("default-schedule", name) for name in ("Layers.linear", "Layers.rms_norm", "matmul_blocks")
    }
    assert f"tvm {version}" in workspace.here("logs", "--lines", "10000").stdout
    halves = ["shared_matmul.py", "--arg", "dtype='float16'"]
    assert (
        "nvcc on cut headers" in workspace.here("inspect", *halves, "--stage", "resources").stdout
    )


def test_the_cuda_is_what_stock_tvm_generates(workspace, version):
    stock = """
import tvm, shared_matmul
target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
print(tvm.tirx.build(shared_matmul.matmul(512, 512, 512), target).imports[0].inspect_source())
"""
    command = [INTERPRETERS[version], "-c", stock]
    expected = workspace.run(command, env={"TVM_COMPILE_FORCE_FALLBACK": "1"}).stdout
    ours = workspace.here("inspect", "shared_matmul.py", "--stage", "cuda").stdout
    assert "__syncthreads" in ours
    assert ours.strip() == expected.strip()


def test_the_bad_samples_are_reported_on_their_lines(workspace, version):
    files = ["bad_lower_unbound.py", "bad_nvcc_extern.py", "bad_parse_undefined.py"]
    report = workspace.json("check", "--full", *files, status=1)
    assert problems(report) == [("unbound-gpu-code", 9), ("device-compile", 8), ("elaboration", 8)]
    _, extern, undefined = report["diagnostics"]
    assert "no_such_device_fn" in extern["message"]
    assert (undefined["column"], undefined["end_column"]) == (25, 26)
    assert undefined["message"] == "Undefined variable: D"


def test_each_fault_is_reported_on_its_line(workspace, version):
    path = workspace.root / "faults.py"
    marks = (re.search(r"  # ([a-z-]+)$", line) for line in path.read_text().split("\n"))
    expected = [(mark[1], number) for number, mark in enumerate(marks, 1) if mark]
    report = workspace.json("check", "--full", path, "--target", "sm_90", status=1)
    assert problems(report) == expected
    (in_macro,) = (each for each in report["diagnostics"] if each["kernel"] == "through_a_macro")
    assert in_macro["related"][0]["line"] == line_of(path, "clear(A, 128)")


def test_a_parse_error_counts_characters_and_spares_the_other_kernels(workspace, version):
    broken = fill("broken", 'T.call_extern("float32", "é", missing)', indent="    ")
    path = workspace.write("k.py", f"{TVM_IMPORTS}{fill()}\ndef make():{broken}    return broken\n")
    report = workspace.json("check", path, status=1)
    assert [kernel["status"] for kernel in report["kernels"]] == ["checked", "failed"]
    (found,) = report["diagnostics"]
    line = path.read_text().split("\n")[found["line"] - 1]
    assert line[found["column"] - 1 : found["end_column"] - 1] == "missing"


def test_an_edit_in_a_module_lowers_that_function_and_its_callers(workspace, version):
    offset, value = fresh_number(), fresh_number()
    helper = f"""
    @T.prim_func(s_tir=True, private=True)
    def shifted(x: T.float32) -> T.float32:
        return x + T.float32({offset})
"""
    caller = fill("caller", "Module.shifted(A[tx])", indent="    ")
    other = fill("other", f"T.float32({value})", indent="    ")
    module = f"\n@I.ir_module(s_tir=True)\nclass Module:{helper}{caller}{other}"
    workspace.write("k.py", TVM_IMPORTS + module)

    def rebuilt():
        before = workspace.counters()
        kernels = workspace.json("build", "k.py")["kernels"]
        built = [kernel["name"] for kernel in kernels if kernel["status"] == "built"]
        assert workspace.work_since(before) == (len(built), len(built))
        return built

    assert rebuilt() == ["Module.caller", "Module.other"]
    workspace.edit("k.py", f"({offset})", f"({offset}1)")
    assert rebuilt() == ["Module.caller"]
    workspace.edit("k.py", f"({value})", f"({value}1)")
    assert rebuilt() == ["Module.other"]
    workspace.edit("k.py", "class Module:", "class Module:\n    # a comment")
    assert rebuilt() == []


def test_a_diagnostic_follows_its_line_with_no_new_lowering(workspace, version):
    path = workspace.write("k.py", TVM_IMPORTS + fill(value=f"A[128] * {fresh_number()}"))
    workspace.here("check", path, status=1)
    before = workspace.counters()
    workspace.edit("k.py", "    for tx", "    # one more line\n    for tx")
    report = workspace.json("check", path, status=1)
    assert problems(report) == [("out-of-bounds", line_of(path, "A[128]"))]
    assert workspace.work_since(before) == (0, 0)


@pytest.mark.parametrize(
    "ending",
    [
        'return tvm.IRModule({"fill": fill})',
        "return tvm.s_tir.Schedule(fill)",
        'return tvm.compile(fill, target="cuda")',
    ],
)
def test_a_factory_may_return_a_module_or_compile_it(workspace, ending):
    factory = f"\ndef make(value):{fill(value='T.float32(value)', indent='    ')}    {ending}\n"
    workspace.write("k.py", TVM_IMPORTS + factory)
    cuda = workspace.here("inspect", "k.py", "--arg", "value=3", "--stage", "cuda").stdout
    assert "0x1.8p+1f" in cuda


def test_a_jit_function_in_tirx_is_built_with_its_own_pipeline(workspace, version):
    workspace.write(
        "k.py",
        """
        from tvm.script import tirx as T

        # tld: width=64
        @T.jit
        def clear(A: T.Buffer((4, 64), "float32"), *, width: T.constexpr):
            T.device_entry()
            row = T.cta_id([4])
            column = T.thread_id([width])
            A[row, column] = T.float32(0)
        """,
    )
    (kernel,) = workspace.json("build", "k.py")["kernels"]
    assert (kernel["args"], kernel["status"]) == ({"width": "64"}, "built")
    assert "__launch_bounds__(64" in workspace.here("inspect", "k.py", "--stage", "cuda").stdout


def test_a_registered_callback_has_its_say(workspace, version):
    callback = """
@tvm.register_global_func("tvm_callback_cuda_postproc")
def postprocess(code, target):
    return code + "// first version"
"""
    workspace.write("k.py", TVM_IMPORTS + callback + fill())
    assert "// first version" in workspace.here("inspect", "k.py", "--stage", "cuda").stdout
    workspace.edit("k.py", "first", "second")
    assert "// second version" in workspace.here("inspect", "k.py", "--stage", "cuda").stdout


def test_a_replaced_device_compile_is_checked_and_not_built(workspace):
    callback = """
@tvm.register_global_func("tvm_callback_cuda_compile", override=True)
def without_fast_math(code): ...
"""
    workspace.write("k.py", TVM_IMPORTS + callback + fill())
    assert problems(workspace.json("check", "k.py")) == []
    (found,) = workspace.json("build", "k.py", status=1)["diagnostics"]
    assert "it replaces `tvm_callback_cuda_compile`" in found["message"]


@pytest.mark.parametrize("version", ["0.27"], indirect=True)
def test_tvms_variables_decide_the_arithmetic(workspace, version):
    workspace.write("k.py", TVM_IMPORTS + fill(value=f"A[tx] + T.float32({fresh_number()})"))
    for environ, flushes in [
        ({}, True),
        ({"TVM_CUDA_NVRTC_EXTRA_OPTS": "--ftz=false"}, False),
        ({"TVM_CUDA_COMPILE_MODE": "nvcc", "TVM_CUDA_NVCC_NO_FAST_MATH": "1"}, False),
    ]:
        ptx = workspace.here("inspect", "k.py", "--stage", "ptx", env=environ).stdout
        assert ("add.ftz.f32" in ptx, "add.f32" in ptx) == (flushes, not flushes)


def test_a_factory_is_built_with_the_pass_context_of_its_compile(workspace, version):
    factory = """
def make(config={"tirx.disable_vectorize": True}, disabled=()):
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((128,), "float32")):
        for tx in T.thread_binding(32, thread="threadIdx.x"):
            for i in T.vectorized(4):
                A[tx * 4 + i] = T.float32(1)

    with tvm.transform.PassContext(config=config, disabled_pass=disabled):
        return tvm.compile(main, "cuda")
"""
    workspace.write("k.py", TVM_IMPORTS + factory)
    assert "float4" not in workspace.here("inspect", "k.py").stdout
    assert "float4" in workspace.here("inspect", "k.py", "--arg", "config={}").stdout
    report = workspace.json("build", "k.py", "--arg", "disabled=['tirx.Simplify']", status=1)
    assert [code for code, _ in problems(report)] == ["pretence"]


def test_constants_keep_every_digit_in_c(workspace, version, monkeypatch):
    doubles, single = [3.141592653589793, -1 / 3, 1.000001e299, 0.5], 16777215.0
    stores = [
        f"A[{at}] = tvm.tirx.FloatImm('float64', {value})" for at, value in enumerate(doubles)
    ]
    lines = ['def digits(A: T.Buffer((4,), "float64"), B: T.Buffer((1,), "float32")):', *stores]
    lines.append(f"B[0] = T.if_then_else(A[0] > 0, T.max(T.float32({single}), B[0]), 0)")
    workspace.write("k.py", TVM_IMPORTS + "@T.prim_func(s_tir=True)\n" + "\n    ".join(lines))
    monkeypatch.setenv("TLD_HOME", str(workspace.home))
    a, b = torch.zeros(4, dtype=torch.float64), torch.zeros(1)

    tld.load(workspace.root / "k.py", target="c")(a, b)

    assert (a.tolist(), b.item()) == (doubles, single)


def test_every_stage_can_be_inspected(workspace, version):
    expected = {
        "tir": "def flip(",
        "lowered": "def flip_kernel(",
        "host": "tld_launcher.h",
        "ptx": ".entry flip_kernel",
        "passes": "tirx.SplitHostDevice",
        "resources": "65536 bytes",
    }
    for stage, text in expected.items():
        assert text in workspace.here("inspect", "bound.py:Module.flip", "--stage", stage).stdout


def test_pass_configs_are_tvms_own(workspace, version):
    cuda = ["inspect", "bound.py:Module.flip", "--stage", "cuda"]
    assert "float4" in workspace.here(*cuda).stdout
    assert (
        "float4" not in workspace.here(*cuda, "--pass-config", "tirx.disable_vectorize=True").stdout
    )
    refused = workspace.here(*cuda, "--pass-config", "tirx.disable_vectorise=True", status=2)
    assert "did you mean `tirx.disable_vectorize`?" in refused.stderr


def test_a_launcher_builds_for_buffers_that_c_has_no_type_for(workspace, version):
    workspace.write(
        "k.py",
        """
        from tvm.script import tirx as T

        # tld: dtype=sweep("bfloat16", "float32x4", "float8_e4m3fn", "float4_e2m1fn")
        def copy(dtype):
            @T.prim_func(s_tir=True)
            def main(A: T.Buffer((128,), dtype), B: T.Buffer((128,), dtype)):
                for tx in T.thread_binding(128, thread="threadIdx.x"):
                    B[tx] = A[tx]

            return main
        """,
    )
    assert [bool(each["library"]) for each in workspace.json("build", "k.py")["kernels"]] == [
        True
    ] * 4


def test_the_launcher_calls_the_driver_as_cuda_h_declares_it(workspace, version):
    """With a stand-in for the driver, so that a machine with no GPU checks this much."""
    (headers, *_) = Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/include")
    includes = [headers, *tvm_ffi.libinfo.include_paths()]
    compile_driver = ["g++", "-shared", "-fPIC", "-o", "libcuda.so.1", "-Wl,-soname,libcuda.so.1"]
    workspace.run([*compile_driver, "printing_driver.cc", *(f"-I{each}" for each in includes)])
    kernels = workspace.json("build", "bound.py", "portable.py:two_outputs")["kernels"]
    libraries = [kernel["library"] for kernel in kernels]
    printed = workspace.run([sys.executable, "launch_on_driver.py", *libraries]).stdout
    assert printed.splitlines() == [
        "context of device 1",
        "allocate 1216 bytes on device 1",
        "reversed_squares_kernel <<<3, 128, 0>>> in stream 77",
        "reversed_squares_kernel_1 <<<3, 128, 0>>> in stream 77",
        "free",
        "context of device 1",
        "flip_kernel may use 65536 bytes on device 1",
        "flip_kernel <<<1, 128, 65536>>> in stream 77",
        "context of device 1",
        "two_outputs_kernel <<<1, 1024, 0>>> in stream 77",
        "cuLaunchKernelEx failed: made to fail",
    ]


def test_an_undefined_function_is_reported_for_the_cpu_too(workspace, version):
    report = workspace.json("build", "faults.py:missing_in_a_block", "--target", "c", status=1)
    assert problems(report) == [
        ("device-compile", line_of(workspace.root / "faults.py", "nowhere"))
    ]
    assert report["diagnostics"][0]["message"] == "`nowhere` is not defined"


def test_a_hang_in_lowering_is_traced_to_its_loop(workspace):
    workspace.write("tld.toml", "timeout = 2")
    endless = "        for i in T.unroll(1 << 30):\n            A[tx] = A[tx] + 1.0\n"
    path = workspace.write("k.py", TVM_IMPORTS + fill() + endless)
    (found,) = workspace.json("check", path, status=1)["diagnostics"]
    assert found["line"] == line_of(path, "T.unroll")


async def test_an_editor_shows_unsaved_mistakes_and_hovers(workspace, version):
    editor = await Editor(workspace).start()
    try:
        buffer = editor.open("bound.py")
        assert await buffer.diagnostics() == []
        assert "64 KiB" in await buffer.hover("$0tile = T.alloc")
        shown = await buffer.hover("Y[i * 128 + tx] $0= tile")
        assert "16383" in shown and "threadIdx.x" in shown
        buffer.type("tile[16383 - (i * 128 + tx)]", "tile[16384]")
        (found,) = await buffer.diagnostics()
        assert (found.code, found.range.start.line) == (
            "out-of-bounds",
            buffer.at("tile[16384]").line,
        )
    finally:
        await editor.stop()


def test_thread_bindings_are_refused_for_the_cpu(workspace, version):
    report = workspace.json("check", "vector_add.py", "--target", "c", status=1)
    assert problems(report) == [("lowering", line_of(workspace.root / "vector_add.py", "blockIdx"))]


def test_kernels_match_numpy_in_a_process_that_runs_tilelang_kernels(workspace, version):
    workspace.write("tiles.py", IMPORTS + scale_kernel(factor=3.0))
    workspace.python_with(
        "torch",
        """
        import sys
        import numpy as np, pytest, torch, tld

        def close(tensor, expected):
            np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-4, atol=1e-4)

        scale = tld.load("tiles.py", target="c")()
        linear = tld.load("layers.py:Layers.linear", target="c")
        rms_norm = tld.load("layers.py:Layers.rms_norm", target="c", out_idx=-1)
        two_outputs = tld.load("portable.py:two_outputs", target="c", out_idx=[4, 3])
        w = torch.randn(256, 256)
        for rows in (1, 5, 1000):  # the last needs scratch memory beyond the stack's
            x, y = torch.randn(rows, 256), torch.empty(rows, 256)
            a = x.numpy()
            close(scale(x[0]), a[0] * 3)
            assert linear(x, w, y) is None
            close(y, a @ w.numpy())
            close(rms_norm(x), a / np.sqrt((a * a).mean(1, keepdims=True) + 1e-6))

        ramp, pairs = two_outputs(torch.arange(5.0), 0.5, 3)
        close(pairs, np.array([[0, 1], [2, 3], [4, 4]]) + 0.5)
        assert ramp.dtype == torch.int64 and ramp.tolist() == [0, 1, 2]
        extremes = tld.load("portable.py:extremes", target="c", out_idx=0)().tolist()
        assert repr(extremes) == "[1e-310, -inf, nan]"
        double = tld.load("portable.py:double", target="c", out_idx=1)(8, "float16")
        close(double(torch.arange(8).half()), np.arange(8) * 2)

        with pytest.raises(ValueError, match=r"`X` must have shape \\(rows, 256\\), not \\(3,\\)"):
            rms_norm(torch.zeros(3))
        with pytest.raises(tld.CompileError, match="no input gives its extent `n`"):
            tld.load("portable.py:two_outputs", target="c", out_idx=[0, 3]).compile()
        # A library for a GPU loads here too, and checks its arguments before it needs a driver.
        with pytest.raises(ValueError, match="`A` must be on a cuda device, not cpu"):
            tld.load("vector_add.py", target="sm_90a", out_idx=2)(w[0], w[1])
        assert not {"tvm", "tilelang"} & set(sys.modules)
        """,
    )


def test_a_library_loads_beside_tilelang_itself(workspace):
    shutil.copytree(SAMPLES, workspace.root, dirs_exist_ok=True)
    printed = workspace.python_with(
        "tilelang",
        """
        import tilelang, torch, tld
        double = tld.load("portable.py:double", target="c", out_idx=1)(3)
        print(double(torch.ones(3)).tolist())
        """,
    ).stdout
    assert json.loads(printed.splitlines()[-1]) == [2, 2, 2]


def test_without_apache_tvm_one_diagnostic_says_what_to_install(workspace, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    workspace.write("tld.toml", f'python = {{ tvm = "{tmp_path}/bare/bin/python" }}')
    workspace.write("k.py", TVM_IMPORTS + fill("first") + fill("second"))
    workspace.write("tiles.py", IMPORTS + scale_kernel())
    report = workspace.json("check", ".", status=1)
    assert problems(report) == [("missing-compiler", 3)]
    statuses = {kernel["name"]: kernel["status"] for kernel in report["kernels"]}
    assert statuses == {"first": "failed", "second": "failed", "scale": "checked"}
    printed = workspace.here("check", "k.py", status=1)
    assert "pip install '.[tvm]'" in printed.stdout + printed.stderr

    # Installing it takes effect under the running daemon.
    (theirs,) = INTERPRETERS["0.27"].parent.parent.glob("lib/*/site-packages")
    (ours,) = tmp_path.glob("bare/lib/*/site-packages")
    for package in theirs.iterdir():
        (ours / package.name).symlink_to(package)
    assert problems(workspace.json("check", ".")) == []
