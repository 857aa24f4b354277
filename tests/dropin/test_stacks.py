"""tld inside other people's programs: serving stacks, pytest and `torch.compile`."""

import json

from harness import EAGER, IMPORTS, scale_kernel

ON_THE_CPU = {"TILELANG_DEFAULT_TARGET": "c"}
HABITS = """
import dataclasses, functools, torch
from tilelang.jit.adapter.base import BaseKernelAdapter
from kernels import eager, scale, tilelang

built, construct = [], tilelang.JITKernel.__init__
legalize = BaseKernelAdapter._legalize_result_idx
BaseKernelAdapter._legalize_result_idx = lambda self, given: legalize(self, given and list(given))

@functools.wraps(construct)
def watching(self, *args, **kwargs):
    built.append(kwargs.get("from_database"))
    construct(self, *args, **kwargs)

tilelang.JITKernel.__init__ = watching

@dataclasses.dataclass(frozen=True)
class StandIn:
    dtype = torch.float32
    shape: tuple
    def stride(self):
        return self.shape[1], 1

warm = StandIn((1, 4)), 2.0
compiled = eager.compile(*warm)
eager._kernel_cache[eager.func.parse_args(*warm)[0]] = compiled
assert eager(torch.ones(3, 4), 2.0).sum() == 24 and built == [True]

kernel, x = scale(), torch.ones(256)
assert kernel(x, skip_tensor_validation=True)[0] == 3
assert kernel.artifact.kernel_source == kernel.get_kernel_source(True) and len(kernel.params) == 2
assert built == [True, True], "so far, nothing needs TileLang's own compile"
assert "main" in str(kernel.artifact.device_mod)

def changing(self, *args, **kwargs):
    construct(self, *args, **kwargs | {"compile_flags": ["-DOTHER"]})

tilelang.JITKernel.__init__ = changing
assert scale(128)(x[:128])[0] == 3
"""


def test_the_habits_of_serving_stacks_are_served_and_recorded(workspace):
    workspace.write("kernels.py", IMPORTS + EAGER + scale_kernel(factor=3))
    workspace.write("serve.py", HABITS)
    workspace.write("tld.toml", 'records = "kernels.toml"')
    said = workspace.tld("run", "serve.py", env=ON_THE_CPU).stderr
    assert "3 kernels: " in said and "1 left to TileLang" in said and "a patch to JITKernel" in said
    recorded = workspace.json("build", "kernels.toml")["kernels"]
    assert {(kernel["name"], kernel["status"]) for kernel in recorded} == {
        ("eager", "cached"),
        ("scale", "cached"),
    }


def test_warnings_that_pytest_hides_are_shown_at_the_end(workspace):
    faulty = scale_kernel().replace(
        "for i in", "t = T.alloc_local((4,), 'float32')\n            t[7] = 1\n            for i in"
    )
    workspace.write("test_it.py", f"{IMPORTS}{faulty}\ndef test_it():\n    scale()")
    said = workspace.tld("run", "-m", "pytest", "-q", env=ON_THE_CPU).stderr
    assert said.count("warning[out-of-bounds]") == 1
    assert said.endswith("1 built; 1 warning\n")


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
    assert json.loads(workspace.python(COMPILED).stdout) == [
        "`main`: `x` must have strides (1,), not strides (2,); pass `.contiguous()`",
        [1],
        [["x", "torch.float32", [256]], ["y", "torch.float32", [256]]],
        [False, True],
    ]


def test_a_newer_tilelang_whose_seams_have_moved_compiles_by_itself(workspace):
    program = f"""{IMPORTS}import tld, torch{scale_kernel(factor=3)}
tilelang.__version__ = "0.2.0"
del tilelang.autotuner.tuner.AutoTuner._save_result_to_disk
tld.install()
assert scale()(torch.ones(256))[0] == 3
"""
    workspace.write("main.py", program)
    said = workspace.python("import main", env=ON_THE_CPU).stderr
    assert said.count("tld: TileLang compiles by itself: TileLang 0.2.0 fails tld's self-test") == 1
