"""Kernels that use what the launcher does on a GPU."""
from tvm.script import ir as I
from tvm.script import tirx as T


@I.ir_module(s_tir=True)
class Module:
    @T.prim_func(s_tir=True, private=True)
    def square(x: T.float32) -> T.float32:
        return x * x

    @T.prim_func(s_tir=True)
    def reversed_squares(x: T.handle, y: T.handle):
        """Two launches, with a scratch buffer between them."""
        n = T.int32()
        X = T.match_buffer(x, (n,), "float32")
        Y = T.match_buffer(y, (n,), "float32")
        scratch = T.sblock_alloc_buffer((n,), "float32")
        for bx in T.thread_binding(T.ceildiv(n, 128), thread="blockIdx.x"):
            for tx in T.thread_binding(128, thread="threadIdx.x"):
                if bx * 128 + tx < n:
                    scratch[bx * 128 + tx] = Module.square(X[bx * 128 + tx])
        for bx in T.thread_binding(T.ceildiv(n, 128), thread="blockIdx.x"):
            for tx in T.thread_binding(128, thread="threadIdx.x"):
                if bx * 128 + tx < n:
                    Y[bx * 128 + tx] = scratch[n - 1 - (bx * 128 + tx)]

    @T.prim_func(s_tir=True)
    def flip(X: T.Buffer((16384,), "float32"), Y: T.Buffer((16384,), "float32")):
        """Through 64 KiB of shared memory, which a launch has to ask for."""
        tx = T.launch_thread("threadIdx.x", 128)
        tile = T.alloc_buffer((16384,), "float32", scope="shared.dyn")
        for i in range(32):
            for lane in T.vectorized(4):
                tile[(i * 128 + tx) * 4 + lane] = X[(i * 128 + tx) * 4 + lane]
        for i in range(128):
            Y[i * 128 + tx] = tile[16383 - (i * 128 + tx)]
