"""The TileLang frontend learns what each line becomes, without changing the generated code."""

import json

import pytest

from harness import REPOSITORY, Workspace, line_of

pytestmark = pytest.mark.slow

REFERENCE = REPOSITORY / "benchmarks" / "kernels" / "reference.py"
SCRIPT = f"""
import json, runpy, tilelang
from tld_compiler.frontends.tilelang.elaborate import python_checks
from tld_compiler.frontends.tilelang.ir import sites, units
from tld_compiler.frontends.tilelang.lower import lowering
from tld_compiler.frontends.tilelang.private import pipeline

pipeline.defer_device_compiles()
kernels = runpy.run_path({str(REFERENCE)!r})
unwatched = kernels["gemm"].get_tir(alpha=0.5)
sites.record_macro_calls()
python_checks.install()
kernels = runpy.run_path({str(REFERENCE)!r})

def lower(func):
    unit, places = units.unit_of(func, "sm_90a", [-1], {{}}, [])
    results = []
    lowering.lower(unit, results.append)
    lowered, facts, _ = results
    lines = zip(lowered.device_source.split("\\n"), lowered.device_sites)
    return lowered, {{
        "statements": {{places[s.site - 1].line: s._asdict() for s in reversed(facts.statements)}},
        "buffers": {{each.name: each._asdict() for each in facts.buffers}},
        "cuda": [(places[site - 1].line, text) for text, site in lines if site],
        "names": python_checks.names(func),
    }}

lowered, sound = lower(kernels["gemm"].get_tir(alpha=0.5))
sound["is_stock"] = (
    lowered.device_source == pipeline.lower(unwatched, "sm_90a", [2], {{}}, []).device_source
)
print(json.dumps([sound, lower(kernels["gemm"].get_tir(bm=8))[1]]))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("facts")
    return json.loads(
        Workspace.at(folder, folder / "home")
        .python_with("tilelang", SCRIPT)
        .stdout.splitlines()[-1]
    )


@pytest.fixture
def gemm(results):
    return results[0]


def statement(facts, text):
    return facts["statements"][str(line_of(REFERENCE, text))]


def test_the_code_is_what_an_unwatched_lowering_gives(gemm):
    assert gemm["is_stock"]


@pytest.mark.parametrize(
    ("text", "instruction", "lowered", "cuda"),
    [
        ("T.gemm(a, b, acc)", "WGMMA m64n128k16", "ptx_wgmma", "tl::wgmma_ss"),
        ("T.copy(A[by", "TMA load", "T.tma_load(A_desc", "tl::tma_load(A_desc"),
        ("T.copy(B[k", "TMA load", "T.tma_load(B_desc", "tl::tma_load(B_desc"),
        ("T.clear(acc)", "vector width 4 (128 bits)", "T.Broadcast", "make_float4"),
    ],
)
def test_a_statement_knows_what_it_became(gemm, text, instruction, lowered, cuda):
    found = statement(gemm, text)

    assert found["instructions"] == [instruction]
    assert lowered in found["lowered"]
    assert any(cuda in code for line, code in gemm["cuda"] if line == line_of(REFERENCE, text))


def test_a_loop_covers_its_body(gemm):
    loop = statement(gemm, "num_stages=3")

    assert loop["trip_count"] == "64"
    assert statement(gemm, "T.gemm(a, b, acc)")["site"] in loop["inner"]
    assert loop["instructions"] == ["TMA load", "WGMMA m64n128k16"]


def test_buffers_have_their_stages_and_layouts(gemm):
    tile, accumulator = gemm["buffers"]["a"], gemm["buffers"]["acc"]

    assert (tile["shape"], tile["size_bytes"], tile["stages"]) == (["128", "64"], 16384, 3)
    assert accumulator["layout"].startswith("128 per thread over 128 threads")
    # As NVIDIA lays out an accumulator: pairs of columns, four threads to a row.
    assert [row[:8] for row in accumulator["thread_map"][:2]] == [
        [0, 0, 1, 1, 2, 2, 3, 3],
        [4, 4, 5, 5, 6, 6, 7, 7],
    ]


def test_compile_time_names_have_their_values(gemm):
    assert {"bm": "128", "K": "4096", "alpha": "0.5"}.items() <= gemm["names"].items()
    assert "acc" not in gemm["names"]


def test_a_failed_lowering_still_tells_what_was_written(results):
    failed = results[1]

    assert not failed["cuda"]
    assert statement(failed, "T.gemm(a, b, acc)")["tir"].startswith("T.gemm(")
    assert failed["buffers"]["acc"]["shape"] == ["8", "128"]
