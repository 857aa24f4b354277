"""tld serves the compiles of unchanged TileLang programs."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from harness import IMPORTS, REPOSITORY, TLD, fresh_number, line_of, scale_kernel, wait_until

CPU = {"TILELANG_DEFAULT_TARGET": "c"}
HOPPER = {"TILELANG_DEFAULT_TARGET": '{"kind": "cuda", "arch": "sm_90a"}'}
ONES = "import torch\nones = torch.ones(256)\n"
# A kernel whose result is a macro from a header.
FROM_HEADER = """
def from_header(**options):
    @T.prim_func
    def main(y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128, prelude='#include "value.h"\\n'):
            for i in T.Parallel(128):
                y[i] = T.call_extern("float32", "value")
    return tilelang.compile(main, out_idx=[0], **options)
"""


def program(workspace, code, name="main.py", head=IMPORTS + ONES):
    return workspace.write(name, head + textwrap.dedent(code))


def fallbacks_since(workspace, before):
    now = workspace.json("status")["fallbacks"]
    return {reason for reason, count in now.items() if count > before.get(reason, 0)}


def test_every_way_to_compile_gives_a_real_kernel_and_is_recorded(workspace):
    factor = fresh_number()
    workspace.write(
        "kernels.py",
        IMPORTS
        + scale_kernel(factor=factor)
        + scale_kernel("plain", factor, "n, unused=1").replace("@tilelang.jit(out_idx=[-1])", "")
        + textwrap.dedent(f"""
        @tilelang.jit
        def eager(x, shift):
            n = T.const("n")
            x: T.Tensor((n,), T.float32)
            y = T.empty((n,), T.float32)
            with T.Kernel(1, threads=128):
                for i in T.serial(n):
                    y[i] = x[i] * {factor} + shift
            return y
        """),
    )
    program(
        workspace,
        f"""
        import inspect, tvm_ffi
        from kernels import eager, plain, scale

        kernel = scale()
        assert type(kernel) is tilelang.JITKernel
        assert kernel(ones)[0] == {factor} and eager(ones, 2)[0] == {factor} + 2
        assert "main_kernel" in kernel.get_kernel_source() and "main" in kernel.get_host_source()
        assert kernel.get_profiler().adapter is kernel.adapter
        kernel.export_library("out/scale.so")
        y = torch.zeros(256)
        made = tvm_ffi.load_module("out/scale.so")["main"](ones, y)  # 0.1.12 fills `y`
        assert (y if made is None else made)[0] == {factor}

        in_place, y = tilelang.compile(plain(256)), torch.zeros(256)
        in_place(ones, y)
        assert y[0] == {factor}
        assert tilelang.compile(plain(128), out_idx=-1)(ones[:128])[0] == {factor}
        (by_thread,) = scale.par_compile([{{"n": 128}}])
        has_executors = "executor" in inspect.signature(scale.par_compile).parameters
        in_processes = {{"executor": "process"}} if has_executors else {{}}
        (by_process,) = scale.par_compile([(384,)], **in_processes)
        assert by_thread(ones[:128])[0] == by_process(torch.ones(384))[0] == {factor}
        """,
    )
    done = workspace.tld("run", "main.py", env=CPU)
    assert done.stderr.splitlines()[-1] == "tld: 6 kernels: 1 cached, 5 built"

    before = workspace.counters()
    kernels = workspace.json("build", "kernels.py", env=CPU)["kernels"]
    assert {(each["args_from"], each["status"]) for each in kernels} == {("recorded", "cached")}
    assert sorted((each["name"], each["args"]["n"]) for each in kernels) == [
        *[("eager", "256"), ("plain", "128"), ("plain", "256")],
        *[("scale", "128"), ("scale", "256"), ("scale", "384")],
    ]
    assert workspace.work_since(before) == (0, 0)


def test_eight_processes_share_one_build_and_the_watchers_builds_are_hits(workspace):
    workspace.write("watched.py", "import tld\ntld.install()\n" + IMPORTS + scale_kernel())
    workspace.json("build", "watched.py", env=HOPPER)
    program(
        workspace,
        scale_kernel("cold")
        + textwrap.dedent("""
        import multiprocessing, watched

        def again():
            watched.scale()

        def rank(barrier):
            barrier.wait()
            assert "__global__" in cold().get_kernel_source()

        if __name__ == "__main__":
            watched.scale()
            fork = multiprocessing.get_context("fork")
            barrier = fork.Barrier(8)
            ranks = [fork.Process(target=rank, args=[barrier]) for _ in range(8)]
            ranks.append(multiprocessing.get_context("spawn").Process(target=again))
            for each in ranks:
                each.start()
            for each in ranks:
                each.join()
                assert each.exitcode == 0
        """),
    )
    before = workspace.counters()
    summary = workspace.tld("run", "main.py", env=HOPPER).stderr.splitlines()[-1]
    assert summary.startswith("tld: 10 kernels: ") and "TileLang" not in summary
    assert workspace.work_since(before) == (1, 1)
    assert workspace.counters()["hits"] >= before["hits"] + 2


def test_no_stale_binary_where_stock_serves_one(workspace):
    """After a change to a header, to nvcc's variables, to the working directory, to a callback."""
    program(
        workspace,
        FROM_HEADER
        + textwrap.dedent(r"""
        import os, pathlib, shutil, struct, tld
        tld.install()

        def header(value, folder="include"):
            os.makedirs(folder, exist_ok=True)
            text = f"#ifndef VALUE\n#define VALUE {value}\n#endif\n"
            text += "__device__ float value() { return VALUE; }"
            pathlib.Path(folder, "value.h").write_text(text)

        def expect(value):
            from_header(compile_flags=["-Iinclude"]).export_library("/".join([here, "kernel.so"]))
            assert struct.pack("<f", value) in pathlib.Path(here, "kernel.so").read_bytes(), value

        here = os.getcwd()
        for value in (1234.5, 2345.5):
            header(value)
            expect(value)
        for variable, value in (("NVCC_APPEND_FLAGS", 3456.5), ("NVCC_PREPEND_FLAGS", 4567.5)):
            os.environ[variable] = f"-DVALUE={value}"
            expect(value)
            del os.environ[variable]
        header(5678.5, "elsewhere/include")
        os.chdir("elsewhere")
        expect(5678.5)

        header(8912.5, "on_cpath")
        shutil.rmtree("include")
        os.environ["CPATH"] = "on_cpath"
        expect(8912.5)

        # Now TileLang compiles. Its cache ignores callbacks, and both levels ignore the variable.
        for head, value in (("6789.5", 6789.5), ("LATE", 7891.5), ("LATE", 9123.5)):
            tilelang.register_cuda_postproc(lambda code, _: f"#define VALUE {head}\n{code}")
            os.environ["NVCC_APPEND_FLAGS"] = f"-DLATE={value}"
            expect(value)
        """),
    )
    before = workspace.json("status").get("fallbacks", {})
    workspace.python_with("tilelang", "import main", env=HOPPER)
    assert fallbacks_since(workspace, before) == {
        "the callback tilelang_callback_cuda_postproc is registered"
    }


