"""`tld.install` works inside serving stacks, inside pytest and with an unknown TileLang."""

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


def test_a_newer_tilelang_whose_seams_have_moved_compiles_by_itself(workspace):
    program = f"""{IMPORTS}import tld, torch{scale_kernel(factor=3)}
tilelang.__version__ = "0.2.0"
del tilelang.autotuner.tuner.AutoTuner._save_result_to_disk
tld.install()
assert scale()(torch.ones(256))[0] == 3
"""
    workspace.write("main.py", program)
    said = workspace.python_with("tilelang", "import main", env=ON_THE_CPU).stderr
    assert said.count("tld: TileLang compiles by itself: TileLang 0.2.0 fails tld's self-test") == 1
