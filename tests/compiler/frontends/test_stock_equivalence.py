"""What tld shows and builds is what TileLang itself produces."""

import json
import re

import pytest

from harness import EXAMPLES, IMPORTS, Workspace, fresh_number, scale_kernel

CASES = [
    ("tiled_copy", "tiled_copy.get_tir(1024, 1024)", "sm_80"),
    ("tiled_copy", "tiled_copy.get_tir(1024, 1024)", "sm_100a"),
    ("scale_add", "scale_add.get_tir(alpha=2.0)", "sm_90a"),
    ("scale_add", "scale_add.get_tir(alpha=2.0)", "c"),
    ("gemm", "matmul.get_tir(1024, 1024, 1024)", "sm_90a"),
    ("flash_attention", "flash_attention.get_tir(8, 1024, 64)", "sm_90a"),
    ("rms_norm", "rms_norm(1024)", "sm_90a"),
]
STOCK = """
import importlib, json, sys
import tilelang, tvm
sys.path.insert(0, {examples!r})
sources = []
for name, call, arch in {cases!r}:
    module = importlib.import_module(name)
    kernel = getattr(module, call.partition("(")[0].removesuffix(".get_tir"))
    configs = getattr(kernel, "pass_configs", None)
    target = tvm.target.Target("c" if arch == "c" else dict(kind="cuda", arch=arch))
    with tvm.transform.PassContext(opt_level=3, config=configs), target:
        sources.append(tilelang.lower(eval(call, vars(module)), target=target).kernel_source)
json.dump(sources, open("stock.json", "w"))
"""


@pytest.fixture(scope="module")
def stock_sources(tmp_path_factory, shared_home):
    workspace = Workspace.at(tmp_path_factory.mktemp("stock"), shared_home)
    workspace.python_with("tilelang", STOCK.format(examples=str(EXAMPLES), cases=CASES))
    return dict(zip(CASES, json.loads((workspace.root / "stock.json").read_text()), strict=True))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[2]}")
def test_the_generated_code_is_stocks(workspace, stock_sources, case):
    name, _, target = case
    shown = workspace.here(
        "inspect", EXAMPLES / f"{name}.py", "--stage", "cuda", "--target", target
    )
    assert shown.stdout == re.sub(r"(?m)^#line .*\n", "", stock_sources[case])


ANNOTATED = """
@T.prim_func
def flip(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float16")):
    with T.Kernel(1, threads=128):
        tile, row = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64,), "float16")
        twice = T.Fragment((64,), forward_thread_fn=lambda i, copy: 2 * i + copy, replicate=2)
        T.annotate_layout({tile: T.Layout((64, 64), lambda i, j: [j, i]), row: twice})
        T.copy(A, tile)
        for i in T.Parallel(64):
            row[i] = tile[63 - i, 1]
        T.copy(row, B[0, :])

if __name__ == "__main__":
    with tilelang.tvm.target.Target(dict(kind="cuda", arch="sm_90a")) as target:
        open("stock.cu", "w").write(tilelang.lower(flip, target=target).kernel_source)
"""


def test_annotated_layouts_give_stocks_code(workspace):
    workspace.write("kernel.py", IMPORTS + ANNOTATED)
    workspace.python_with(
        "tilelang", "import runpy; runpy.run_path('kernel.py', run_name='__main__')"
    )
    shown = workspace.here("inspect", "kernel.py", "--stage", "cuda", "--target", "sm_90a")
    assert shown.stdout == re.sub(r"(?m)^#line .*\n", "", (workspace.root / "stock.cu").read_text())


def test_a_registered_callback_is_applied_and_keyed(workspace):
    factor = fresh_number()
    callback = (
        "\n@tilelang.register_cuda_postproc\ndef stamp(code, target):\n    return code + '// one'\n"
    )
    workspace.write("plain.py", IMPORTS + scale_kernel(factor=factor))
    workspace.write("hooked.py", IMPORTS + callback + scale_kernel(factor=factor))

    assert workspace.here("inspect", "hooked.py").stdout.endswith("// one\n")
    assert "// one" not in workspace.here("inspect", "plain.py").stdout
    before = workspace.json("build", "hooked.py")["kernels"][0]["key"]
    workspace.edit("hooked.py", "// one", "// two")
    assert workspace.here("inspect", "hooked.py").stdout.endswith("// two\n")
    assert workspace.json("build", "hooked.py")["kernels"][0]["key"] != before


def test_a_constant_that_does_not_survive_serialization_is_kept(workspace):
    text = scale_kernel(factor="T.float64(5e-324)").replace("float32", "float64")
    workspace.write("kernel.py", IMPORTS + text)
    workspace.python_with(
        "torch",
        """
        import torch, tld
        x = torch.full((256,), 2.0**100, dtype=torch.float64)
        assert torch.equal(tld.load("kernel.py", target="c")()(x), x * 5e-324)
    """,
    )
