"""Neighbouring threads take `width` elements each, `stride` times that far apart."""

import tilelang
import tilelang.language as T


# tld: stride=sweep(1, 2, 3, 8, 32), width=1, dtype="float32"
# tld: stride=sweep(1, 4, 32), width=1, dtype="float16"
# tld: stride=sweep(1, 2, 16), width=2, dtype="float32"
# tld: stride=sweep(1, 2, 3, 8), width=4, dtype="float32"
# tld: stride=4, width=8, dtype="float16"
@tilelang.jit(out_idx=[-1])
def gather(stride, width, dtype):
    @T.prim_func
    def main(x: T.Tensor((64 * stride * width,), dtype), y: T.Tensor((64 * width,), dtype)):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            held = T.alloc_local((width,), dtype)
            line = T.alloc_shared((64 * stride * width,), dtype)
            for i in T.vectorized(width):
                held[i] = x[t * stride * width + i]
            for i in T.vectorized(width):
                line[t * stride * width + i] = held[i]
            for i in T.vectorized(width):
                held[i] = line[(63 - t) * stride * width + i]
            for i in T.vectorized(width):
                y[t * width + i] = held[i]

    return main
