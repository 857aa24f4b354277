"""A matrix product whose blocks pass square tiles of both inputs through shared memory."""

from tvm.script import tirx as T


# tld: M=512, N=512, K=512
def matmul(M, N, K, tile=16, dtype="float32"):
    assert M % tile == N % tile == K % tile == 0, "the sizes must be multiples of the tile"

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((M, K), dtype), B: T.Buffer((K, N), dtype), C: T.Buffer((M, N), dtype)):
        row = T.launch_thread("blockIdx.y", M // tile)
        col = T.launch_thread("blockIdx.x", N // tile)
        y = T.launch_thread("threadIdx.y", tile)
        x = T.launch_thread("threadIdx.x", tile)
        lhs = T.alloc_buffer((tile, tile), dtype, scope="shared")
        rhs = T.alloc_buffer((tile, tile), dtype, scope="shared")
        total = T.alloc_buffer((1,), "float32", scope="local")
        total[0] = T.float32(0)
        for step in range(K // tile):
            # TVM puts in the barriers.
            lhs[y, x] = A[row * tile + y, step * tile + x]
            rhs[y, x] = B[step * tile + y, col * tile + x]
            for k in range(tile):
                total[0] += T.Cast("float32", lhs[y, k]) * T.Cast("float32", rhs[k, x])
        C[row * tile + y, col * tile + x] = T.Cast(dtype, total[0])

    return main
