"""Files with the habits of real scripts get their kernels lowered, with no directive."""

import textwrap

import pytest

from harness import IMPORTS, Workspace, line_of, scale_kernel

HEAD = IMPORTS + "import torch\n"
MAIN = "if __name__ == '__main__': "
SCALE = scale_kernel(factor=2.0, parameters="n")
FACTORY = SCALE.replace("@tilelang.jit(out_idx=[-1])\n", "")
TILED = scale_kernel(factor=2.0, parameters="n, tile=None").replace("128", "tile")
EAGER = """
@tilelang.jit
def scale(x):
    n = T.const("n")
    x: T.Tensor[(n,), T.float32]
    y = T.empty((n,), T.float32)
    with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
        for i in T.Parallel(128):
            y[block * 128 + i] = x[block * 128 + i] * 2.0
    return y
"""


def indented(text):
    return textwrap.indent(text, "    ")


def script(driver, kernel=SCALE):
    return f"{HEAD}{kernel}\n\n{textwrap.dedent(driver)}"


# Name: the file, and the values of `n` that it asks for.
HABITS = {
    "no_guard": (script("kernel = scale(256)\nkernel(torch.randn(256).cuda())"), [256]),
    "tests": (
        script("""
        import pytest
        import tilelang.testing

        @pytest.fixture
        def width():
            yield 128

        @tilelang.testing.requires_cuda
        @pytest.mark.parametrize("a", [1, pytest.param(2, id="two")])
        @pytest.mark.parametrize("b, c", [(1, 0), (3, 0)])
        def test_sizes(a, b, c, width):
            scale(a * b * width + c)

        class TestMore:
            def test_one(self):
                scale(1024)

        def test_a_bad_size():
            with pytest.raises(Exception):
                scale("none")

        if __name__ == "__main__":
            tilelang.testing.main()
        """),
        [128, 256, 384, 768, 1024],
    ),
    "device_queries": (
        script("""
        from tilelang.carver.arch import CUDA, driver
        from tilelang.contrib import nvcc
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        assert properties.multi_processor_count == driver.get_num_sms()
        assert CUDA("cuda").compute_max_core == driver.get_num_sms()
        scale(128 * driver.get_num_sms())
        scale(128 * torch.cuda.get_device_capability()[0])
        scale(1280 * int(float(nvcc.get_target_compute_version())))
        scale(properties.shared_memory_per_block_optin)
        scale(driver.get_max_dynamic_shared_size_bytes())
        """),
        [128 * 9, 1280 * 9, 128 * 132, 227 << 10, 228 << 10],
    ),
    "checks_and_benchmarks": (
        script("""
        from tilelang.profiler import do_bench

        @torch.compile
        def reference(x):
            for row in range(10**9):
                x = x + 1
            return x

        def main():
            x = torch.randn(128, device="cuda")
            first = scale(128)
            torch.testing.assert_close(first(x), reference(x))
            assert (first(x) - x).abs().max() < 1e-9
            profiler = first.get_profiler()
            profiler.assert_allclose(reference)
            print(f"{1 / profiler.do_bench():.2f}", first.get_kernel_source())
            do_bench(lambda: scale(256)(torch.cat([first(x), x])))
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            with torch.profiler.profile(), torch.cuda.stream(torch.cuda.Stream()):
                scale(384)
            torch.cuda.synchronize()
            scale(512 if start.elapsed_time(end) else 0)

        if __name__ == "__main__":
            main()
        """),
        [128, 256, 384, 512],
    ),
    "backward": (
        script(
            """
        class Twice(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return scale(x)

            @staticmethod
            def backward(ctx, grad):
                return scale(torch.cat([grad, torch.ones(128, device=grad.device)]))[:256]

        x = torch.randn(256, device="cuda", requires_grad=True)
        Twice.apply(x).sum().backward()
        """,
            EAGER,
        ),
        [256, 384],
    ),
    "nested_jit": (
        script(
            "make(256)(128)",
            f"def make(n):{indented(TILED.replace('(n, tile=', '(tile='))}\n    return scale",
        ),
        [256],
    ),
    "nested_factory": (
        script(
            "tilelang.compile(make(256)(128))",
            "def make(n):"
            + indented(TILED.replace("(n, tile=", "(tile=").replace("@tilelang", "#"))
            + "\n    return scale",
        ),
        [256],
    ),
    "method": (
        script(
            "tilelang.compile(Ops(object()).scale(256))",
            "class Ops:\n    def __init__(self, owner): ..."
            + indented(FACTORY.replace("(n)", "(self, n)")),
        ),
        [256],
    ),
    "global_from_main": (
        script(
            "if __name__ == '__main__':\n    FACTOR = 3.0\n    scale(256)",
            SCALE.replace("2.0", "FACTOR"),
        ),
        [256],
    ),
    "lambda_argument": (
        script(
            "scale(256, lambda value: value + 1)",
            SCALE.replace("(n)", "(n, then)").replace("2.0", "then(1.0)"),
        ),
        [256],
    ),
    "tensor_for_a_size": (
        script(
            "scale(torch.tensor([128, 256], device='cuda').sum(), 0)",
            SCALE.replace("(n):", "(total, n):\n    n = int(total)").replace(
                "2.0", "1.0 / (n - 1)"
            ),
        ),
        [0],
    ),
    "exit_after_a_failed_check": (
        script(
            MAIN + "import sys\n"
            "if __name__ == '__main__':\n"
            "    if scale(128)(torch.ones(128).cuda()).sum() != 256:\n"
            "        sys.exit(1)\n"
            "    scale(256)"
        ),
        [128, 256],
    ),
    "lower_only": (script("print(tilelang.lower(scale(256)).kernel_source)", FACTORY), [256]),
    "after_a_crash": (script(MAIN + "import ctypes; scale(128); ctypes.string_at(0)"), [128]),
}
TUNED = {
    "decorated": script(
        "scale(4096)",
        "\n@tilelang.autotune(configs=[{'tile': 32 * t} for t in range(1, 66)])" + TILED[1:],
    ),
    "from_kernel": script(
        """
        from tilelang.autotuner import AutoTuner
        configs = [{"n": 4096, "tile": 32 * t} for t in range(1, 66)]
        result = AutoTuner.from_kernel(scale, configs).set_compile_args(out_idx=[-1]).run()
        """,
        TILED.replace("@tilelang", "#"),
    ),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory, shared_home):
    workspace = Workspace.at(tmp_path_factory.mktemp("habits"), shared_home)
    for name, text in ({name: text for name, (text, _) in HABITS.items()} | TUNED).items():
        workspace.write(f"{name}.py", text.encode())
    return workspace.json("check", ".", "--target", "sm_90a", status=None)


