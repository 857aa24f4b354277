import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[2])
def matmul(n=256):
    @T.prim_func
    def main(a: T.Tensor((n, 64), "float16"), b: T.Tensor((64, n), "float16"), c: T.Tensor((n, n), "float32")):
        with T.Kernel(n // 64, n // 64, threads=96) as (r, col):
            lhs = T.alloc_shared((64, 64), "float16")
            rhs = T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(a[r * 64, 0], lhs)
            T.copy(b[0, col * 64], rhs)
            T.gemm(lhs, rhs, acc, clear_accum=True)  # expect: error
            T.copy(acc, c[r * 64, col * 64])

    return main
