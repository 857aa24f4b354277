import tilelang
import tilelang.language as T


@tilelang.jit
def count_positive(n=256):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), count: T.Tensor((1,), "int32")):
        count[0] = 0  # expect: error
        with T.Kernel(n // 128, threads=128) as block:
            for i in T.Parallel(128):
                if x[block * 128 + i] > 0:
                    T.atomic_add(count[0], 1)

    return main
