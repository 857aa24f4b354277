"""Macros over the rows of a tile. Editing one rebuilds exactly the kernels that use it."""

import tilelang.language as T


@T.macro
def mean_of_squares(tile, means, rows, width):
    squares = T.alloc_fragment((rows, width), T.float32)
    for row, col in T.Parallel(rows, width):
        squares[row, col] = tile[row, col] * tile[row, col]
    T.reduce_sum(squares, means, dim=1)
    for row in T.Parallel(rows):
        means[row] /= width
