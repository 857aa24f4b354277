import os

import tilelang
import tilelang.language as T
from factor import FACTOR

HERE = os.path.dirname(__file__)


@tilelang.jit(out_idx=[-1], target="c", compile_flags=[f"-include {HERE}/include/shift.h"])
def scale(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1):
            for i in T.serial(n):
                y[i] = x[i] * FACTOR + T.call_extern("float32", "shift")

    return main


@tilelang.jit(out_idx=[-1], target="c")
def rounded(dtype):
    """Its TIR prints the same for either type."""

    @T.prim_func
    def main(x: T.Tensor((4,), "float32"), y: T.Tensor((4,), "int32")):
        with T.Kernel(1):
            for i in T.serial(4):
                y[i] = T.cast(T.call_intrin(dtype, "tirx.floor", x[i]), "int32")

    return main
