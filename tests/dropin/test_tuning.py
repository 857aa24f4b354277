"""TileLang's autotuner works under `tld run`."""

from harness import IMPORTS, fresh_number

NESTED = """
import faulthandler
from concurrent.futures import ThreadPoolExecutor
from tilelang.autotuner import AutoTuner
from tilelang.profiler import Profiler

faulthandler.dump_traceback_later(180, exit=True)
timed = []
Profiler.do_bench = lambda *_, **__: timed.append(1) or 1.0
Profiler._get_inputs = lambda *_, **__: []


def fill(value):
    @T.prim_func
    def main(y: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            y[0] = value

    return main


def tuned(factory):
    tuner = AutoTuner.from_kernel(factory, [{"weight": 2}]).set_compile_args(out_idx=[0])
    return tuner.set_profile_args(skip_check=True).run(warmup=1, rep=1)


def inner(weight=1):
    return fill(weight * FACTOR)


def outer(weight=1):
    with ThreadPoolExecutor() as pool:  # so that a lock that one thread may take twice is no fix
        return fill(weight + float(pool.submit(tuned, inner).result().kernel()[0]))


for _ in range(2):
    AutoTuner._memory_cache.clear()
    assert tuned(outer).kernel()[0] == 2 + 2 * FACTOR
assert len(timed) == 2, "the second round takes both choices from the disk"
"""


def test_a_cached_choice_whose_factory_calls_another_tuned_kernel(workspace):
    workspace.write("main.py", f"{IMPORTS}FACTOR = {fresh_number()}\n{NESTED}")
    environ = {"TILELANG_DEFAULT_TARGET": "c", "CUDA_VISIBLE_DEVICES": ""}
    assert workspace.tld("run", "main.py", env=environ).stderr.endswith(" 2 built\n")
