"""The dry run finds the faults that compile, with a witness, and leaves sound kernels alone.

Most of these tests run it on stored lowerings. tests/support/lowerings.py says how to renew them.
"""

import json
import shutil
import subprocess
import sys

import pytest

import lowerings
from dry_run_samples import CASES, CASES_OF_LOWERING, FOLDER, TEXTS
from harness import IMPORTS, Workspace, scale_kernel
from lowerings import check
from rig import until
from samples import by_file, kernel, marks_in
from tld._protocol.dry_runs import DryRun
from tld._protocol.model import Stage
from tld._protocol.requests import Build, Selection
from tld_compiler.checking.dry_run.machine import traffic

OFFSETS = 'starts: T.Tensor((4,), "int32")'
EXPECTED = json.loads((FOLDER / "faults" / "expected.json").read_text())
# These take TVM, or what a rehearsal of the script finds out, so they go through `tld check`.
NEED_A_DAEMON = (
    *("dynamic_row_pitch.py", "packed_tail_store.py", "tuned_random_lengths.py"),
    *("tuned_scalar_input.py", "tvm_thread_extents.py"),
)
# A pipeline, and the samples for the checks that run during lowering, whose findings are stored.
LOWERED_AGAIN = (
    *("cases/sound_pipeline", "cases/sum_into_a_fragment", "cases/sum_into_a_reducer"),
    *("faults/copy_extents", "fixed/copy_extents", "faults/shared_operand_two_groups", "slow"),
    *(f"cases/{name}" for name in CASES_OF_LOWERING),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, shared_home):
    workspace = Workspace.at(tmp_path_factory.mktemp("dry_run"), shared_home)
    shutil.copytree(FOLDER, workspace.root, dirs_exist_ok=True)
    return workspace


def places(diagnostics):
    return [(each["line"], each["code"]) for each in diagnostics]


def warnings_in(diagnostics):
    return [each for each in diagnostics if each["severity"] == "warning"]


def assert_is_expected(found, expected):
    lines = {found["line"], *(related["line"] for related in found["related"])}
    words = " ".join([found["message"], *found["notes"]])

    assert found["line"] in (expected["line"], *expected["related_lines"])
    assert expected["line"] in lines
    assert found["severity"] == expected["severity"]
    assert any(word in words for word in expected["keywords"])


@pytest.mark.slow
def test_stored_lowerings_are_what_the_compiler_gives(tmp_path):
    command = [sys.executable, lowerings.__file__, "--into", tmp_path, *LOWERED_AGAIN]
    subprocess.run(command, check=True)

    for name in LOWERED_AGAIN:
        is_same = lowerings.read(name, tmp_path) == lowerings.read(name)
        assert is_same, f"{name} differs; run `python {lowerings.__file__} --all`"


@pytest.mark.parametrize(
    ("name", "codes"), [("dropped", ["unwritten-output"]), ("kept", []), ("assumed_away", [])]
)
def test_a_round_size_does_not_hide_a_dropped_tail(name, codes):
    found = check(f"cases/dynamic_tail_{name}", sizes={"n": 256}, tries_odd_size=True)
    assert [each["code"] for each in warnings_in(found)] == codes


@pytest.mark.parametrize("name", CASES)
def test_it_warns_where_marked_and_nowhere_else(name):
    assert places(check(f"cases/{name}")) == marks_in(TEXTS[f"cases/{name}"])


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - NEED_A_DAEMON))
def test_each_sample_fault_is_found(name):
    found = check(f"faults/{name.removesuffix('.py')}")

    assert_is_expected((warnings_in(found) or found)[0], EXPECTED[name])


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - NEED_A_DAEMON))
def test_a_fixed_sample_gets_nothing(name):
    found = check(f"fixed/{name.removesuffix('.py')}")

    assert places(found) == ([(17, "bank-conflict")] if name == "shifted_warp_index.py" else [])


def test_a_fragment_that_is_carried_between_trips_gets_nothing():
    assert check("carried_fragment") == []


def test_faults_that_take_a_rehearsal_or_tvm_are_found_and_their_fixes_pass(folder):
    faults = by_file(folder.json("check", *(f"faults/{name}" for name in NEED_A_DAEMON), status=1))
    fixed = folder.json(
        "check", "--strict", "--no-full", *(f"fixed/{name}" for name in NEED_A_DAEMON)
    )

    for name in NEED_A_DAEMON:
        assert_is_expected(faults[name][0], EXPECTED[name])
    assert fixed["diagnostics"] == [] and len(fixed["kernels"]) >= len(NEED_A_DAEMON)


