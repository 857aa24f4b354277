"""`tld bench` times a kernel, and compares its results with a reference."""

import json

import pytest
import torch

from harness import EXAMPLES, IMPORTS, scale_kernel
from tld._client.bench import comparison, inputs
from tld._errors import UsageError
from tld._protocol.model import Parameter, Signature

REFERENCES = """
def triple(x):
    print("noise")
    return x * 3

def one_off(x):
    y = x * 3
    y[17] = 100
    return y
"""


def test_times_compares_and_remembers_the_last_build(workspace):
    workspace.write("kernel.py", IMPORTS + scale_kernel(factor=3.0))
    workspace.write("refs.py", REFERENCES)
    command = ("bench", "kernel.py", "--target", "c", "--ref")
    (first,) = workspace.json(*command, "refs.py:triple")["kernels"]
    assert 0 < first["quantiles_ms"]["0.1"] <= first["median_ms"] <= first["quantiles_ms"]["0.9"]
    assert first["gb_per_s"] == pytest.approx(2 * 256 * 4 / first["median_ms"] / 1e6)
    assert first["previous"] is None
    assert first["reference"]["mismatches"] == [] and first["reference"]["median_ms"] > 0

    workspace.edit("kernel.py", "out_idx=[-1]", "")  # now it writes to its last tensor
    printed = workspace.tld(*command, "refs:one_off", status=1).stdout
    assert "since the last build" in printed
    assert "`y` differs from the result of `one_off` in 1 of 256 elements (0.391%)" in printed
    assert "the worst is at [17]" in printed and "not 100" in printed


def test_a_tvmscript_kernel_with_a_reference_in_its_own_file(workspace):
    source = """
        from tvm.script import tirx as T

        @T.prim_func(s_tir=True)
        def double(x: T.Buffer((64,), "float32"), y: T.Buffer((64,), "float32")):
            for i in range(64):
                y[i] = x[i] * T.float32(2)

        def reference(x):
            return x + x
        """
    workspace.write("kernel.py", source)
    command = ("bench", "kernel.py", "--target", "c", "--ref", "kernel.py:reference", "--json")
    report = json.loads(workspace.tld(*command).stdout)  # its TVM cannot share a process with ours
    assert report["kernels"][0]["reference"]["mismatches"] == []


def test_without_a_gpu_it_says_so(workspace):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    done = workspace.tld("bench", EXAMPLES / "scale_add.py", status=3, env=hidden)
    assert "there is no GPU" in done.stderr


def test_inputs_follow_the_signature():
    parameters = [
        Parameter("x", "bfloat16", ["rows", "(rows + 1) // 2"], "torch.bfloat16"),
        Parameter("packed", "float4_e2m1fn", ["T.min(cols, 8)"], "torch.int8"),
        Parameter("alpha", "float32", None),
        Parameter("out", "float32", ["rows"]),
    ]
    signature = Signature("k", "main", "cpu", parameters, outputs=[3])
    values = inputs.run_time_values(signature, {"rows": 5})
    assert values == {"alpha": 1, "rows": 5, "cols": 1024}
    x, packed, alpha = inputs.make(signature, values)
    assert (x.shape, x.dtype, packed.shape, alpha) == ((5, 3), torch.bfloat16, (4,), 1.0)
    with pytest.raises(UsageError, match="cannot be -1"):
        inputs.make(signature, values | {"rows": -1})


@pytest.mark.parametrize(
    ("ours", "theirs", "index"),
    [
        ([1.0, float("nan"), float("inf")], [1.001, float("nan"), float("inf")], None),
        ([1.0, float("nan"), 9.0], [1.0, 2.0, 3.0], [1]),
        ([1.0, 2.0], [1.0, float("inf")], [1]),
        ([[1000, 2]], [[1001, 2]], [0, 0]),
        ([0, 2**62 + 1], [0, 2**62], [1]),
        ([-1e9, 5.0], [-1e9, 1.0], [1]),
        ([-1e9, 1.0, 1e-4], [-1e9, 1.0, 0.0], None),
    ],
)
def test_the_worst_element(ours, theirs, index):
    found = comparison.compare("y", torch.tensor(ours), "theirs", torch.tensor(theirs), None)
    assert (found and found.position) == index


@pytest.mark.gpu
def test_a_gemm_on_the_gpu(workspace):
    (gemm,) = workspace.json("bench", EXAMPLES / "gemm.py", "--ref", "torch:matmul")["kernels"]
    assert gemm["device"] == torch.cuda.get_device_name()
    assert gemm["median_ms"] > 0 and gemm["reference"]["mismatches"] == []


@pytest.mark.gpu
def test_dynamic_extents_on_the_gpu(workspace):
    (norm,) = workspace.json("bench", EXAMPLES / "rms_norm.py", "--input", "rows=77")["kernels"]
    assert norm["inputs"] == {"rows": 77}


def test_an_element_that_is_left_out_cannot_match_and_a_sweep_is_ranked(workspace):
    text = scale_kernel(factor=3.0, parameters="n=256, upto=128").replace(
        "Parallel(128)", "Parallel(upto)"
    )
    workspace.write("kernel.py", IMPORTS + text)
    workspace.write("refs.py", REFERENCES)
    flags = ("--target", "c", "--ref", "refs.py:triple", "--arg", "upto=sweep(128, 127)")

    printed = workspace.here("bench", "kernel.py", *flags, status=1).stdout

    assert "in 2 of 256 elements (0.781%); the worst is at [127]: nan" in printed
    ranking = printed[printed.index("rank") :].splitlines()[1:]
    assert [row.split()[0] for row in ranking] == ["1", "2"] and "1.00×" in ranking[0]
    assert [("upto=127" in row) == row.endswith("wrong") for row in ranking] == [True, True]


def test_a_result_that_varies_is_a_mismatch(workspace):
    call = 'T.call_extern("int32", "rand") % 1000'
    workspace.write("kernel.py", IMPORTS + scale_kernel(factor=f"T.cast({call}, 'float32')"))
    workspace.write("refs.py", REFERENCES)

    done = workspace.here(
        "bench", "kernel.py", "--target", "c", "--ref", "refs.py:triple", status=1
    )

    assert "`y` differs from its value in another run on the same inputs" in done.stdout


def test_a_kernel_that_would_hang_is_not_launched(scripted):
    scripted.write(
        "k.py", IMPORTS + scale_kernel().replace("        with", "        T.hang()\n        with")
    )

    (found,) = scripted.json("bench", "k.py", "--target", "sm_90a", status=1)["diagnostics"]

    assert (found["code"], found["severity"]) == ("deadlock", "error")
