import tilelang.language as T
from factor import FACTOR


def scale(n, block=32):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32")):
        with T.Kernel(n // block, threads=block) as chunk:
            for i in T.Parallel(block):
                x[chunk * block + i] *= FACTOR

    return main
