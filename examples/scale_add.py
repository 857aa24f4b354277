"""An eager kernel: calling it runs it. One build serves every length."""

import tilelang
import tilelang.language as T


# tld: alpha=2.0
@tilelang.jit
def scale_add(x, y, alpha, block=256):
    length = T.dynamic("length")
    x: T.Tensor((length,), T.float32)
    y: T.Tensor((length,), T.float32)
    result = T.empty((length,), T.float32)
    with T.Kernel(T.ceildiv(length, block), threads=128) as chunk:
        for i in T.Parallel(block):
            at = chunk * block + i
            result[at] = alpha * x[at] + y[at]
    return result
