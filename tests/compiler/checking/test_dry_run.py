"""The dry run finds the faults that compile, with a witness, and leaves sound kernels alone."""

import json
import shutil
from collections import defaultdict

import pytest

from harness import DATA, IMPORTS, Workspace, scale_kernel
from rig import until
from samples import by_file, kernel, marks_in
from tld._protocol.dry_runs import DryRun
from tld._protocol.model import Stage
from tld._protocol.requests import Build, Selection
from tld_compiler.checking.dry_run.machine import traffic

FOLDER = DATA / "dry_run"
EXPECTED = json.loads((FOLDER / "faults" / "expected.json").read_text())
REST_ON_INTENT = ("padded_tail_max.py", "gather_skipped_rows.py")
OUT = "(out_idx=[-1])"
BY_HAND = '(pass_configs={"tl.disable_thread_storage_sync": True})'
TILES = 'x: T.Tensor((1024, 64), "float16"), y: T.Tensor((1024, 64), "float16")'
DYNAMIC = 'x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")'


def pipeline(
    count=128, parity="k // 2 % 2", frees="T.barrier_wait(free[k % 2], k // 2 % 2 ^ 1)", **marks
):
    """A producer and a consumer with two stages between them."""
    at = defaultdict(str, {name: f"  # <- {code}" for name, code in marks.items()})
    body = f"""
        tile = T.alloc_shared((2, 64, 64), "float16")
        full, free = T.alloc_barrier([128, 128]), T.alloc_barrier([{count}, {count}])
        if tx < 128:
            for k in T.serial(16):
                {frees}{at["free"]}
                s = k % 2
                T.tma_copy(x[k * 64 : k * 64 + 64, :], tile[s, :, :], barrier=full[s]){at["copy"]}
                T.barrier_arrive(full[s])
        else:
            for k in T.serial(16):
                T.barrier_wait(full[k % 2], {parity}){at["wait"]}
                for i in T.serial(32):
                    y[k * 64 + i * 2 + tx // 192, tx % 64] = tile[k % 2, i * 2 + tx // 192, tx % 64]
                T.barrier_arrive(free[k % 2])
    """
    return kernel(body, "1, threads=256", parameters=TILES, jit=BY_HAND)


def mbarrier_by_hand(between, mark=""):
    body = f"""
        cell = T.alloc_shared((1,), "uint64")
        if tx == 0:
            T.call_intrin("handle", "tirx.ptx_init_barrier_thread_count", cell[0], 128)
        {between}
        T.call_intrin("handle", "tirx.ptx_arrive_barrier", cell[0]){mark}
        y[tx] = x[tx]
    """
    return kernel(body, jit=BY_HAND)


