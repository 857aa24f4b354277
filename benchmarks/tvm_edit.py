"""From saving an edit of a TVMScript kernel to a loadable library."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row

_EXAMPLES = Path(__file__).parent.parent / "examples" / "tvmscript"
# The address, the expression that an edit scales, and how the peer gets the same function.
_KERNELS = [
    ("vector_add.py:vector_add", "B[block * THREADS + thread]", "vector_add"),
    ("shared_matmul.py:matmul", "rhs[k, x]", "matmul(512, 512, 512)"),
    ("layers.py:Layers.linear", "W[inner, col]", "Layers['linear']"),
]
# With no GPU TVM stops at CUDA source, so nvcc is called as TVM would call it.
_STOCK = """
import os, runpy, sys
os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
import tvm
from tvm.s_tir import dlight
from tvm.support import nvcc

file, expression, arch = sys.argv[1:]
module = tvm.IRModule.from_expr(eval(expression, runpy.run_path(file)))
with tvm.target.Target({"kind": "cuda", "arch": arch}) as target:
    if file == "layers.py":
        module = dlight.ApplyDefaultSchedule(dlight.gpu.Matmul())(module)
    built = tvm.tirx.build(module, target)
    nvcc.compile_cuda(built.imports[0].inspect_source(), "cubin", arch, compiler="nvcc")
built.export_library("stock.so")
"""


def measure(repeats: int) -> Iterator[Row]:
    with harness.fresh_workspace() as root:
        shutil.copytree(_EXAMPLES, root, dirs_exist_ok=True)
        for address, scaled, expression in _KERNELS:
            file = address.partition(":")[0]
            original = (root / file).read_text()
            assert original.count(scaled) == 1
            stock = [sys.executable, "-c", _STOCK, file, expression, harness.TARGET]
            ours, peer = [], []
            for _ in range(repeats + 1):
                edited = original.replace(scaled, f"{scaled} * {harness.new_constant()}")
                (root / file).write_text(edited)
                ours.append(harness.timed(harness.tld, "build", address))
                peer.append(harness.timed(harness.run, *stock))
            # The first round warms both sides.
            name, beside = f"TVMScript edit to library, {file}", "fresh process: import tvm, nvcc"
            yield Row(name, beside, ours[1:], peer[1:])
