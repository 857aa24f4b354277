"""A matrix product on tensor cores, with loads pipelined ahead of the arithmetic."""

import tilelang
import tilelang.language as T


# tld: M=1024, N=1024, K=1024
@tilelang.jit(out_idx=[-1])
def matmul(M, N, K, tile_m=128, tile_n=128, tile_k=64, stages=3, dtype=T.float16):
    @T.prim_func
    def main(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, tile_n), T.ceildiv(M, tile_m), threads=128) as (col, row):
            lhs = T.alloc_shared((tile_m, tile_k), dtype)
            rhs = T.alloc_shared((tile_k, tile_n), dtype)
            total = T.alloc_fragment((tile_m, tile_n), T.float32)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, tile_k), num_stages=stages):
                T.copy(A[row * tile_m, step * tile_k], lhs)
                T.copy(B[step * tile_k, col * tile_n], rhs)
                T.gemm(lhs, rhs, total)
            T.copy(total, C[row * tile_m, col * tile_n])

    return main


def reference(a, b):
    """For `tld bench gemm.py --ref gemm.py:reference`."""
    return a @ b