def test_what_cannot_be_served_exactly_goes_to_stock_and_status_says_why(workspace):
    program(
        workspace,
        scale_kernel(factor=3.0, jit="")
        + textwrap.dedent("""
        import functools, os, tld, tvm_ffi
        from tilelang.tileop import gemm

        def check(**options):
            func = scale.get_tir()
            assert tilelang.compile(func, out_idx=-1, **options)(ones)[0] == 3

        def forked(work):
            if (pid := os.fork()) == 0:
                work()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0

        def callback_before_install():
            name = "tl.gemm.infer_layout"
            tvm_ffi.register_global_func(name, lambda *_: os._exit(9), override=True)
            tld.install()
            check()

        def patch_before_install():
            stock = tilelang.transform.Simplify
            tilelang.transform.Simplify = functools.wraps(stock)(lambda *a, **k: stock(*a, **k))
            tld.install()
            check()

        forked(callback_before_install)
        forked(patch_before_install)
        tld.install()
        check()
        check(pass_configs={"tl.enable_dump_ir": True, "tl.dump_ir_path": "dumps"})
        assert os.listdir("dumps")
        tilelang.env.TILELANG_JIT_DIAGNOSTICS = "1"
        check()
        """),
    )
    before = workspace.json("status").get("fallbacks", {})
    workspace.python_with("tilelang", "import main", env=CPU)
    assert fallbacks_since(workspace, before) == {
        "the callback tl.gemm.infer_layout is registered",
        "tilelang.transform.Simplify is patched",
        "the pass config tl.enable_dump_ir asks for debug output",
        "TILELANG_JIT_DIAGNOSTICS asks for debug output",
    }
    assert "tl.enable_dump_ir" in workspace.tld("status").stdout


