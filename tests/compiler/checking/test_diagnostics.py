"""Mistakes land on their lines, and sound kernels are left alone."""

import json
import re
import shutil
import textwrap

import pytest

from harness import DATA, IMPORTS, LOOP, Workspace, fresh_number, line_of
from samples import VECTORS, by_file, kernel, marks_in

EXPECTED = json.loads((DATA / "faults" / "expected.json").read_text())
MORE_FAULTS = sorted(path.name for path in (DATA / "more_faults").glob("*.py"))
OF_THE_DEVICE_COMPILER = ("device-compile", "register-spill")

# A comment `# <- code` marks each line that must get that diagnostic. No other line may get one.
CASES = {
    "race_between_threads": kernel("y[0] = x[tx]  # <- data-race"),
    "race_through_division": kernel("""
        for i in T.Parallel(128):
            y[i // 2] = x[i]  # <- data-race
    """),
    "race_on_a_fragment": kernel("""
        tile = T.alloc_fragment((2, 128), "float32")
        sums = T.alloc_fragment((2,), "float32")
        for i, j in T.Parallel(2, 128):
            tile[i, j] = x[i * 128 + j]
        T.clear(sums)
        for i, j in T.Parallel(2, 128):
            sums[i] += tile[i, j]  # <- data-race
        T.copy(sums, y[0:2])
    """),
    "no_race_with_one_writer": kernel("if tx == 0:\n    y[0] += x[tx]"),
    "no_race_with_equal_values": kernel("for i in T.Parallel(128):\n    y[i // 2] = x[i // 2]"),
    "no_race_through_data": kernel("y[T.cast(x[tx], 'int32')] = x[tx + 128]"),
    "no_race_under_a_test_of_data": kernel("if x[tx] == 7.0:\n    y[0] = x[tx + 128]"),
    "no_race_after_an_exit": kernel("if tx > 0:\n    T.thread_return()\ny[0] += x[tx]"),
    "no_race_in_a_strided_loop": kernel("for i in T.serial(tx, 256, 128):\n    y[i] += x[i]"),
    "no_race_with_a_run_time_stride": kernel(
        "if tx == 0:\n    y[bx * step] = x[bx]", "4, threads=32", "", f"{VECTORS}, step: T.int32"
    ),
    "constant_index_past_the_end": kernel("y[tx] = x[256]  # <- out-of-bounds"),
    "region_past_the_end": kernel("""
        tile = T.alloc_shared((128,), "float32")
        T.copy(x[192:320], tile)  # <- out-of-bounds
        T.copy(tile, y[0:128])
    """),
    "loop_longer_than_its_buffer": kernel("""
        window = T.alloc_local((4,), "float32")
        for i in T.serial(5):
            window[i] = x[tx + i]  # <- out-of-bounds
        y[tx] = window[0]
    """),
    "in_bounds_under_guards": kernel("""
        tile = T.alloc_shared((64,), "float32")
        if tx < 64:
            tile[tx] = x[tx]
        y[tx] = T.if_then_else(tx < 64, tile[tx], tile[-1])
    """),
    "in_bounds_in_a_triangle": kernel("""
        row = T.alloc_local((4,), "float32")
        T.clear(row)
        for i in T.serial(4):
            for j in T.serial(i):
                row[i - j - 1] += x[tx]
        y[tx] = row[0]
    """),
    "tile_over_a_global_edge": kernel("y[bx * 96 + tx] = x[bx * 96 + tx]", "3, threads=96"),
    "toggle_in_a_loop": kernel("""
        side = 0
        for i in T.serial(2):
            y[side * 128 + tx] = x[tx]
            side = 1 - side  # <- rebound-name
    """),
    "constants_in_both_branches": kernel("""
        if x[tx] > 0:
            sign = 1.0
        else:
            sign = -1.0  # <- rebound-name
        y[tx] = sign
    """),
    "rebinding_at_compile_time": kernel("""
        scale = 1.0
        if size == 1:
            scale = 2.0
        for factor in (2.0, 3.0):
            scale *= factor
        y[tx] = x[tx] * scale
    """),
    "a_name_reused_in_branches": kernel("""
        if x[tx] > 0:
            step = 1.0
            y[tx] = step
        else:
            step = 2.0
            y[tx] = step
    """),
    "macro_result_tested": kernel(
        "if positive(x[tx]):  # <- missing-return\n    y[tx] = 1.0",
        above="@T.macro\ndef positive(v):\n    result = v > 0",
    ),
    "macro_result_in_arithmetic": kernel(
        "y[tx] = x[tx] + twice(x[tx])  # <- missing-return",
        above="@T.macro\ndef twice(v):\n    result = v * 2",
    ),
    "macro_called_for_its_effect": kernel(
        "[put(y, tx + n) for n in (0, 128)]", above="@T.macro\ndef put(to, at):\n    to[at] = 1.0"
    ),
    "store_of_a_macro_result": kernel(
        "y[0] = twice(x[tx])  # <- data-race", above="@T.macro\ndef twice(v):\n    return v * 2"
    ),
    "unpacking_a_buffer": kernel("y[tx] = max([*x])  # <- elaboration"),
    "one_of_two_loops_is_scalar": kernel("""
        if tx < 64:
            for i in T.vectorized(4):
                y[tx * 4 + i] = x[tx * 4 + i]
            for i in T.vectorized(4):  # <- not-vectorized
                y[tx * 4 + i] = x[i * 64 + tx]
    """),
    "empty_parallel_loop": kernel("""
        for k in T.Pipelined(size // 2, num_stages=2):  # <- zero-extent
            y[tx] += x[tx]
        y[tx + 128] = 0.0
    """),
    "empty_tail_loop": kernel("y[tx] = 0.0\nfor k in T.serial(size // 2):\n    y[tx] += x[tx]"),
    "shared_memory_never_written": kernel("""
        tile = T.alloc_shared((128,), "float32")
        y[tx] = tile[tx]  # <- uninitialized
    """),
    "too_many_threads": kernel("y[tx] = x[tx]", "1, threads=2048").replace(
        "as bx:", "as bx:  # <- thread-limit"
    ),
    "grid_too_tall": kernel("T.atomic_add(y[tx], 1.0)", "1, 70000, threads=128").replace(
        "as bx:", "as (bx, by):  # <- grid-limit"
    ),
    "limit_in_the_second_launch": kernel("y[tx] = x[tx]").replace(
        "\n    return main",
        """        with T.Kernel(1, threads=128):  # <- shared-memory-limit
            big = T.alloc_shared((65536,), "float32")
            T.clear(big)
            T.copy(big[0:256], y)

    return main""",
    ),
    "ignored_on_its_line": kernel("y[0] = x[tx]  # tld: ignore[data-race]"),
    "ignored_at_the_macro_call": kernel(
        "first(y, x[tx])  # tld: ignore[data-race]",
        above="@T.macro\ndef first(to, value):\n    to[0] = value",
    ),
    "another_code_is_ignored": kernel("y[0] = x[tx]  # tld: ignore[zero-extent]  # <- data-race"),
    "a_broken_kernel_hides_no_other": kernel("y[tx] = missing  # <- elaboration", name="broken")
    + kernel("y[0] = x[tx]  # <- data-race"),
}
LATER = {"rebinding_at_compile_time"}  # 0.1.12 has no loops over tuples