def of_file(report, name):
    return [
        [each for each in report[part] if each["file"].endswith(f"/{name}.py")]
        for part in ("kernels", "diagnostics")
    ]


def sizes(kernels):
    return sorted(int(each["args"]["n"]) for each in kernels)


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_is_no_obstacle(report, habit):
    kernels, diagnostics = of_file(report, habit)
    warnings = ["calls-left-out"] if habit == "after_a_crash" else []
    assert [each["code"] for each in diagnostics] == warnings
    assert sizes(kernels) == HABITS[habit][1]
    assert all(each["args_from"] == "rehearsal" and each["key"] for each in kernels)


@pytest.mark.parametrize("style", TUNED)
def test_an_autotuner_gives_a_few_configurations_and_none_that_it_would_skip(report, style):
    kernels, diagnostics = of_file(report, style)
    assert diagnostics == []
    assert [each["args"]["tile"] for each in kernels] == ["32"]  # 1056 and 2080 threads do not fit


def test_options_given_at_a_compile_are_honoured(workspace):
    options = "out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}"
    workspace.write("called.py", script(f"tilelang.compile(scale(256), {options})", FACTORY))
    workspace.write("stated.py", HEAD + f"# tld[{options}]: n=256" + FACTORY)
    workspace.write("plain.py", HEAD + "# tld: n=256" + FACTORY)
    kernels = workspace.json("check", "called.py", "stated.py", "plain.py")["kernels"]
    called, stated, plain = (each["key"] for each in kernels)
    assert called == stated != plain


def test_a_size_from_a_missing_module_is_made_up(workspace):
    driver = "from no_such_library import unpad\nscale(unpad(torch.ones(9)).shape[0], 64)"
    workspace.write("k.py", script(driver, TILED))
    (kernel,) = workspace.json("check", "k.py")["kernels"]
    assert (kernel["args"]["tile"], bool(kernel["key"])) == ("64", True)


