"""A copy through shared memory, with pass configs that keep it on plain loads and stores."""

import tilelang
import tilelang.language as T


# tld: rows=1024, cols=1024
@tilelang.jit(
    out_idx=[-1],
    pass_configs={"tl.disable_warp_specialized": True, "tl.disable_tma_lower": True},
)
def tiled_copy(rows, cols, tile=64, dtype=T.float16):
    @T.prim_func
    def main(source: T.Tensor((rows, cols), dtype), copy: T.Tensor((rows, cols), dtype)):
        with T.Kernel(T.ceildiv(cols, tile), T.ceildiv(rows, tile), threads=128) as (col, row):
            staged = T.alloc_shared((tile, tile), dtype)
            T.copy(source[row * tile, col * tile], staged)
            T.copy(staged, copy[row * tile, col * tile])

    return main
