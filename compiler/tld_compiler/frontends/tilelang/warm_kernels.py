# mypy: ignore-errors
"""Defines kernels that the server lowers before it forks, so no worker pays for a first use."""

import tilelang.language as T


def _elementwise() -> T.PrimFunc:
    count = T.dynamic("count")

    @T.prim_func
    def main(x: T.Tensor((count,), "float32"), y: T.Tensor((count,), "float32")):
        with T.Kernel(T.ceildiv(count, 256), threads=128) as block:
            for i in T.Parallel(256):
                y[block * 256 + i] = T.exp(x[block * 256 + i]) * 2.0

    return main


def _matmul() -> T.PrimFunc:
    @T.prim_func
    def main(a: T.Tensor((64, 256), "float16"), sums: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            product = T.alloc_fragment((64, 64), "float32")
            rows = T.alloc_fragment((64,), "float32")
            T.clear(product)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(a[0, step * 64], tile)
                T.gemm(tile, tile, product, transpose_B=True)
            T.reduce_sum(product, rows, dim=1)
            T.copy(rows, sums)

    return main


ALL = (_elementwise, _matmul)