def problems(diagnostics):
    """A sample that is about one fault may be slow as well."""
    return [each for each in diagnostics if each["code"] not in ("uncoalesced", "slow-gemm")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, shared_home):
    return Workspace.at(tmp_path_factory.mktemp("diagnostics"), shared_home)


@pytest.fixture(scope="module")
def faults(folder):
    for name in ("faults", "more_faults"):
        shutil.copytree(DATA / name, folder.root / name)
    lowered = by_file(folder.json("check", "faults", "more_faults", status=1))
    samples = [*folder.root.glob("faults/*.py"), *folder.root.glob("more_faults/*.py")]
    unfound = [path for path in samples if path.name not in lowered]
    return lowered | by_file(folder.json("check", "--full", *unfound, status=1))


@pytest.fixture(scope="module")
def cases(folder):
    for name, text in CASES.items():
        folder.write(f"cases/{name}.py", IMPORTS + text)
    report = folder.json("check", "cases", status=1)
    assert all(each["status"] != "unspecialized" for each in report["kernels"])
    return by_file(report)


@pytest.mark.parametrize("name", EXPECTED)
def test_each_sample_fault_gets_one_diagnostic_on_its_line(faults, name):
    expected = EXPECTED[name]

    (found,) = problems(faults[name])

    assert found["line"] in (expected["line"], *expected["related_lines"])
    assert found["severity"] == expected["severity"]
    assert any(word in found["message"].lower() for word in expected["keywords"])


@pytest.mark.parametrize("name", MORE_FAULTS)
def test_further_faults_land_on_their_marked_lines(faults, name):
    lines = (DATA / "more_faults" / name).read_text().split("\n")
    marks = [(n, m[1]) for n, line in enumerate(lines, 1) if (m := re.search("expect: (.*)", line))]

    assert [(each["line"], each["severity"]) for each in faults[name]] == marks


