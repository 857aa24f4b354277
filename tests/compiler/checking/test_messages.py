"""A message names the cause in the kernel's own terms, and its help is true."""

import pytest

from harness import IMPORTS, Workspace, line_of
from samples import by_file, kernel

MATRICES = ", ".join(f'{name}: T.Tensor((128, 128), "float16")' for name in "xy")
TILES = """
    a = T.alloc_shared((128, 128), "{dtype}")
    scores = T.alloc_fragment((128, 128), "{accumulator}")
    T.copy(x, a)
"""
TWO_GEMMS = """
    halves = T.alloc_fragment((128, 128), "float16")
    acc = T.alloc_fragment((128, 128), "float32")
    T.gemm(a, a, scores, clear_accum=True)
    T.copy(scores, halves)
    T.gemm(halves, a, acc, clear_accum=True)  # <- here
    T.copy(acc, y)
"""
AFTER_THE_LOOP = """
    a = T.alloc_shared((128, 32), "float16")
    acc = T.alloc_fragment((128, 128), "float32")
    T.clear(acc)
    for k in T.Pipelined(4, num_stages=3):
        T.copy(x[0, k * 32], a)
        T.gemm(a, a, acc, transpose_B=True)
    T.copy(acc, y)
    T.copy(a, y[0, 0])  # <- here
"""
ONE_GEMM = "    T.gemm(a, a, scores, clear_accum=True)  # <- here\n    T.copy(scores, y)"
# Each with the start of its message, and a part of its help.
CASES = {
    "conflict": (
        kernel(
            TILES.format(dtype="float16", accumulator="float32") + TWO_GEMMS,
            "1, threads=256",
            parameters=MATRICES,
        ),
        "`scores` (128 × 128) and `halves` (128 × 128) need the same layout over 256 threads",
        "policy=T.GemmWarpPolicy.FullRow on each gemm lowers",
    ),
    "pipeline": (
        kernel(AFTER_THE_LOOP, parameters=MATRICES),
        "`a` (128 × 32) has a copy for each of 3 pipeline stages",
        "num_stages=1 lowers",
    ),
    "accumulator": (
        kernel(
            TILES.format(dtype="bfloat16", accumulator="float16") + ONE_GEMM, parameters=MATRICES
        ),
        "tensor cores sum bfloat16 only into float32",
        "float32 for the accumulator `scores` lowers",
    ),
    "unbound": (
        kernel("for i in T.serial(n):  # <- here\n    y[i] = 1", above="n = T.dynamic('n')"),
        "`n` is dynamic, but no argument gives it a value",
        "a tensor's shape",
    ),
    "built_in": (kernel("y[tx] = min(x[tx], 1)  # <- here"), "ValueError", "use `T.min`"),
    "symbol": (kernel("y[tx] = tx**-0.5  # <- here"), "TypeError", "T.pow"),
}


@pytest.fixture(scope="module")
def found(tmp_path_factory, shared_home):
    folder = Workspace.at(tmp_path_factory.mktemp("messages"), shared_home)
    for name, (text, _, _) in CASES.items():
        folder.write(f"{name}.py", IMPORTS + text)
    folder.write(
        "config.py", IMPORTS + kernel("y[0] = 1", jit="(pass_configs={'TL_DISABLE_WGMMA': 1})")
    )
    return by_file(folder.json("check", "--target", "sm_90a", status=1))


@pytest.mark.parametrize("name", CASES)
def test_a_message_gives_the_cause_and_a_fix(found, name):
    _, start, fix = CASES[name]
    (error,) = found[f"{name}.py"]
    said = [*(each["message"] for each in error["related"]), *error["notes"]]

    assert error["line"] == line_of(error["file"], "# <- here")
    assert error["message"].startswith(start)
    assert fix in next(each for each in said if each.startswith("help: "))
    assert "alloc_shared memory" not in str(error)


def test_a_pass_config_in_the_enums_spelling_gets_its_own_name(found):
    assert found["config.py"][0]["message"].endswith("did you mean `tl.disable_wgmma`?")


def test_a_target_that_lacks_an_instruction_is_blamed(workspace):
    workspace.write("k.py", IMPORTS + kernel("T.set_max_nreg(24, 0)\ny[tx] = x[tx]"))
    (error,) = workspace.json("build", "--target", "sm_90", status=1)["diagnostics"]
    assert error["notes"][0].startswith("help: the target sm_90a compiles")


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        (["chekc"], "Did you mean 'check'?"),
        (["run", "pytest"], "`tld run -m pytest`"),
        (["run", "python", "train.py"], "leave out `python`"),
    ],
)
def test_a_mistyped_command_gets_a_hint(own_workspace, command, hint):
    assert hint in own_workspace.here(*command, status=2).stderr
