import functools

import tilelang
import tilelang.language as T


@functools.lru_cache
@tilelang.jit(out_idx=[-1])
def cached(n):
    @T.prim_func
    def main(x: T.Tensor((n,), T.float32), y: T.Tensor((n,), T.float32)):
        with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
            for i in T.Parallel(128):
                y[block * 128 + i] = x[block * 128 + i] * 5.0

    return main


@functools.lru_cache
def nested(n):
    @tilelang.jit(out_idx=[-1])
    def inner(tile):
        @T.prim_func
        def main(x: T.Tensor((n,), T.float32), y: T.Tensor((n,), T.float32)):
            with T.Kernel(T.ceildiv(n, tile), threads=128) as block:
                for i in T.Parallel(tile):
                    y[block * tile + i] = x[block * tile + i] * 6.0

        return main

    return inner


@functools.cache
def two_stages(n):
    @tilelang.jit(out_idx=[-1])
    def first():
        @T.prim_func
        def main(x: T.Tensor((n,), T.float32), y: T.Tensor((n,), T.float32)):
            with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
                for i in T.Parallel(128):
                    y[block * 128 + i] = x[block * 128 + i] * 7.0

        return main

    @tilelang.jit(out_idx=[-1])
    def second(tile):
        @T.prim_func
        def main(x: T.Tensor((n,), T.float32), y: T.Tensor((n,), T.float32)):
            with T.Kernel(T.ceildiv(n, tile), threads=128) as block:
                for i in T.Parallel(tile):
                    y[block * tile + i] = x[block * tile + i] * 8.0

        return main

    return lambda x: second(64)(first()(x))


def helper(n):
    @T.prim_func
    def main(x: T.Tensor((n,), T.float32), y: T.Tensor((n,), T.float32)):
        with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
            for i in T.Parallel(128):
                y[block * 128 + i] = x[block * 128 + i] * 9.0

    return main


class Scale:
    def __init__(self, n, then=None):
        self.n, self.then = n, then
        self.kernel = tilelang.compile(self.program(), out_idx=[-1])

    def program(self):
        n, factor = self.n, self.then(1.0) if self.then else 10.0

        @T.prim_func
        def main(x: T.Tensor((n,), T.float32), y: T.Tensor((n,), T.float32)):
            with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
                for i in T.Parallel(128):
                    y[block * 128 + i] = x[block * 128 + i] * factor

        return main


@tilelang.jit
def behind_a_failure(n):
    @T.prim_func
    def main(x: T.Tensor((n,), T.float32), y: T.Tensor((n,), T.float32)):
        with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
            for i in T.Parallel(128):
                y[block * 128 + i] = x[block * 128 + i] * 2.0

    return main


@tilelang.jit
def uncalled(n, threads=128):
    @T.prim_func
    def main(x: T.Tensor((n,), T.float32), y: T.Tensor((n,), T.float32)):
        with T.Kernel(T.ceildiv(n, 128), threads=threads) as block:
            for i in T.Parallel(128):
                y[block * 128 + i] = x[block * 128 + i] * 11.0

    return main
