import tilelang
import tilelang.language as T


@tilelang.jit
def column_totals(splits=8, width=256):
    @T.prim_func
    def main(parts: T.Tensor((splits, width), "float32"), out: T.Tensor((width,), "float32")):
        with T.Kernel(splits, threads=128) as split:
            for i in T.Parallel(width):
                out[i] += parts[split, i]  # expect: warning

    return main
