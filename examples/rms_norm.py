"""A plain factory, with a dynamic number of rows and a macro from another file."""

import tilelang.language as T
from row_macros import mean_of_squares


# tld[out_idx=[-1]]: width=1024
def rms_norm(width, band=4, epsilon=1e-6):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(
        x: T.Tensor((rows, width), T.float32),
        gain: T.Tensor((width,), T.float32),
        y: T.Tensor((rows, width), T.float32),
    ):
        with T.Kernel(T.ceildiv(rows, band), threads=128) as block:
            tile = T.alloc_fragment((band, width), T.float32)
            means = T.alloc_fragment((band,), T.float32)
            T.copy(x[block * band, 0], tile)
            mean_of_squares(tile, means, band, width)
            for row, col in T.Parallel(band, width):
                tile[row, col] *= T.rsqrt(means[row] + epsilon) * gain[col]
            T.copy(tile, y[block * band, 0])

    return main
