import tilelang
import tilelang.language as T


@tilelang.jit
def copy_prefix(n=1024):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32"), width: T.int32):
        with T.Kernel(1, threads=128):
            lane = T.get_thread_binding()
            scratch = T.alloc_local((width,), "float32")  # expect: error
            for i in T.serial(width):
                scratch[i] = x[lane * 8 + i]
            for i in T.serial(width):
                y[lane * 8 + i] = scratch[width - 1 - i]

    return main
