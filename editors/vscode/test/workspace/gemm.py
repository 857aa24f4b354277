import tilelang
import tilelang.language as T


# tld: n=4096, stages=sweep(3, 8)
@tilelang.jit(out_idx=[-1])
def gemm(n, stages):
    @T.prim_func
    def main(
        A: T.Tensor((n, n), "float16"),
        B: T.Tensor((n, n), "float16"),
        C: T.Tensor((n, n), "float16"),
    ):
        with T.Kernel(n // 64, n // 128, threads=128) as (x, y):
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((128, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(n // 64, num_stages=stages):
                T.copy(A[y * 128, k * 64], a)
                T.copy(B[k * 64, x * 64], b)
                T.gemm(a, b, acc)
            for i, j in T.Parallel(128, 64):
                acc[i, j] = acc[i, j] * 1.25
            T.copy(acc, C[y * 128, x * 64])

    return main
