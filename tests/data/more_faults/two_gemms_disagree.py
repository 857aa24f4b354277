import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[2])
def chained(n=128):
    @T.prim_func
    def main(a: T.Tensor((n, n), "float16"), b: T.Tensor((n, n), "float16"), c: T.Tensor((n, n), "float32")):
        with T.Kernel(1, threads=256):
            lhs = T.alloc_shared((n, n), "float16")
            rhs = T.alloc_shared((n, n), "float16")
            acc = T.alloc_fragment((n, n), "float32")
            T.copy(a, lhs)
            T.copy(b, rhs)
            T.clear(acc)
            T.gemm(lhs, rhs, acc, policy=T.GemmWarpPolicy.FullRow)
            T.gemm(rhs, lhs, acc, policy=T.GemmWarpPolicy.FullCol)  # expect: error
            T.copy(acc, c)

    return main
