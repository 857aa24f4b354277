import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[1])
def column_sums(rows=64, cols=128):
    @T.prim_func
    def main(x: T.Tensor((rows, cols), "float32"), y: T.Tensor((cols,), "float32")):
        with T.Kernel(1, threads=128):
            total = T.alloc_fragment((cols,), "float32")
            T.clear(total)
            for c in T.Parallel(cols):
                for r in T.Pipelined(rows, num_stages=2):  # expect: error
                    total[c] += x[r, c]
            T.copy(total, y)

    return main