CASES = {
    "sound_pipeline": pipeline(),
    "pipeline_with_a_wrong_count": pipeline(count=256, free="deadlock"),
    "pipeline_that_frees_too_soon": pipeline(frees="pass", copy="data-race", wait="deadlock"),
    "barrier_in_a_ragged_loop": kernel("""
        for k in T.serial(tx // 32):
            y[tx] = x[k]
            T.sync_threads()  # <- deadlock
        y[tx] = x[tx]
        T.sync_threads()
    """),
    "barrier_in_half_a_warp": kernel(
        'if tx < 16:\n    T.call_extern("void", "__syncthreads")  # <- deadlock\ny[tx] = x[tx]'
    ),
    "sum_into_a_fragment": kernel("""
        total = T.alloc_fragment((1,), "float32")
        T.clear(total)
        for i in T.Parallel(128):
            total[0] += x[i]  # <- data-race
        y[tx] = total[0]
    """),
    "sum_into_a_reducer": kernel("""
        total = T.alloc_reducer((1,), "float32", replication="all")
        T.clear(total)
        for i in T.Parallel(128):
            total[0] += x[i]
        T.finalize_reducer(total)
        y[tx] = total[0]
    """),
    "mbarrier_used_before_it_is_set_up": mbarrier_by_hand("pass", "  # <- data-race"),
    "mbarrier_used_after_a_sync": mbarrier_by_hand("T.sync_threads()"),
    "barrier_after_a_return": kernel(
        "if tx >= 64:\n    T.thread_return()\nT.sync_threads()\ny[tx] = x[tx]"
    ),
    "barrier_under_data": kernel("if x[tx // 128] > 0:\n    T.sync_threads()\ny[tx] = x[tx]"),
    "barrier_in_a_loop_that_data_may_skip": kernel(
        """
        tile = T.alloc_shared((128,), "float32")
        tile[tx] = x[tx]
        for k in T.serial(T.cast(x[0], "int32") - 1):
            T.sync_threads()
        y[tx] = tile[127 - tx]
        """,
        jit=BY_HAND,
    ),
    "named_barrier_too_wide": kernel("""
        if tx < 64:
            T.sync_threads(3, 128)  # <- deadlock
        y[tx] = x[tx]
    """),
    "race_in_a_late_trip": kernel("""
        total = T.alloc_var("float32", init=0.0)
        for k in T.serial(100):
            total += x[k + tx]
            if k == 99:
                y[0] = total  # <- data-race
    """),
    "counter_carried_over_skipped_trips": kernel("""
        count = T.alloc_var("int32", init=0)
        for k in T.serial(100):
            count += 1
        y[T.if_then_else(count == 100, tx, 0)] = x[tx]
    """),
    "blocks_add_without_an_atomic": kernel(
        "y[tx] += x[bx * 128 + tx]  # <- data-race", "2, threads=128"
    ),
    "blocks_store_the_same": kernel("y[tx] = x[tx] * 2", "2, threads=128"),
    "block_reads_its_neighbours_result": kernel(
        "y[bx * 128 + tx] = y[(bx * 128 + tx + 128) % 256] + 1  # <- data-race", "2, threads=128"
    ),
    "all_threads_store_a_reduction": kernel("""
        row, total = T.alloc_fragment((256,), "float32"), T.alloc_fragment((1,), "float32")
        T.copy(x, row)
        T.reduce_sum(row, total)
        y[0] = total[0]
    """),
    "half_a_buffer_is_written": kernel("""
        line = T.alloc_shared((128,), "float32")
        if tx < 64:
            line[tx] = x[tx]
        y[tx] = line[127 - tx]  # <- uninitialized
    """),
    "garbage_that_is_masked_off": kernel("""
        line, held = T.alloc_shared((128,), "float32"), T.alloc_local((1,), "float32")
        if tx < 64:
            line[tx] = x[tx]
        held[0] = line[127 - tx] * 2
        y[tx] = T.if_then_else(tx >= 64, held[0], 0.0)
    """),
    "shared_index_past_the_end": kernel("""
        line = T.alloc_shared((128,), "float32")
        line[tx] = x[tx]
        y[tx] = line[tx + 1]  # <- out-of-bounds
    """),
    "every_other_element": kernel("y[tx * 2] = x[tx]  # <- unwritten-output", jit=OUT),
    "output_read_while_empty": kernel(
        "for i in T.Parallel(256):\n    y[i] += x[i]  # <- uninitialized", jit=OUT
    ),
    "dynamic_tail_dropped": kernel(
        "y[bx * 128 + tx] = x[bx * 128 + tx]  # <- unwritten-output",
        "n // 128, threads=128",
        'n = T.dynamic("n")',
        DYNAMIC,
        jit=OUT,
    ),
    "dynamic_tail_kept": kernel(
        "y[bx * 128 + tx] = x[bx * 128 + tx]",
        "T.ceildiv(n, 128), threads=128",
        'n = T.dynamic("n")',
        DYNAMIC,
        jit=OUT,
    ),
    "foreign_function_may_sync": kernel(
        """
        line = T.alloc_shared((128,), "float32")
        line[tx] = x[tx]
        T.call_extern("handle", "my_barrier")
        y[tx] = line[127 - tx]
    """,
        jit=BY_HAND,
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, shared_home):
    workspace = Workspace.at(tmp_path_factory.mktemp("dry_run"), shared_home)
    shutil.copytree(FOLDER, workspace.root, dirs_exist_ok=True)
    return workspace


@pytest.fixture(scope="module")
def cases(folder):
    for name, text in CASES.items():
        folder.write(f"cases/{name}.py", IMPORTS + text)
    return by_file(folder.json("check", "cases"))


@pytest.fixture(scope="module")
def faults(folder):
    return by_file(folder.json("check", "faults", status=1))


def places(diagnostics):
    return [(each["line"], each["code"]) for each in diagnostics]


@pytest.mark.parametrize("name", CASES)
def test_it_warns_where_marked_and_nowhere_else(cases, name):
    assert places(cases.get(f"{name}.py", [])) == marks_in(IMPORTS + CASES[name])


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - REST_ON_INTENT))
def test_each_sample_fault_is_found(faults, name):
    expected, found = EXPECTED[name], faults[name][0]
    lines = {found["line"], *(related["line"] for related in found["related"])}

    assert (
        found["line"] in (expected["line"], *expected["related_lines"])
        and expected["line"] in lines
    )
    assert found["severity"] == expected["severity"]
    assert any(
        word in " ".join([found["message"], *found["notes"]]) for word in expected["keywords"]
    )


