import tilelang
import tilelang.language as T


@tilelang.jit(out_idx=[1])
def differences(n=1024):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(n // 128, threads=128) as block:
            tile = T.alloc_shared((128,), "float32")
            T.copy(x[block * 128], tile)
            lane = T.get_thread_binding()
            y[block * 128 + lane] = tile[lane + 1] - tile[lane]  # expect: warning

    return main