def test_wrong_outputs():
    found = check("wrong_outputs")

    assert places(found) == [
        *((12, "unwritten-output"), (29, "unwritten-output")),
        *((42, "data-race"), (42, "unwritten-output"), (54, "copy-extents")),
    ]
    assert "no block writes `C[192, 0]`" in found[1]["notes"]


def test_slow_accesses():
    found = check("slow")

    assert places(found) == [
        *((17, "bank-conflict"), (17, "uncoalesced"), (19, "bank-conflict"), (38, "slow-gemm"))
    ]
    assert {each["severity"] for each in found} == {"info"}


def test_only_the_exchanges_without_their_sync_race():
    races = [each for each in check("exchanges") if each["code"] == "data-race"]

    assert {(each["kernel"], each["args"]["synced"]) for each in races} == {
        (each.kernel, "False") for each in lowerings.read("exchanges")
    }
    assert races[0]["notes"][:2] == ["thread 31 reads element 32 of `line`", "thread 32 writes it"]


@pytest.mark.parametrize(
    ("name", "integers", "codes"),
    [
        ("faults/packed_tail_store", {"starts": [0, 40, 130, 200]}, ["data-race"]),
        ("fixed/packed_tail_store", {"starts": [0, 40, 130, 200]}, []),
        ("faults/packed_tail_store", {"starts": [0, 40]}, []),  # they do not fit, and are not used
        ("cases/queue_of_chosen_threads", {"chosen": [1] * 65 + [0] * 63}, ["out-of-bounds"]),
        ("cases/queue_of_chosen_threads", {"chosen": [1] * 64 + [0] * 64}, []),
        ("cases/queue_in_a_tensor", {"count": [1]}, ["out-of-bounds"]),
        ("cases/queue_in_a_tensor", {"count": [0]}, []),
    ],
)
def test_the_integer_tensors_of_a_call_are_followed(name, integers, codes):
    found = check(name, integers=integers)

    assert [each["code"] for each in found] == codes
    for each in found:
        assert f"with the call's values of `{next(iter(integers))}`" in each["notes"]


def test_integers_that_a_kernel_would_have_written_are_not_given_to_the_dry_run(folder):
    text = TEXTS["faults/packed_tail_store"].replace(
        "    gain = torch.tensor(",
        "    halved()(starts)\n    starts = starts + 0\n    gain = torch.tensor(",
    )
    halving = kernel("starts[tx] //= 2", "1, threads=4", "", OFFSETS, name="halved")
    folder.write("stale.py", text.replace("\nif __name__", f"{halving}\n\nif __name__"))

    report = folder.json("check", "--strict", "--no-full", "stale.py")

    assert report["diagnostics"] == []
    assert {each["args_from"] for each in report["kernels"]} == {"rehearsal"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("faults/shared_operand_two_groups", "inside `T.ws`"),
        ("faults/gather_skipped_rows", "where `ids` holds -1"),
        ("cases/pointer_into_a_transposed_layout", "`T.annotate_layout` has moved the elements"),
        ("cases/out_idx_names_an_input", "`out_idx` names `x`, which the kernel only reads"),
        ("cases/out_idx_names_an_input", "the kernel writes `y`"),
        ("cases/one_block_clears_and_all_add", "clear the tensor before the launch"),
        ("cases/forgotten_block_offset", "does not depend on the block's index along x"),
        ("cases/forgotten_loop_offset", "does not depend on the loop's variable `k`"),
    ],
)
def test_a_warning_names_its_cause(name, words):
    (found,) = warnings_in(check(name))

    assert words in " ".join([found["message"], *found["notes"]])


def test_giving_up_is_reported_with_its_line():
    (lowering,) = lowerings.read("cases/foreign_function_may_sync")
    (gap,) = lowerings.dry_run(lowering).gaps
    text = TEXTS["cases/foreign_function_may_sync"].splitlines()

    assert gap.gave_up and gap.what == "races and deadlocks after `my_barrier`, which has no model"
    assert "my_barrier" in text[lowering.lines[gap.site - 1] - 1]


def test_atomics_and_gathers_are_listed_with_the_other_accesses():
    report = lowerings.dry_run(*lowerings.read("cases/gather_scatter_and_atomic"))

    assert {one.in_words() for one in report.traffic} == {
        "load from x, 4 sectors a request (ideal 4)",
        "load from x, not measured since its addresses depend on data",
        "store to y, not measured since its addresses depend on data",
        "atomic update of y, 4 sectors a request (ideal 4)",
    }
    assert [(gap.what, gap.gave_up) for gap in report.gaps] == [
        ("races on `y` where its addresses depend on data", False)
    ]


def test_inspect_says_what_was_covered_and_what_each_access_costs(folder):
    slow = folder.here("inspect", "slow.py:slow_transpose", "--stage", "resources").stdout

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