def test_corrected_samples_and_a_carried_fragment_get_nothing(folder):
    report = folder.json("check", "--strict", "fixed", "carried_fragment.py")

    assert report["diagnostics"] == [] and len(report["kernels"]) > len(EXPECTED)


def test_wrong_outputs_and_slow_accesses(folder):
    found = by_file(folder.json("check", "wrong_outputs.py", "slow.py"))

    assert places(found["wrong_outputs.py"]) == [
        *((12, "unwritten-output"), (29, "unwritten-output")),
        *((42, "data-race"), (42, "unwritten-output"), (54, "copy-extents")),
    ]
    assert "no block writes `C[192, 0]`" in found["wrong_outputs.py"][1]["notes"]
    assert places(found["slow.py"]) == [
        *((17, "bank-conflict"), (17, "uncoalesced"), (19, "bank-conflict"), (38, "slow-gemm"))
    ]
    assert {each["severity"] for each in found["slow.py"]} == {"info"}


def test_only_the_exchanges_without_their_sync_race(folder):
    report = folder.json("check", "exchanges.py")
    races = [each for each in report["diagnostics"] if each["code"] == "data-race"]

    assert {(each["kernel"], each["args"]["synced"]) for each in races} == {
        (each["name"], "False") for each in report["kernels"]
    }
    assert not any("also in" in note for each in races for note in each["notes"])
    assert races[0]["notes"][:2] == ["thread 31 reads element 32 of `line`", "thread 32 writes it"]


def test_inspect_says_what_was_covered_and_what_each_access_costs(folder, cases):
    def resources(address):
        return folder.here("inspect", address, "--stage", "resources", status=None).stdout

    slow = resources("slow.py:slow_transpose")

    assert "4 of 64 blocks" in slow and "not covered" not in slow
    assert "load from A, 32 sectors a request (ideal 4)" in slow
    assert "store to s, 32-way bank conflict" in slow


def test_an_output_of_tvmscript_is_followed(workspace):
    source = """
        from tvm.script import tirx as T

        @T.prim_func(s_tir=True)
        def first(x: T.Buffer((128,), "float32"), y: T.Buffer((2,), "float32")):
            for t in T.thread_binding(128, thread="threadIdx.x"):
                y[0] = x[t]
    """
    workspace.use_light_compiler('[[kernel]]\naddress = "k.py:first"\nout-idx = [1]')
    workspace.write("k.py", source)

    found = workspace.json("check", "k.py")["diagnostics"]

    assert places(found) == [(7, "data-race"), (7, "unwritten-output")]


@pytest.mark.parametrize(
    ("step", "width", "sectors", "passes"),
    [
        (4, 4, (4, 4), (1, 1)),
        (8, 4, (8, 4), (2, 1)),
        (128, 4, (32, 4), (32, 1)),
        (0, 4, (1, 1), (1, 1)),
        (16, 16, (16, 16), (4, 4)),
        (32, 16, (32, 16), (8, 4)),
    ],
)
def test_the_cost_of_a_request(step, width, sectors, passes):
    addresses = {lane: lane * step for lane in range(32)}

    assert (traffic.sectors(addresses, width), traffic.passes(addresses, width)) == (
        sectors,
        passes,
    )


async def test_a_build_has_no_dry_run_and_a_check_has_one_once(rig):
    rig.write(
        "k.py", IMPORTS + scale_kernel().replace("        with", "        T.hang()\n        with")
    )
    check = Build(Selection(rig.context, ["."]), Stage.LOWER, dry_runs=True)

    assert (await rig.build()).diagnostics == []
    for _ in range(2):
        assert [found.code for found in (await rig.ask(check)).diagnostics] == ["deadlock"]
    await until(lambda: not rig.executor.running, "all jobs are over")
    assert sum(isinstance(job, DryRun) for job in rig.executor.jobs) == 1
