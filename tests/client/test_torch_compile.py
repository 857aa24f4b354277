"""Kernels from `tld.load` work with `torch.compile`, `pickle` and `copy`."""

import json

from harness import EAGER, IMPORTS, scale_kernel

IN_PLACE = """
@tilelang.jit
def add_into(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), total: T.Tensor((n,), "float32")):
        with T.Kernel(1):
            for i in T.serial(n):
                total[i] += T.max(x[i], 0)
    return main
"""


COMPILED = """
import copy, json, pickle, tld, torch
names = ("eager", "scale", "add_into")
eager, scale, add_into = (tld.load(f"kernels.py:{name}", target="c") for name in names)
kernel, live = scale(), tld.load("kernels.py:scale", target="c", live=True)()

def model(x, y):
    total = torch.ones(256)
    add_into(256)(kernel(x), total)
    return eager(y + 1, 2.0, offset=1).sum() + live(total).sum()

compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
for shape in [(2, 4), (3, 4), (5, 4), (5, 8)]:
    given = torch.rand(256), torch.rand(shape)
    torch.testing.assert_close(compiled(*given), model(*given))

x = torch.ones(256)
for again in (pickle.loads(pickle.dumps(scale))(), copy.deepcopy(kernel), copy.deepcopy(live)):
    assert again(x)[0] == 3
try:
    kernel(torch.ones(512)[::2])
except ValueError as error:
    written = [given.may_be_written for given in add_into(256)._library.signature.parameters]
    params = [(param.name, str(param.dtype), param.shape) for param in kernel.params]
    print(json.dumps([str(error), kernel.out_idx, params, written]))
"""


def test_loaded_kernels_compile_into_one_graph_and_pickle(workspace):
    workspace.write("kernels.py", IMPORTS + EAGER + scale_kernel(factor=3) + IN_PLACE)
    assert json.loads(workspace.python_with("torch", COMPILED).stdout) == [
        "`main`: `x` must have strides (1,), not strides (2,); pass `.contiguous()`",
        [1],
        [["x", "torch.float32", [256]], ["y", "torch.float32", [256]]],
        [False, True],
    ]
