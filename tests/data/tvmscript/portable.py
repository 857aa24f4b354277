"""Kernels with no thread bindings, which run on the CPU as written and on a GPU through dlight."""
from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def two_outputs(x: T.handle, shift: T.float32, count: T.int32, pairs: T.handle, ramp: T.handle):
    n = T.int32()
    X = T.match_buffer(x, (n,), "float32")
    Pairs = T.match_buffer(pairs, ((n + 1) // 2, 2), "float32")
    Ramp = T.match_buffer(ramp, (count,), "int64")
    for i, j in T.grid((n + 1) // 2, 2):
        with T.sblock("pairs"):
            vi, vj = T.axis.remap("SS", [i, j])
            Pairs[vi, vj] = X[T.min(vi * 2 + vj, n - 1)] + shift
    for i in range(count):
        with T.sblock("ramp"):
            vi = T.axis.spatial(count, i)
            Ramp[vi] = T.Cast("int64", vi)


def double(n, dtype="float32"):
    @T.prim_func(s_tir=True)
    def main(X: T.Buffer((n,), dtype), Y: T.Buffer((n,), dtype)):
        for i in range(n):
            with T.sblock("Y"):
                vi = T.axis.spatial(n, i)
                Y[vi] = X[vi] + X[vi]

    return main


@T.prim_func(s_tir=True)
def extremes(Y: T.Buffer((3,), "float64")):
    Y[0] = T.float64(1e-310)
    Y[1] = T.Cast("float64", T.float32("-inf"))
    Y[2] = T.float64("nan")