def test_a_rehearsal_that_finds_nothing_says_where_it_failed(workspace):
    path = workspace.write("k.py", script("scale(int(open('absent').read()))"))
    report = workspace.json("check", "k.py")
    (note,) = report["diagnostics"]
    assert (report["kernels"][0]["status"], note["severity"]) == ("unspecialized", "info")
    assert note["related"][0]["line"] == line_of(path, "absent")
    assert "# tld: n=..." in workspace.here("check", "k.py", "--strict", status=1).stdout


@pytest.mark.parametrize(
    ("fault", "code"),
    [("import ctypes; ctypes.string_at(0)", "crash"), ("assert n > 999", "elaboration")],
)
def test_a_kernel_that_stops_the_rehearsal_spares_its_neighbours(workspace, fault, code):
    broken = scale_kernel("broken", parameters="n").replace("(n):", f"(n):\n    {fault}")
    path = workspace.write("k.py", script("broken(128)\nscale(256)", broken + SCALE))
    report = workspace.json("check", "k.py", status=1)
    assert [(k["args"], k["status"] == "failed") for k in report["kernels"]] == [
        ({"n": "128"}, True),
        ({"n": "256"}, False),
    ]
    assert [(d["code"], d["line"]) for d in report["diagnostics"]] == [(code, line_of(path, fault))]


def test_a_rehearsal_that_never_ends_keeps_what_it_found(workspace):
    workspace.here("check", workspace.write("warm.py", HEAD + scale_kernel()))
    workspace.write("tld.toml", "timeout = 3")
    workspace.write("k.py", script(MAIN + "import threading; scale(256); threading.Event().wait()"))
    assert sizes(workspace.json("check", "k.py")["kernels"]) == [256]


def test_a_script_without_kernels_stands_for_those_that_it_calls(workspace):
    workspace.write("library.py", HEAD + SCALE + scale_kernel("unused", parameters="n"))
    workspace.write("run.py", "from library import scale\nscale(256)")
    assert sizes(workspace.json("check", "run.py")["kernels"]) == [256]

    workspace.edit("run.py", "256", "384")
    assert sizes(workspace.json("check", "library.py:scale")["kernels"]) == [384]

    (workspace.root / "run.py").unlink()
    assert workspace.json("check", "library.py:scale")["kernels"][0]["status"] == "unspecialized"


def test_the_dynamic_sizes_of_a_launch_reach_the_dry_run(workspace):
    """The fault shows at one size only, which the dry run would not try by itself."""
    kernel = """
@tilelang.jit(out_idx=[-1])
def copy():
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(T.if_then_else(n == 777, 1, T.ceildiv(n, 128)), threads=128) as block:
            for i in T.Parallel(128):
                y[block * 128 + i] = x[block * 128 + i]

    return main
"""
    workspace.write("k.py", script("copy()(torch.ones(777).cuda())", kernel))
    (warning,) = workspace.json("check", "k.py", "--target", "sm_90a")["diagnostics"]
    assert warning["code"] == "unwritten-output"
    assert "n=777" in str([warning["message"], warning["notes"]])


@pytest.mark.parametrize(
    "guard",
    [
        "@tilelang.testing.requires_cuda_compute_version_eq(10, 0)\ndef test_it():",
        "def test_it():\n"
        "    if torch.cuda.get_device_capability()[0] < 10: pytest.skip('needs Blackwell')",
    ],
)
def test_a_kernel_behind_a_test_for_another_gpu_is_checked_for_that_one(workspace, guard):
    guarded = SCALE.replace("(n):", "(n):\n    assert torch.cuda.get_device_capability()[0] == 10")
    workspace.write("tld.toml", 'target = "sm_90a"')
    workspace.write("k.py", HEAD + guarded)
    workspace.write(
        "test_k.py", f"import k, pytest, tilelang.testing, torch\n{guard}\n    k.scale(256)"
    )

    report = workspace.json("check", "k.py")
    assert [(one["target"], one["args"]) for one in report["kernels"]] == [
        ("sm_100a", {"n": "256"})
    ]
    assert report["diagnostics"] == []

    (kernel,) = workspace.json("check", "k.py", "--target", "sm_90a")["kernels"]
    assert "meant for sm_100a" in kernel["reason"]


