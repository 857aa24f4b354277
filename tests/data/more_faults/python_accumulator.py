import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[1])
def row_sums(rows=128, cols=16):
    @T.prim_func
    def main(x: T.Tensor((rows, cols), "float32"), y: T.Tensor((rows,), "float32")):
        with T.Kernel(1, threads=rows):
            row = T.get_thread_binding()
            total = 0.0
            for col in T.serial(cols):
                total += x[row, col]  # expect: warning
            y[row] = total  # expect: error

    return main