@pytest.mark.newest  # 0.1.12 rejects one, and miscompiles the atomics of another
def test_corrected_samples_get_nothing(workspace, faults):
    shutil.copytree(DATA / "fixed", workspace.root / "fixed")

    report = workspace.json("check", "--strict", "--no-full", "fixed")
    late = [name for name in EXPECTED if faults[name][0]["code"] in OF_THE_DEVICE_COMPILER]
    compiled = workspace.json("check", "--full", "--strict", *(f"fixed/{name}" for name in late))

    assert problems(report["diagnostics"]) == problems(compiled["diagnostics"]) == []
    assert len(report["kernels"]) == len(EXPECTED) and late


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.newest] if name in LATER else []) for name in CASES],
)
def test_checks_warn_where_marked_and_nowhere_else(cases, name):
    marks = marks_in(IMPORTS + CASES[name])

    assert [(each["line"], each["code"]) for each in cases.get(f"{name}.py", [])] == marks


@pytest.mark.parametrize(
    ("name", "inferred", "related"),
    [
        pytest.param("dynamic_fragment.py", False, 14, marks=pytest.mark.newest),
        ("macro_index_rank.py", False, 18),
        ("macro_forgets_return.py", False, 7),
        ("register_spill.py", False, 11),
        ("pipeline_stage_order.py", True, 15),
        ("mixed_gemm_types.py", True, 21),
        ("two_gemms_disagree.py", True, 16),
    ],
)
def test_a_diagnostic_says_how_it_was_placed_and_what_else_is_involved(
    faults, name, inferred, related
):
    (found,) = faults[name]

    assert found["inferred"] == inferred
    assert related in [each["line"] for each in found["related"]]


def test_too_much_shared_memory_is_broken_down(folder, faults):
    text = folder.here("check", "faults/smem_pipeline_overflow.py", status=1).stdout

    assert "`mm` needs 241 KiB of shared memory; sm_90a allows 227 KiB" in text
    assert "= rhs: 32 KiB \u00d7 5 stages (line 11); lhs: 16 KiB \u00d7 5 stages (line 10)" in text
    assert "= help: num_stages=4 fits (line 14)" in text
    assert "= with m=1024, n=1024, k=2048, depth=5, from the call on line 24" in text


def test_cached_warnings_follow_their_lines(workspace):
    text = IMPORTS + kernel(f"y[0] = x[tx] * {fresh_number()}")
    path = workspace.write("k.py", text)
    workspace.here("check", "k.py")
    before = workspace.counters()

    workspace.write("k.py", "\n\n" + text)
    (found,) = workspace.json("check", "--strict", "--no-full", "k.py", status=1)["diagnostics"]

    assert (found["code"], found["line"]) == ("data-race", line_of(path, "y[0]"))
    assert workspace.work_since(before) == (0, 0)


def test_settings_silence_a_warning_but_no_error(workspace):
    workspace.write("tld.toml", 'ignore = ["data-race", "thread-limit"]')
    workspace.write("k.py", IMPORTS + kernel("y[0] = x[tx]", "1, threads=2048"))

    found = workspace.json("check", "k.py", status=1)["diagnostics"]

    assert [each["code"] for each in found] == ["thread-limit"]


def test_a_sweep_reports_its_fault_once(workspace):
    directive = "# tld: size=sweep(1, 2, 4, 8)\n@tilelang"
    text = kernel("T.atomic_add(y[0], 1.0)", "1, threads=512 * size")
    workspace.write("k.py", IMPORTS + text.replace("@tilelang", directive))

    report = workspace.json("check", "k.py", status=1)

    (found,) = report["diagnostics"]
    assert found["args"] == {"size": "4"}
    assert "also in 1 other specialization" in found["notes"]
    assert [each["status"] == "failed" for each in report["kernels"]] == [False, False, True, True]


def test_formats_for_tools(workspace):
    path = workspace.write("a,b.py", IMPORTS + kernel("y[0] = x[tx]"))
    line = line_of(path, "y[0]")

    concise = workspace.here("check", "--format", "concise", path).stdout
    github = workspace.here("check", "--format", "github", path).stdout

    assert concise.startswith(f"a,b.py:{line}:13: warning[data-race]: ")
    assert github.startswith(f"::warning file=a%2Cb.py,line={line},col=13,")