def test_errors_keep_their_type_and_gain_a_place(workspace):
    script = program(
        workspace,
        """
        import json, tld

        def broken():
            @T.prim_func
            def main(x: T.Tensor((8, 8), "float16")):
                with T.Kernel(1, threads=128):
                    a = T.alloc_shared((8, 8), "float16")
                    c = T.alloc_fragment((8, 8), "float32")
                    T.gemm(a, a, c)
                    T.copy(c, x)
            return main

        def too_large():
            @T.prim_func
            def main(x: T.Tensor((1024, 128), "float32")):
                with T.Kernel(1, threads=128):  # the launch
                    tile = T.alloc_shared((1024, 128), "float32")
                    T.copy(x, tile)
                    T.copy(tile, x)
            return main

        def misspelt():
            @T.prim_func
            def main(x: T.Tensor((8,), "float32")):
                with T.Kernel(1):
                    T.claer(x)

        def failure(factory):
            try:
                tilelang.compile(factory())
            except Exception as error:
                return error

        stock = failure(broken)
        tld.install()
        ours, limit = failure(broken), failure(too_large)
        assert type(ours) is type(stock) and str(ours) == str(stock)
        assert type(limit) is RuntimeError and "main.py:" in limit.__notes__[0], vars(limit)
        assert type(early := failure(misspelt)) is AttributeError
        json.dump([e.diagnostics[0] for e in (ours, limit, early)], open("found.json", "w"))
        """,
    )
    before = workspace.counters()
    workspace.python_with("tilelang", "import main", env=HOPPER)
    lowering, limit, early = json.loads((workspace.root / "found.json").read_text())
    assert (lowering["file"], lowering["kernel"]) == (str(script), "broken")
    assert (limit["code"], limit["line"]) == ("shared-memory-limit", line_of(script, "the launch"))
    assert (early["code"], early["line"]) == ("elaboration", line_of(script, "claer"))
    assert workspace.work_since(before) == (2, 0)


@pytest.mark.newest  # earlier ones time kernels only on a GPU
def test_autotuning_goes_through_the_daemon_and_its_cache_is_never_stale(workspace):
    program(
        workspace,
        scale_kernel("scale", "factor[0] * weight", "weight=1")
        .replace("@tilelang.jit(out_idx=[-1])", "")
        .replace("(n", "(256")
        + textwrap.dedent(f"""
        from tilelang.autotuner import AutoTuner
        factor = [{fresh_number()}]

        def tune():
            AutoTuner._memory_cache.clear()
            tuner = AutoTuner.from_kernel(scale, [{{"weight": 1}}, {{"weight": 2}}])
            tuner.set_compile_args(out_idx=[-1]).set_profile_args(backend="wall")
            best = tuner.run(warmup=1, rep=1, enable_grouped_compile=True)
            assert best.kernel(ones)[0] == factor[0] * best.config["weight"]

        tune()
        factor[0] += 1000  # outside the tuner's key
        tune()
        """),
    )
    done = workspace.tld("run", "main.py", env=CPU | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.stderr.splitlines()[-1] == "tld: 3 kernels: 3 built"


def test_no_compile_forbids_stock_too(workspace):
    workspace.write("tld.toml", "no-compile = true")
    program(
        workspace,
        scale_kernel()
        + textwrap.dedent("""
        import pytest, tld
        for options in ({}, {"verbose": True}):
            with pytest.raises(tld.CompileError, match="no-compile"):
                tilelang.compile(scale.get_tir(), **options)
        """),
    )
    assert workspace.tld("run", "main.py", env=CPU).stderr.endswith("tld: 2 kernels: 2 failed\n")


def test_a_program_outlives_its_daemon_and_runs_with_none(own_tilelang):
    program(
        own_tilelang,
        scale_kernel(factor=3.0)
        + textwrap.dedent("""
        import os
        input()
        assert scale()(ones)[0] == 3
        os.environ["TLD_HOME"] = "/proc/nowhere"
        assert scale(128)(ones[:128])[0] == 3
        """),
    )
    with own_tilelang.start([*TLD, "run", "main.py"], CPU, stdin=subprocess.PIPE) as running:
        wait_until(lambda: own_tilelang.json("status").get("running"), "the daemon runs")
        daemon = own_tilelang.json("status")["pid"]
        os.kill(daemon, signal.SIGSTOP)  # so that the request is sure to be open when it dies
        print(file=running.stdin, flush=True)
        wait_until(lambda: has_socket(running.pid), "the program has connected")
        os.kill(daemon, signal.SIGKILL)
        _, stderr = running.communicate()
    assert running.returncode == 0, stderr
    assert "2 kernels: 1 built, 1 left to TileLang (cannot use /proc/nowhere" in stderr


def has_socket(supervisor):
    return psutil.Process(supervisor).children()[0].net_connections("unix")


def test_arguments_exit_status_and_an_existing_sitecustomize(workspace):
    workspace.write("site/sitecustomize.py", "MARK = 'theirs'")
    workspace.write(
        "tool.py", "import sys, sitecustomize as s; print(s.MARK, *sys.argv[1:]); sys.exit(7)"
    )
    path = {"PYTHONPATH": f"{workspace.root}/site:{workspace.environ.get('PYTHONPATH', '')}"}
    for start in (["tool.py"], ["-m", "tool"]):
        done = workspace.tld("run", *start, "--help", "-m", "x", status=7, env=path)
        assert (done.stdout, done.stderr) == (
            "theirs --help -m x\n",
            "tld: no kernels were compiled\n",
        )
    assert "no such script: absent.py" in workspace.tld("run", "absent.py", status=2).stderr


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 5), (signal.SIGUSR1, 5), (signal.SIGTERM, -15)]
)
def test_signals_are_passed_on(workspace, number, status):
    workspace.write(
        "waits.py",
        """
        import signal, sys, time
        for each in (signal.SIGINT, signal.SIGUSR1):
            signal.signal(each, lambda *_: sys.exit(5))
        print("ready", flush=True)
        time.sleep(600)
        """,
    )
    with workspace.start([*TLD, "run", "waits.py"]) as running:
        assert running.stdout.readline() == "ready\n"
        running.send_signal(number)
        assert running.communicate()[1].startswith("tld: ")
    assert running.returncode == status