def test_the_setting_turns_it_off(workspace):
    workspace.write("tld.toml", "rehearse = false")
    workspace.write("k.py", script("scale(256)"))
    assert workspace.json("check", "k.py")["kernels"][0]["status"] == "unspecialized"


class TestMemory:
    @staticmethod
    def check(workspace, status=0):
        """The report, and how many rehearsals it took."""
        before = workspace.counters().get("rehearsals", 0)
        report = workspace.json("check", "k.py", status=status)
        return report, workspace.counters().get("rehearsals", 0) - before

    def test_only_a_change_to_the_calling_code_rehearses_again(self, workspace):
        workspace.write("sizes.py", "N = 256")
        workspace.write("k.py", script("from sizes import N\nscale(N)"))
        for file, old, new, n, rehearsals in [
            ("k.py", "", "", 256, 1),
            ("k.py", "* 2.0", "* 3.0  # more\n", 256, 0),
            ("k.py", "scale(N)", "scale(2 * N)", 512, 1),
            ("sizes.py", "256", "512", 1024, 1),
        ]:
            workspace.edit(file, old, new)
            report, count = self.check(workspace)
            assert (sizes(report["kernels"]), count) == ([n], rehearsals)

    def test_a_file_that_calls_no_kernel_is_not_rehearsed(self, workspace):
        workspace.write("k.py", HEAD + "print(torch.ones(2))" + scale_kernel())
        assert self.check(workspace)[1] == 0

    def test_the_call_is_cited_where_it_now_is(self, workspace):
        path = workspace.write("k.py", script("scale(256)"))
        self.check(workspace)
        workspace.edit("k.py", "    return main", "\n\n    assert n > 999\n    return main")
        line = line_of(path, "scale(256)")
        assert f"line {line}" in workspace.here("check", "k.py", status=1).stdout

    def test_mending_a_kernel_finds_those_that_need_its_result(self, workspace):
        first = EAGER.replace("scale", "first").replace("T.Parallel", "T.Parallelo")
        workspace.write("k.py", script("scale(first(torch.ones(256).cuda()))", first + EAGER))
        report, _ = self.check(workspace, status=1)
        assert [each["status"] for each in report["kernels"]] == ["failed", "unspecialized"]
        workspace.edit("k.py", "Parallelo", "Paralle")
        assert self.check(workspace, status=1)[1] == 0
        workspace.edit("k.py", "Paralle(", "Parallel(")
        assert sizes(self.check(workspace)[0]["kernels"]) == [256, 256]

    def test_arguments_of_every_kind_are_stored(self, workspace):
        kernel = SCALE.replace("(n)", "(n, a, b, shape, tiling, like)")
        driver = """
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class Tiling:
            rows: int
        like = torch.ones(3, 5).cuda().T
        scale(T.dynamic("n"), torch.int8, T.bfloat16, (1, (2, 3)), Tiling(64), like)
        """
        workspace.write("k.py", script(driver, kernel))
        before = workspace.json("check", "k.py")["kernels"]
        rehearsals = workspace.counters()["rehearsals"]
        for entry in workspace.home.glob("store/v1/rehearsal/*"):
            entry.touch()  # so that it is read from the disk again
        workspace.edit("k.py", "2.0", "3.0")
        (after,) = workspace.json("check", "k.py")["kernels"]
        assert workspace.counters()["rehearsals"] == rehearsals
        assert after["args"] == before[0]["args"]
        assert after["key"] != before[0]["key"]
        assert after["args"]["tiling"] == "Tiling(rows=64)"
        assert after["args"]["like"] == "tensor((5, 3), torch.float32, (1, 5))"

    def test_arguments_that_no_longer_fit_are_dropped_quietly(self, workspace):
        workspace.write("k.py", script("scale(n=256)"))
        self.check(workspace)
        workspace.edit("k.py", "scale(n):", "scale(m=128):\n    n = m")
        report, _ = self.check(workspace)
        assert report["diagnostics"] == []
        assert [each["args_from"] for each in report["kernels"]] == ["defaults"]
