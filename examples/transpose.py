"""A slow transpose and a fast one. docs/profiling.md goes from the one to the other."""

import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[-1])
def direct(n=8192):
    @T.prim_func
    def main(x: T.Tensor((n, n), "float32"), y: T.Tensor((n, n), "float32")):
        with T.Kernel(n // 32, n // 32, threads=256) as (bx, by):
            t = T.get_thread_binding()
            for step in T.serial(4):
                row, column = by * 32 + step * 8 + t // 32, bx * 32 + t % 32
                y[column, row] = x[row, column]  # tld: ignore[uncoalesced]

    return main


# tld: pad=sweep(1, 0)
@tilelang.jit(out_idx=[-1])
def tiled(n=8192, pad=1):
    @T.prim_func
    def main(x: T.Tensor((n, n), "float32"), y: T.Tensor((n, n), "float32")):
        with T.Kernel(n // 32, n // 32, threads=256) as (bx, by):
            t = T.get_thread_binding()
            tile = T.alloc_shared((32, 32 + pad), "float32")
            for step in T.serial(4):
                i, j = step * 8 + t // 32, t % 32
                tile[i, j] = x[by * 32 + i, bx * 32 + j]
            for step in T.serial(4):
                i, j = step * 8 + t // 32, t % 32
                y[bx * 32 + i, by * 32 + j] = tile[j, i]  # tld: ignore[bank-conflict]

    return main
