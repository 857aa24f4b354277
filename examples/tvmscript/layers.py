"""An unscheduled module. For a GPU, its functions get dlight's default schedule."""

from tvm.script import ir as I
from tvm.script import tirx as T

WIDTH = 256


@I.ir_module(s_tir=True)
class Layers:
    @T.prim_func(s_tir=True)
    def linear(x: T.handle, W: T.Buffer((WIDTH, WIDTH), "float32"), y: T.handle):
        rows = T.int32()
        X = T.match_buffer(x, (rows, WIDTH), "float32")
        Y = T.match_buffer(y, (rows, WIDTH), "float32")
        for i, j, k in T.grid(rows, WIDTH, WIDTH):
            with T.sblock("product"):
                row, col, inner = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Y[row, col] = T.float32(0)
                Y[row, col] += X[row, inner] * W[inner, col]

    @T.prim_func(s_tir=True)
    def rms_norm(x: T.handle, y: T.handle):
        rows = T.int32()
        X = T.match_buffer(x, (rows, WIDTH), "float32")
        Y = T.match_buffer(y, (rows, WIDTH), "float32")
        squares = T.sblock_alloc_buffer((rows,), "float32")
        for i, k in T.grid(rows, WIDTH):
            with T.sblock("squares"):
                row, inner = T.axis.remap("SR", [i, k])
                with T.init():
                    squares[row] = T.float32(0)
                squares[row] += X[row, inner] * X[row, inner]
        for i, j in T.grid(rows, WIDTH):
            with T.sblock("scale"):
                row, col = T.axis.remap("SS", [i, j])
                Y[row, col] = X[row, col] / T.sqrt(squares[row] / WIDTH + 1e-6)