def test_the_workers_of_pytest_xdist_are_served(workspace):
    program(
        workspace,
        scale_kernel(factor=3.0) + "def test_it(): assert scale()(ones)[0] == 3",
        "test_it.py",
    )
    done = workspace.tld("run", "-m", "pytest", "-n", "1", "-p", "no:cacheprovider", env=CPU)
    assert done.stderr.splitlines()[-1] in ("tld: 1 kernel: 1 built", "tld: 1 kernel: 1 cached")


@pytest.mark.gpu
def test_examples_and_tile_kernels_give_stocks_results_bit_for_bit(workspace):
    script = REPOSITORY / "benchmarks" / "programs" / "workloads.py"
    with workspace.start([sys.executable, script, "stock.json"]) as stock:
        summary = workspace.tld("run", script, "ours.json").stderr.splitlines()[-1]
        _, stderr = stock.communicate()
    assert stock.returncode == 0, stderr
    ours, theirs = (
        json.loads((workspace.root / n).read_text()) for n in ("ours.json", "stock.json")
    )
    assert ours == theirs
    assert sum(name.startswith("tile-kernels") for name in ours) >= 10
    assert summary.startswith(f"tld: {len(ours)} kernels: ") and "TileLang" not in summary


@pytest.mark.gpu
def test_a_sweep_skips_what_exceeds_the_limits_and_its_winner_is_a_whole_kernel(workspace):
    workspace.write("gemm.py", (REPOSITORY / "examples" / "gemm.py").read_text())
    program(
        workspace,
        """
        from gemm import matmul
        best = tilelang.autotune(configs=[{"stages": 2}, {"stages": 12}])(matmul)(512, 512, 2048)
        assert best.config == {"stages": 2} and best.get_profiler().do_bench() > 0
        best.get_profiler().assert_allclose(torch.matmul)
        """,
    )
    command = ["-m", "torch.distributed.run", "--nproc-per-node", "1", "main.py"]
    assert workspace.tld("run", *command).stderr.endswith("tld: 2 kernels: 1 built, 1 failed\n")


def test_ctrl_c_on_a_terminal_arrives_once(workspace):
    workspace.write(
        "counts.py",
        """
        import signal
        both = {signal.SIGINT, signal.SIGUSR1}
        signal.pthread_sigmask(signal.SIG_BLOCK, both)
        print("ready", flush=True)
        for _ in range(2):
            print(signal.Signals(signal.sigwait(both)).name, flush=True)
        """,
    )
    keyboard, terminal = os.openpty()
    command = ["setsid", "--ctty", *TLD, "run", "counts.py"]
    with workspace.start(command, stdin=terminal) as running:
        assert running.stdout.readline() == "ready\n"
        running.send_signal(signal.SIGSTOP)  # so that a copy could not merge with the original
        os.write(keyboard, b"\x03")
        assert running.stdout.readline() == "SIGINT\n"
        running.send_signal(signal.SIGUSR1)
        running.send_signal(signal.SIGCONT)
        assert running.communicate()[0] == "SIGUSR1\n"
    os.close(keyboard)
    os.close(terminal)