def test_an_error_in_a_header_is_placed_there(workspace):
    header = workspace.write(
        "include/half.h", "\n__device__ float half_of(float v) { return w; }\n"
    )
    call = 'y[tx] = T.call_extern("float32", "half_of", x[tx])'
    text = kernel(call, """1, threads=128, prelude='#include "half.h"\\n'""")
    workspace.write("k.py", IMPORTS + text.replace("jit", 'jit(compile_flags=["-Iinclude"])'))

    (found,) = workspace.json("check", "--full", "k.py", status=1)["diagnostics"]

    assert (found["file"], found["line"], found["code"]) == (str(header), 2, "device-compile")
    assert found["related"][0]["file"].endswith("k.py")


@pytest.mark.newest
def test_line_directives_that_the_user_asks_for_leave_the_checks_on(workspace):
    path = workspace.write("k.py", IMPORTS + kernel("y[0] = x[tx]"))
    flags = ("k.py", "--pass-config", "tl.emit_line_directives=2")

    (found,) = workspace.json("check", *flags)["diagnostics"]
    source = workspace.here("inspect", *flags, "--stage", "cuda").stdout

    assert found["line"] == line_of(path, "y[0]")
    assert f'#line {found["line"]} "{path}"' in source


def test_a_kernel_under_a_callback_is_still_located(workspace):
    callback = "@tilelang.register_cuda_postproc\ndef keep(code, target):\n    return code"
    body = "for i in T.Parallel(2):\n    T.copy(x[i * 128 : i * 128 + 128], y[0:128])"
    path = workspace.write("k.py", IMPORTS + kernel(body, above=callback))

    (found,) = workspace.json("check", "k.py", status=1)["diagnostics"]

    assert (found["code"], found["line"]) == ("semantic", line_of(path, "T.copy"))


def test_on_the_cpu_errors_are_located_and_nothing_races(workspace):
    call = 'y[1] = T.call_extern("float32", "no_such_function", x[0])'
    text = kernel(f"for i in {LOOP}(128):\n    y[0] += x[i]\n{call}")
    path = workspace.write("k.py", IMPORTS + text.replace("tx = T.get_thread_binding()", "pass"))

    (found,) = workspace.json("check", "--full", "--target", "c", "k.py", status=1)["diagnostics"]

    assert (found["code"], found["line"]) == ("device-compile", line_of(path, "no_such"))


def test_a_hang_in_the_compiler_is_bisected(workspace):
    workspace.here("check", workspace.write("warm.py", IMPORTS + kernel("y[tx] = x[tx]")))
    workspace.write("tld.toml", "timeout = 2")
    body = """
        y[tx] = 0.0
        for i in T.unroll(3000, explicit=True):
            for j in T.unroll(3000, explicit=True):
                y[tx] += x[(i * j + tx) % 256]
        y[tx + 128] = 1.0
    """
    path = workspace.write("k.py", IMPORTS + kernel(body))

    (found,) = workspace.json("check", "k.py", status=1)["diagnostics"]

    assert (found["code"], found["inferred"]) == ("timeout", True)
    assert line_of(path, "for i in") <= found["line"] <= line_of(path, "+=")


@pytest.mark.newest
@pytest.mark.parametrize("where", ["factory", "kernel"])
def test_python_that_tilelang_cannot_translate_is_an_error(workspace, where):
    loop = "for _ in range(2):\n    pass\nelse:\n    pass\n"
    text = kernel(loop if where == "kernel" else "y[tx] = x[tx]")
    if where == "factory":
        text = text.replace("    return main", textwrap.indent(f"{loop}return main", "    "))
    path = workspace.write("k.py", IMPORTS + text)

    (found,) = workspace.json("check", "k.py", status=1)["diagnostics"]

    assert "`for ... else` is not supported" in found["message"]
    assert found["line"] == line_of(path, "for _")


@pytest.mark.newest
def test_a_layout_conflict_over_a_reductions_result_is_on_the_reduction(workspace):
    body = """
        staged = T.alloc_shared((2, 4352), "float16")
        wide, total = T.alloc_fragment((2, 4352), "float32"), T.alloc_fragment((2,), "float32")
        T.copy(x, staged)
        for i, j in T.Parallel(2, 4352):
            wide[i, j] = T.float32(staged[i, j])
        T.reduce_sum(wide, total, dim=1)  # <- layout
        T.copy(total, y)
    """
    tensors = 'x: T.Tensor((2, 4352), "float16"), y: T.Tensor((2,), "float32")'
    text = IMPORTS + kernel(body, parameters=tensors)
    workspace.write("k.py", text)

    (found,) = workspace.json("check", "k.py", status=1)["diagnostics"]

    assert [(found["line"], found["code"])] == marks_in(text)
    assert found["related"][0]["line"] == found["line"] + 1
